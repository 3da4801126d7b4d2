package outbox_test

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/migrations"
	"github.com/settle/settle/outbox"
)

// A service with no event sourcing and no NATS adopts just the outbox and the relay.
func Example() {
	env, done := testenv.ForExample(testenv.Bare()) // stands for your own pool
	defer done()
	pool, namespace := env.Pool, string(env.Namespace)
	broker := gochannel.NewGoChannel(gochannel.Config{}, nil) // or any Watermill publisher
	defer broker.Close()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	check(migrations.Apply(ctx, pool, namespace))
	box, err := outbox.New(outbox.Options{Namespace: namespace})
	check(err)
	relay, err := outbox.NewRelay(pool, nil, outbox.RelayOptions{Namespace: namespace, Publisher: broker, Logger: env.Logger})
	check(err)
	stopped := make(chan error)
	go func() { stopped <- relay.Run(ctx) }()
	received, err := broker.Subscribe(ctx, "orders.placed")
	check(err)

	check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		// The order itself is written here, in the same transaction.
		return box.Enqueue(ctx, tx, outbox.Message{Topic: "orders.placed", Key: "order-7", Body: []byte(`{"total":42}`)})
	}))

	m := <-received
	m.Ack()
	fmt.Println(m.Metadata.Get(outbox.KeyMetadata), string(m.Payload))
	stop()
	check(<-stopped)
	// Output: order-7 {"total":42}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
