package retention

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// If the redrive ran first, its journal row would outlive the command's first one, with which a resend must collide.
func TestARedriveToACommandThatIsBeingPrunedWaitsForThat(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.decide(100, journal.Rejected, "account/b:x")
	r.letter("open", 0, "account/a", "x", "x")
	waiting := func() int {
		return r.Count(`pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%` + string(r.Namespace) + `%'`)
	}

	obstacle := must.Get(r.Pool.Begin(ctx))
	defer obstacle.Rollback(context.Background()) //nolint:errcheck // It has ended, unless the test has failed.
	must.Get(obstacle.Exec(ctx, r.Schema.SQL(`SELECT FROM settle.journal FOR UPDATE`)))
	pruned, redriven := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := r.pruner(Policy{Journal: month}).Prune(ctx)
		pruned <- err
	}()
	testenv.Eventually(t, "the pruner to reach the command", func() bool { return waiting() == 1 })

	letters := deadletter.New(deadletter.Config{Namespace: r.Namespace, Pool: r.Pool, Registry: must.Get(engine.NewRegistry(ledger.Aggregate()))})
	go func() {
		redriven <- letters.Run(ctx, &deadletter.Operation{Request: deadletter.Request{
			Verb: deadletter.Redrive, Actor: "test", Filter: deadletter.Filter{IDs: []int64{1}},
			Edit: deadletter.Edit{AggregateID: "b", Command: "deposit", Body: deadletter.Bytes(`{"amount":1}`)},
		}})
	}()
	testenv.Eventually(t, "the redrive to wait or end", func() bool { return waiting() == 2 || len(redriven) > 0 })
	require.Zero(t, r.Count(`settle.dead_letter_actions`))

	require.NoError(t, obstacle.Rollback(ctx))
	require.NoError(t, testenv.Receive(t, "the pruner", pruned))
	require.NoError(t, testenv.Receive(t, "the redrive", redriven))
	require.Equal(t, 1, r.Count(`settle.dead_letter_actions`))
}
