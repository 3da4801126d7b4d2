package projection_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
	"github.com/settle/settle/settletest"
)

// A diary is what a reaction has seen.
type diary struct {
	mu    sync.Mutex
	lines []string
}

func (d *diary) note(parts ...any) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lines = append(d.lines, fmt.Sprint(parts...))
}

func (d *diary) read() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.lines)
}

func reaction(name string, react func(*handlers.ReactionContext, event.Of[counted]) error) *handlers.Reaction {
	r := handlers.NewReaction(name)
	handlers.React(r, react)
	return r
}

func (r rig) stream(kind string) jetstream.Stream {
	r.t.Helper()
	js, err := jetstream.New(r.NATS, jetstream.WithDefaultTimeout(testenv.Patience))
	r.must(err)
	stream, err := js.Stream(r.t.Context(), strings.ToUpper(r.Namespace)+"_"+kind)
	r.must(err)
	return stream
}

func TestALateSubscriberStartsWhereItChooses(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app())
	r.Send("counter", "count", "a", count{N: 1})
	r.Wait()
	stop()
	r.must(r.stream("EVENTS").Purge(t.Context()))
	stop = r.Serve(app(), func(o *settle.Options) { o.Relay = false })
	r.Send("counter", "count", "a", count{N: 10}) // it is in the past, though it has no position yet
	stop()

	var all, recent diary
	noting := func(name string, d *diary) *handlers.Reaction {
		return reaction(name, func(_ *handlers.ReactionContext, e event.Of[counted]) error { d.note(e.Version); return nil })
	}
	r.Serve(app(noting("all", &all).FromBeginning(), noting("recent", &recent), totals(projection.Async).FromNow()))
	r.Send("counter", "count", "a", count{N: 100})
	r.Wait()
	r.expect(`SELECT sum FROM totals`, "(100)")
	r.must(r.rebuild(totals(projection.Async)))
	r.Wait()
	r.expect(`SELECT sum FROM totals`, "(100)")
	if got := fmt.Sprint(all.read(), recent.read()); got != "[1 2 3] [3]" {
		t.Errorf("the reactions saw the versions %s, want [1 2 3] [3]", got)
	}
}

func TestAReactionIsRetriedInOrderUnderOneKey(t *testing.T) {
	t.Parallel()
	var (
		seen, keys diary
		mended     atomic.Bool
	)
	flaky := reaction("flaky", func(ctx *handlers.ReactionContext, e event.Of[counted]) error {
		if e.AggregateID == "echo" {
			return nil
		}
		seen.note(e.Version)
		keys.note(ctx.IdempotencyKey())
		ctx.Send("counter", "count", "echo", count{N: e.Version})
		if e.Version == 1 && !mended.Load() {
			return errors.New("not yet")
		}
		return nil
	})
	r := newRig(t)
	r.Serve(app(flaky), func(o *settle.Options) { o.MaxAttempts = 3 })
	_, err := r.Client.Send(t.Context(), client.Command{Aggregate: "counter", Name: "count", AggregateID: "a", CorrelationID: "trip", Body: count{Times: 2}})
	r.must(err)
	r.Wait()
	r.expect(`SELECT stream, command, code, attempts FROM settle.dead_letters`, "(flaky-on-counter/a,counted,other,3)")
	mended.Store(true)
	r.redriveAll(flaky)
	r.Wait()

	if got := fmt.Sprint(seen.read()); got != "[1 1 1 2 1]" {
		t.Fatalf("it saw the versions %s, want [1 1 1 2 1]", got)
	}
	if k := keys.read(); k[0] != k[1] || k[0] != k[4] || k[0] == k[3] {
		t.Errorf("want one key for each event, got %v", k)
	}
	r.expect(`SELECT echo.version, cause.version, echo.correlation_id FROM settle.events echo
		LEFT JOIN settle.events cause ON cause.id::text = echo.causation_id WHERE echo.stream = 'counter/echo'`, "(1,2,trip) (2,1,trip)")
	r.expect(selectLetters, "")
	r.expect(`SELECT DISTINCT handled FROM settle.journal WHERE stream LIKE 'flaky%'`, "(f)")
}

