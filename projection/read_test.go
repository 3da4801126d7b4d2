package projection_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/eventstore"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/projection"
)

func TestWaitReadsItsOwnWrites(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		r.Serve(app(totals(kind)))
		waiter := projection.Waiter{Pool: r.Pool, Namespace: r.Namespace}
		for _, want := range []string{"(2)", "(4)", "(6)"} {
			verdict := r.Send("counter", "count", "a", count{N: 1, Times: 2})
			r.must(waiter.Wait(t.Context(), "totals", verdict))
			r.expect(`SELECT sum FROM totals`, want)
			require.Equal(t, errors.CodeNotFound, errors.CodeOf(waiter.Wait(t.Context(), "other", verdict)))
		}
		require.Equal(t, errors.CodeInvalid, errors.CodeOf(waiter.Wait(t.Context(), "totals", client.Verdict{Outcome: client.Pending})))
	})
}

func TestWaitTellsWhatHasNotBeenApplied(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(totals(projection.Async)))
	waiter := projection.Waiter{Pool: r.Pool, Namespace: r.Namespace}
	applied := r.Send("counter", "count", "a", count{N: 1})
	r.Send("counter", "count", "b", count{N: -1})
	held := r.Send("counter", "count", "b", count{N: 5})
	require.Equal(t, errors.CodeLockPoisoned, errors.CodeOf(waiter.Wait(t.Context(), "totals", held)))
	r.Wait()

	r.exec(`INSERT INTO settle.paused_subscriptions (name, paused_by) VALUES ('totals', 'olga')`)
	logged := r.Send("counter", "count", "a", count{N: 1})
	r.await(`SELECT count(*) FROM settle.event_outbox`, "(0)")
	stop()
	r.Serve(app(totals(projection.Async)), func(o *settle.Options) { o.Relay = false })
	queued := r.Send("counter", "count", "c", count{N: 1})
	r.must(waiter.Wait(t.Context(), "totals", applied))
	for _, verdict := range []client.Verdict{logged, queued} {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		require.ErrorIs(t, waiter.Wait(ctx, "totals", verdict), context.DeadlineExceeded)
		cancel()
	}
}

func TestVerifyReportsTheRowsThatDiffer(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		m := kind("totals", totalsTable+`; CREATE TABLE notes (id bigserial, at timestamptz DEFAULT now(), n bigint DEFAULT 0, doc json)`)
		projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
			addToTotals(w, e)
			if e.Data.Note != "" {
				w.Exec(`INSERT INTO notes (n) VALUES ($1)`, e.Data.N)
			}
		})
		r := newRig(t)
		r.Serve(app(m))
		r.Send("counter", "count", "a", count{N: 1, Times: 2, Note: "twice"})
		r.Send("counter", "count", "b", count{N: 1})
		store := r.store(m)
		more, stop := r.flow()
		more()
		for _, c := range must.Get(store.Verify(t.Context(), "totals", 10, nil)) {
			require.Empty(t, c.Differences)
		}
		stop()
		r.Wait()

		r.exec(`UPDATE totals SET sum = 7 WHERE id = 'a'; UPDATE totals SET id = 'z' WHERE id = 'b'; DELETE FROM notes WHERE id = (SELECT min(id) FROM notes)`)
		require.Equal(t, []subscription.Comparison{
			{Table: "totals", Differing: 3, Ignored: []string{}, Differences: []subscription.Difference{
				{Live: []byte(`{"id": "a", "sum": 7, "last": 2}`), Expected: []byte(`{"id": "a", "sum": 2, "last": 2}`)},
				{Expected: []byte(`{"id": "b", "sum": 1, "last": 1}`)},
			}},
			{Table: "notes", Differing: 1, Ignored: []string{"id", "at"}, Differences: []subscription.Difference{{Expected: []byte(`{"n": 1, "doc": null}`)}}},
		}, must.Get(store.Verify(t.Context(), "totals", 2, nil)))
		r.expect(selectCopies, "(1,t)")
	})
}

func TestAnAppendCannotGoRoundAnInlineModel(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	store := must.Get(eventstore.New(eventstore.Options{Namespace: r.Namespace}))
	add := func(tx pgx.Tx, aggregate, id string) error {
		_, err := store.Append(t.Context(), tx, eventstore.Write{
			Stream: event.StreamID{Aggregate: aggregate, ID: id}, Events: []event.Record{{Type: "counted", Data: []byte(`{"n":1}`)}},
		})
		return err
	}
	stop := r.Serve(app(totals(projection.Async)))
	r.must(pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error { return add(tx, "counter", "a") }))
	r.expectExact()
	stop()

	early := must.Get(r.store().Pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))
	defer func() { _ = early.Rollback(t.Context()) }()
	must.Get(early.Exec(t.Context(), `SELECT`))
	r.Serve(app(totals(projection.Inline)))
	expectError(t, add(early, "counter", "b"), "40001") // its snapshot does not show the model

	r.must(pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
		expectError(t, add(tx, "counter", "c"), "inline read model totals", "counter.counted")
		return add(tx, "other", "c")
	}))
	r.expect(`SELECT stream FROM settle.events`, "(counter/a) (other/c)")
}
