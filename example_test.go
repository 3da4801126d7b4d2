package settle_test

import (
	"context"
	"fmt"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/test/testenv"
)

func ExampleRun() {
	env, done := testenv.ForExample()
	defer done()
	ctx, stop := context.WithTimeout(context.Background(), testenv.Patience)
	defer stop()

	stopped := make(chan error)
	go func() {
		stopped <- settle.Run(ctx, settle.NewApp(ledger.Aggregate()), settle.Options{
			Pool: env.Pool, NATSURL: env.NATSURL, Namespace: string(env.Namespace), Relay: true, Logger: env.Logger,
		})
	}()

	sender, err := client.New(env.NATS, client.Options{Namespace: string(env.Namespace)})
	if err != nil {
		panic(err)
	}
	defer sender.Close()
	verdict, err := sender.Send(ctx, client.Command{Aggregate: "account", Name: "open", AggregateID: "alice", Body: ledger.Open{Owner: "Alice"}})
	fmt.Println(verdict.Outcome, verdict.Version, err)
	_, err = sender.Send(ctx, client.Command{Aggregate: "account", Name: "withdraw", AggregateID: "alice", Body: ledger.Withdraw{Amount: 5}})
	fmt.Println(errors.CodeOf(err))

	stop()
	fmt.Println(<-stopped)
	// Output:
	// applied 1 <nil>
	// rejected
	// <nil>
}