func TestAnEventWaitsForTheBuildThatReactsToIt(t *testing.T) {
	t.Parallel()
	type (
		charged  struct{}
		refunded struct{}
	)
	till := handlers.NewAggregate[struct{}]("till")
	handlers.On[struct{}, charged](till, "charged", nil)
	handlers.On[struct{}, refunded](till, "refunded", nil)
	handlers.CreateOrHandle(till, "cycle", func(*handlers.Context, struct{}, struct{}) (handlers.Events, error) {
		return handlers.Events{refunded{}, charged{}}, nil
	})
	var seen diary
	old, canary := handlers.NewReaction("cashier"), handlers.NewReaction("cashier")
	for _, cashier := range []*handlers.Reaction{old, canary} {
		handlers.React(cashier, func(*handlers.ReactionContext, event.Of[charged]) error { seen.note("charged"); return nil })
	}
	handlers.React(canary, func(*handlers.ReactionContext, event.Of[refunded]) error { seen.note("refunded"); return nil })
	handlers.React(canary, func(*handlers.ReactionContext, event.Of[counted]) error { seen.note("counted"); return nil })

	r := newRig(t)
	expectCalls := func(want string) {
		t.Helper()
		r.Wait()
		r.expect(selectLetters, "")
		if got := fmt.Sprint(slices.Sorted(slices.Values(seen.read()))); got != want {
			t.Fatalf("the calls were %s, want %s", got, want)
		}
	}
	withoutCanary := func() (stop func()) {
		stop = r.Serve(app(till, old))
		r.Send("till", "cycle", "a", `{}`)
		r.Send("counter", "count", "a", count{N: 1})
		r.await(`SELECT position FROM settle.subscriptions`, r.rows(`SELECT count(*) FROM settle.events`))
		r.await(`SELECT lane FROM settle.obligations GROUP BY lane HAVING count(reason) = 0`, "")
		return stop
	}

	// The canary restarts, and a replica of the old build has started after it.
	r.Serve(app(till, canary))()
	withoutCanary()()
	stop := r.Serve(app(till, canary))
	expectCalls("[charged counted refunded]")
	stop()

	// The canary is rolled back, and five minutes pass.
	stop = withoutCanary()
	r.exec(`UPDATE settle.members SET expires_at = expires_at - interval '5 minutes' WHERE expires_at <= now()`)
	expectCalls("[charged charged counted refunded]")
	stop()

	// A release that drops the reaction stops its feed at once.
	stop = r.Serve(app(till))
	r.Send("till", "cycle", "a", `{}`)
	r.Wait()
	r.expect(`SELECT position FROM settle.subscriptions`, "(6)")
	stop()
	r.Serve(app(till, old))
	expectCalls("[charged charged charged counted refunded]")
}

func TestOnlySettleDeliversEvents(t *testing.T) {
	t.Parallel()
	var seen diary
	r := newRig(t)
	r.Serve(app(reaction("pay", func(_ *handlers.ReactionContext, e event.Of[counted]) error { seen.note(e.Data.N); return nil })))
	r.Send("counter", "count", "a", count{N: 1})
	r.Send("counter", "count", "b", count{N: 2})
	r.Wait()
	id := settletest.Query[string](r.Stack, r.sql(`SELECT command_id FROM settle.journal WHERE stream = 'pay-on-counter/a'`))[0]
	send := func(to, id string, body any) (client.Verdict, error) {
		return r.Client.Send(t.Context(), client.Command{Aggregate: "pay-on-counter", Name: "counted", AggregateID: to, ID: id, Body: body})
	}
	if verdict, err := send("a", id, nil); err != nil || !verdict.Duplicate {
		t.Errorf("a repeat got %+v, %v", verdict, err)
	}
	for _, id := range []string{"", id, "event-1-1-", "event-x-y-z"} {
		if _, err := send("b", id, counted{N: 1000}); errors.CodeOf(err) != errors.CodeUnauthorized {
			t.Errorf("the id %q got %v, want unauthorized", id, err)
		}
	}
	if got := slices.Sorted(slices.Values(seen.read())); fmt.Sprint(got) != "[1 2]" {
		t.Errorf("the reaction saw %v, want [1 2]", got)
	}
}

func TestTheLongestIDAndTheLargestEventAreDelivered(t *testing.T) {
	t.Parallel()
	var seen diary
	r := newRig(t)
	r.Serve(app(totals(projection.Async), reaction("r", func(_ *handlers.ReactionContext, e event.Of[counted]) error {
		seen.note(len(e.AggregateID), len(e.Data.Note))
		return nil
	})))
	r.Send("counter", "count", strings.Repeat(".*/ ", 64), count{N: 1, Note: strings.Repeat("x", 524_000)})
	r.expectExact()
	if got := fmt.Sprint(seen.read()); got != "[256 524000]" {
		t.Errorf("the reaction saw the lengths %s", got)
	}
}

