package projection_test

import (
	"database/sql/driver"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
)

func TestAnAsyncModelKeepsTheOrderAcrossAggregates(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(users(projection.Async, uniqueUsers)), func(o *settle.Options) { o.Relay = false })
	for i := range 30 {
		r.must(r.claim(fmt.Sprint(i), "prize"))
		r.must(r.claim(fmt.Sprint(i), fmt.Sprint("own", i)))
	}
	status := r.status(users(projection.Async, uniqueUsers), func(subscription.Status) bool { return true })
	require.EqualValues(t, 60, status.Behind)
	stop()
	r.Serve(app(users(projection.Async, uniqueUsers)))
	r.Wait()
	r.expect(`SELECT count(*) FROM users WHERE email = 'own' || id`, "(30)")
	r.expect(selectLetters, "")
}

func TestAnAsyncModelHoldsOneAggregateAtADeadLetter(t *testing.T) {
	t.Parallel()
	for _, cure := range []string{"redrive", "rebuild", "discard"} {
		t.Run(cure, func(t *testing.T) {
			t.Parallel()
			var mended atomic.Bool
			m := totalsFailingAt100(&mended)
			r := newRig(t)
			r.Serve(app(m))
			r.Send("counter", "count", "a", count{N: 100})
			r.Send("counter", "count", "a", count{N: 1})
			r.Send("counter", "count", "b", count{N: 1})
			r.Wait()
			r.expect(selectLetters, "(totals-on-counter/a,storage)")
			r.expect(`SELECT id FROM totals`, "(b)")
			status := r.status(m, func(s subscription.Status) bool { return s.Held == 2 && s.Behind == 2 })
			require.Contains(t, status.Reason, "division by zero")
			require.NotZero(t, status.HeldSince)

			store := r.store(m)
			letters := deadletter.New(deadletter.Config{Namespace: wire.Namespace(r.Namespace), Pool: store.Pool, Registry: store.Registry, NATS: r.NATS})
			act := func(verb deadletter.Verb) map[deadletter.Outcome]int64 {
				operation := &deadletter.Operation{Request: deadletter.Request{Verb: verb, Filter: deadletter.Filter{All: true}, Actor: "olga"}}
				if verb == deadletter.Redrive {
					operation.Wait = time.Minute
				}
				r.must(letters.Run(t.Context(), operation))
				return operation.Report().Verdicts
			}
			require.EqualValues(t, 1, act(deadletter.Redrive)[deadletter.DeadLettered])
			switch cure {
			case "redrive":
				mended.Store(true)
				require.EqualValues(t, 1, act(deadletter.Redrive)[deadletter.Applied])
			case "rebuild":
				expectError(t, r.rebuild(m), `"counter/a@1"`, "division by zero")
				mended.Store(true)
				r.must(r.rebuild(m))
			case "discard":
				act(deadletter.Discard)
				r.Wait()
				r.expect(`SELECT * FROM totals`, "(a,1,2) (b,1,1)")
				r.must(r.rebuild(m))
				r.expect(`SELECT * FROM totals`, "(a,1,2) (b,1,1)")
				r.expect(`SELECT stream, version, actor FROM settle.skipped_events`, "(counter/a,1,olga)")
				return
			}
			r.expectExact()
			r.Send("counter", "count", "a", count{N: 1})
			r.expectExact()
			r.expect(`SELECT stream FROM settle.held_events`, "")
		})
	}
}

type panicking struct{}

func (panicking) Value() (driver.Value, error) { panic("no value") }

func TestAFaultyFunctionHoldsOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	defer close(release)
	m := projection.Async("totals", totalsTable)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		addToTotals(w, e)
		switch e.AggregateID {
		case "panics":
			panic("no")
		case "exits":
			runtime.Goexit()
		case "hangs":
			<-release
		case "unencodable":
			w.Exec(`SELECT $1::bigint`, struct{}{})
		case "encoder":
			w.Exec(`SELECT $1::bigint`, panicking{})
		}
	})
	r := newRig(t)
	stop := r.Serve(app())
	for _, id := range []string{"panics", "exits", "hangs", "unencodable", "encoder"} {
		r.Send("counter", "count", "fine", count{N: 1, Times: 20})
		r.Send("counter", "count", id, count{N: 1, Times: 2})
	}
	stop()
	r.Serve(app(m), func(o *settle.Options) { o.HandlerTimeout, o.MaxAttempts = time.Second, 2 })
	r.Send("counter", "count", "fine", count{N: 1})
	r.Wait()
	r.expect(`SELECT * FROM totals`, "(fine,101,101)")
	r.expect(`SELECT split_part(stream, '/', 2), code, attempts FROM settle.dead_letters`,
		"(encoder,model,1) (exits,panic,1) (hangs,timeout,2) (panics,model,1) (unencodable,storage,1)")
}

func TestAnAsyncModelHonoursPauses(t *testing.T) {
	t.Parallel()
	other := users(projection.Async, looseUsers)
	r := newRig(t)
	r.Serve(app(totals(projection.Async), other))
	r.exec(`INSERT INTO settle.paused_subscriptions (name, paused_by) VALUES ('totals', 'olga')`)
	r.Send("counter", "count", "a", count{N: 1})
	r.await(`SELECT id FROM users`, "(a)")
	r.expect(`SELECT id FROM totals`, "")
	r.status(totals(projection.Async), func(s subscription.Status) bool { return s.State == subscription.Paused && s.Behind == 1 })

	r.exec(`UPDATE settle.service SET paused_at = now(); DELETE FROM settle.paused_subscriptions`)
	store := r.store(totals(projection.Async))
	survey, err := store.Survey(t.Context())
	r.must(err)
	r.must(survey.Work(t.Context(), store.Models()[0], false, nil))
	r.expect(`SELECT id FROM totals`, "")
	r.exec(`UPDATE settle.service SET paused_at = NULL`)
	r.expectExact()
}

func TestACommandToAModelHasNoEffect(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Async)))
	_, err := r.Client.Publish(t.Context(), client.Command{Aggregate: "totals-on-counter", Name: "counted", AggregateID: "a", Body: counted{N: 1000}})
	r.must(err)
	r.await(selectLetters, "(totals-on-counter/,unauthorized)")
	r.Send("counter", "count", "a", count{N: 1})
	r.Wait()
	r.expect(`SELECT * FROM totals`, "(a,1,1)")
}

func TestAFrozenFollowerLosesItsTurn(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Async)))
	frozen, err := r.store().Pool.Begin(t.Context())
	r.must(err)
	defer func() { _ = frozen.Rollback(t.Context()) }()
	_, err = frozen.Exec(t.Context(), r.sql(`SELECT pg_advisory_xact_lock('settle.model_copies'::regclass::oid::integer, 1)`))
	r.must(err)
	r.Send("counter", "count", "a", count{N: 1})
	r.expectExact()
}