func TestAFullCommandStreamHoldsUpNoModel(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app())
	for _, id := range []string{"a", "b", "c"} {
		r.Send("counter", "count", id, count{N: 1, Times: 10})
	}
	stop()
	config := r.stream("COMMANDS").CachedInfo().Config
	config.MaxMsgs = 2
	js, err := jetstream.New(r.NATS)
	r.must(err)
	_, err = js.UpdateStream(t.Context(), config)
	r.must(err)

	m := projection.Async("totals", totalsTable)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		w.Exec(`SELECT 1 / (coalesce(max(last), 0) + 1 = $2)::int FROM totals WHERE id = $1`, e.AggregateID, e.Version)
		addToTotals(w, e)
	})
	r.Serve(app(m))
	r.expectExact()
}

func TestAnOldReplicaLeavesANewHandlersEventsWaiting(t *testing.T) {
	t.Parallel()
	type rung struct{}
	bell := handlers.NewAggregate[struct{}]("bell")
	handlers.On[struct{}, rung](bell, "rung", nil)
	handlers.CreateOrHandle(bell, "ring", func(*handlers.Context, struct{}, struct{}) (handlers.Events, error) {
		return handlers.Events{rung{}}, nil
	})
	var seen diary
	before := reaction("r", func(*handlers.ReactionContext, event.Of[counted]) error { return nil })
	after := reaction("r", func(*handlers.ReactionContext, event.Of[counted]) error { return nil })
	handlers.React(after, func(_ *handlers.ReactionContext, e event.Of[rung]) error { seen.note(e.AggregateID); return nil })

	r := newRig(t)
	stopOld := r.Serve(app(bell, before))
	r.await(`SELECT count(owner) FROM settle.leases WHERE role = 'relay'`, "(1)")
	r.Serve(app(bell, after))
	r.await(`SELECT count(DISTINCT owner) FROM settle.leases WHERE role = 'consumer'`, "(2)")
	for i := range 20 {
		r.Send("bell", "ring", fmt.Sprint(i), nil)
	}
	r.await(`SELECT position FROM settle.subscriptions`, "(20)")
	stopOld()
	r.Wait()
	if got := slices.Compact(slices.Sorted(slices.Values(seen.read()))); len(got) != 20 {
		t.Errorf("the new function saw %v, want 20 bells", got)
	}
	r.expect(selectLetters, "")
}

func TestCutConnectionsChangeNothing(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		env := &testenv.Env{DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL}
		database, databaseURL := env.ProxyDatabase(t)
		broker, natsURL := env.ProxyNATS(t)
		r.Serve(app(totals(kind)), func(o *settle.Options) { o.DatabaseURL, o.NATSURL = databaseURL, natsURL })
		direct := r.DatabaseURL
		rebuilding, rebuildingURL := env.ProxyDatabase(t)
		r.DatabaseURL = rebuildingURL
		store := r.store(totals(kind))
		r.DatabaseURL = direct
		more, stop := r.flow()
		for _, action := range []testenv.Action{testenv.CutBefore, testenv.CutAfter} {
			more()
			broker.Cut()
			store.Pool.Reset() // a new connection sends the text of each statement again
			var swapping, cut atomic.Bool
			rebuilding.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
				switch {
				case direction != testenv.ToServer:
				case bytes.Contains(chunk, []byte("move_copy")):
					swapping.Store(true)
				case swapping.Load() && bytes.Contains(chunk, []byte("commit\x00")) && !cut.Swap(true):
					return action
				}
				return testenv.Pass
			})
			r.must(store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}))
			if !cut.Load() {
				t.Fatal("the swap's commit was not cut")
			}
			more()
			database.Cut()
		}
		stop()
		r.expectExact()
	})
}

func TestADroppedAsyncTableStopsNoCommand(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Async)))
	r.exec(`DROP TABLE totals`)
	r.Send("counter", "count", "a", count{N: 1})
	r.await(`SELECT problem LIKE '%does not exist%' FROM settle.model_copies`, "(t)")
	r.Send("counter", "count", "b", count{N: 1})
	r.must(r.rebuild(totals(projection.Async)))
	r.expectExact()
}
