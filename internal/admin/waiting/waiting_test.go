package waiting_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// An order fails at the step that its commands name, until the rig is mended.
type (
	place struct {
		Fails string `json:"fails,omitempty"`
	}
	placed place
)

var ada = action.By{Actor: "ada", Note: "the bank is back"}

// A rig's backoffs last an hour, so nothing is tried twice unless an operator asks or its partition moves.
type rig struct {
	*testenv.Env
	waiting.Service
	t      *testing.T
	mended atomic.Bool
	onTry  atomic.Pointer[func()] // runs once, in the next handler
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	env := testenv.New(t, testenv.Partitions(4))
	return &rig{Env: env, t: t, Service: waiting.Service{Pool: env.Pool, Namespace: env.Namespace}}
}

func (r *rig) serve() (stop func()) {
	failsAt := func(step, fails string) bool { return fails == step && !r.mended.Load() }
	orders := handlers.NewAggregate[struct{}]("order")
	handlers.On[struct{}, placed](orders, "placed", nil)
	handlers.CreateOrHandle(orders, "place", func(ctx *handlers.Context, _ struct{}, c place) (handlers.Events, error) {
		if hook := r.onTry.Swap(nil); hook != nil {
			(*hook)()
		}
		switch {
		case failsAt("bank", c.Fails):
			return nil, errors.Unavailable("the bank answered 503 for %q", ctx.AggregateID())
		case failsAt("bug", c.Fails):
			return nil, errors.New("a bug")
		case c.Fails == "follow-up":
			ctx.Send("order", "place", "next", place{"bank"})
		}
		return handlers.Events{placed(c)}, nil
	})
	mailer := handlers.NewReaction("mailer")
	handlers.React(mailer, func(_ *handlers.ReactionContext, e event.Of[placed]) error {
		if failsAt("mail", e.Data.Fails) {
			return errors.Unavailable("no mail server")
		}
		return nil
	})
	seen := projection.Async("seen", `CREATE TABLE seen (id text PRIMARY KEY, n bigint)`)
	projection.On(seen, func(w *projection.Writer, e event.Of[placed]) {
		if failsAt("model", e.Data.Fails) {
			w.Exec(`DO $$ BEGIN RAISE 'not now' USING ERRCODE = 'object_not_in_prerequisite_state'; END $$`)
		}
		w.Row("seen", e.AggregateID).Add("n", 1)
	})
	source := handlers.NewSource("hooks", r.hooks(), "", func(*handlers.SourceContext, handlers.SourceMessage) error {
		if !r.mended.Load() {
			return errors.Unavailable("no key")
		}
		return nil
	}).FromBeginning()

	ready := make(chan struct{})
	stop = testenv.Serve(r.t, func(ctx context.Context) error {
		return settle.Run(ctx, settle.NewApp(orders, mailer, seen, source), settle.Options{
			Namespace: string(r.Env.Namespace), DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Relay: true, Build: "test", Logger: r.Logger,
			BackoffInitial: time.Hour, BackoffMax: time.Hour, OnReady: sync.OnceFunc(func() { close(ready) }),
		})
	})
	testenv.Receive(r.t, "the service to start", ready)
	return stop
}

func (r *rig) hooks() string { return "HOOKS_" + string(r.Env.Namespace) }

func (r *rig) place(id, fails, commandID string) {
	r.Send("order.place."+wire.EscapeID(id), fmt.Sprintf(`{"fails":%q}`, fails), wire.HeaderCommandID, commandID)
}

func (r *rig) list(f waiting.Filter) []waiting.Wait {
	return must.Get(r.List(r.t.Context(), f, "", 100)).Waits
}

// await waits until the list is as wanted, in any order.
func (r *rig) await(f waiting.Filter, want ...string) {
	r.t.Helper()
	var got []string
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the list was %q", got)
		}
	}()
	testenv.Eventually(r.t, fmt.Sprintf("the waits %q", want), func() bool {
		got = nil
		for _, w := range r.list(f) {
			got = append(got, fmt.Sprintf("%s %s %s/%s %s×%d +%d%s", w.Kind, w.Handler, w.Aggregate, w.AggregateID, w.State, w.Attempts, w.Behind, w.HeldBy))
		}
		return slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want)))
	})
}

func (r *rig) try(f waiting.Filter) waiting.Result {
	return must.Get(r.TryNow(r.t.Context(), f, ada, false))
}

func TestEveryKindOfWaitIsShownAndCanBeTriedNow(t *testing.T) {
	r := newRig(t)
	hook := string(r.Env.Namespace) + "-hook"
	must.Get(r.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: r.hooks(), Subjects: []string{hook}}))
	t.Cleanup(func() { _ = r.JS.DeleteStream(context.WithoutCancel(t.Context()), r.hooks()) })
	must.Get(r.JS.Publish(t.Context(), hook, []byte("{}")))
	r.serve()
	r.serve()
	testenv.Eventually(t, "the replicas to share the partitions", func() bool {
		return r.Count(`(SELECT FROM settle.leases WHERE role = 'consumer' AND owner IS NOT NULL GROUP BY owner HAVING count(*) IN (2, 3)) o`) == 2 &&
			r.Count(`settle.leases WHERE role = 'consumer' AND owner IS NULL`) == 0
	})
	for i, fails := range []string{"bank", "bank", "bug", "mail", "model", "follow-up"} {
		r.place(fmt.Sprint("a.é ", i), fails, fmt.Sprint("first-", i))
	}
	r.AwaitRows(6, `settle.waits`)
	for _, i := range []int{0, 2, 3, 4} {
		r.place(fmt.Sprint("a.é ", i), "", "second")
	}
	r.place("a.é 0", "", "third")
	orders := waiting.Filter{Aggregate: "order"}
	r.await(orders,
		"command place order/a.é 0 unavailable×0 +2", "command place order/a.é 1 unavailable×0 +0", "command place order/a.é 2 retrying×1 +1",
		"reaction mailer order/a.é 3 unavailable×0 +1", "read_model seen order/a.é 4 retrying×1 +1", "follow_up place order/next unavailable×0 +0")
	require.Equal(t, waits.Source, r.list(waiting.Filter{Handler: "hooks"})[0].Kind)

	summary := must.Get(r.Summarise(t.Context(), waiting.Filter{}, 2))
	require.Equal(t, []int64{7, 5, 5, 5}, []int64{summary.Count, summary.Unavailable, summary.Behind, summary.Causes})
	require.Len(t, summary.Groups, 2)
	bank := summary.Groups[0]
	require.Equal(t, []int64{3, 2}, []int64{bank.Count, bank.Behind})
	require.Contains(t, bank.Pattern, `the bank answered N for "…"`)

	first := r.list(waiting.Filter{Aggregate: "order", AggregateID: "a.é 0"})
	require.NoError(t, r.AddQueues(t.Context(), r.JS, first))
	require.Equal(t, []string{"first-0", "second", "third"}, []string{first[0].CommandID, first[0].Queue[0].CommandID, first[0].Queue[1].CommandID})
	require.Contains(t, first[0].Error, `503 for "a.é 0"`)
	require.WithinDuration(t, first[0].TriedAt.Add(time.Hour), first[0].NextTry, 15*time.Minute)

	var paged []waiting.Wait
	for page := (waiting.Listing{}); paged == nil || page.Next != ""; paged = append(paged, page.Waits...) {
		page = must.Get(r.List(t.Context(), waiting.Filter{}, page.Next, 2))
	}
	require.Equal(t, r.list(waiting.Filter{}), paged)

	// A try counts once, although the journal says that it is not due.
	bug := waiting.Filter{CommandID: "first-2"}
	require.Equal(t, waiting.Result{DryRun: true, Count: 1, Retrying: 1}, must.Get(r.TryNow(t.Context(), bug, ada, true)))
	require.Equal(t, waiting.Result{Count: 1, Retrying: 1}, r.try(bug))
	r.await(bug, "command place order/a.é 2 retrying×2 +1")
	require.False(t, r.list(bug)[0].Asked)

	r.mended.Store(true)
	require.Equal(t, 3, r.try(waiting.Filter{Cause: bank.Cause}).Count)
	r.await(orders, "command place order/a.é 2 retrying×2 +1", "reaction mailer order/a.é 3 unavailable×0 +1", "read_model seen order/a.é 4 retrying×1 +1")
	require.Equal(t, 4, r.try(waiting.Filter{}).Count)
	r.await(waiting.Filter{})
	r.AwaitRows(12, `settle.events`)
	const decisions = `SELECT concat_ws(' ', command_id, attempt, outcome) FROM settle.journal WHERE stream = $1 ORDER BY seq`
	require.Equal(t, []string{"first-0 1 applied", "second 1 applied", "third 1 applied"}, testenv.Query[string](r.Env, decisions, "order/a.é 0"))
	require.Equal(t, []string{"first-2 1 retry", "first-2 2 retry", "first-2 3 applied", "second 1 applied"}, testenv.Query[string](r.Env, decisions, "order/a.é 2"))
	testenv.Eventually(t, "the rows to go", func() bool { return r.Count(`settle.waits`) == 0 })

	records := must.Get(action.Store(r.Service).List(t.Context(), action.Filter{}, 0, 10)).Actions
	require.Len(t, records, 1+3+4)
	records = must.Get(action.Store(r.Service).List(t.Context(), action.Filter{AggregateID: "a.é 2"}, 0, 10)).Actions
	require.Len(t, records, 2, "one try by itself, and one among many")
	for _, record := range records {
		require.Equal(t, ada, record.By)
		require.Equal(t, action.Subject{Aggregate: "order", AggregateID: "a.é 2", MessageID: "first-2", Target: "command place"}, record.Subject)
	}
}

func TestWaitsAndRequestsOutliveTheirReplica(t *testing.T) {
	r := newRig(t)
	stop := r.serve()
	for _, id := range []string{"bank", "bug"} {
		r.place(id, id, "1")
	}
	r.place("decided", "bank", "1")
	r.await(waiting.Filter{}, "command place order/bank unavailable×0 +0", "command place order/bug retrying×1 +0", "command place order/decided unavailable×0 +0")
	since := r.list(waiting.Filter{AggregateID: "bank"})[0].Since

	// The replica hears a request while it is paused, and ends before it can act on it.
	must.Get(status.Pause(t.Context(), r.Env.Pool, r.Env.Namespace, "", "ada"))
	beat := testenv.Query[time.Time](r.Env, `SELECT max(expires_at) FROM settle.members WHERE role = 'consumer'`)[0]
	r.AwaitRows(1, `settle.members WHERE role = 'consumer' AND expires_at > $1::timestamptz + interval '1.2 s'`, beat)
	require.Equal(t, waiting.Result{Count: 1, Retrying: 1, Held: 1}, r.try(waiting.Filter{AggregateID: "bug"}))
	r.AwaitRows(1, `settle.waits WHERE heard`)
	stop()
	must.Get(status.Resume(t.Context(), r.Env.Pool, r.Env.Namespace, ""))

	// Its last act was a verdict, which it had no time to report.
	r.Exec(`
		INSERT INTO settle.journal (decided_at, n, attempt, appended, handled, stream, command_id, command, outcome, build, digest, body)
		VALUES (now(), 1, 1, 0, true, 'order/decided', '1', 'place', 'applied', 'test', '', '{"fails":"bank"}')`)
	r.await(waiting.Filter{}, "command place order/bank unavailable×0 +0no_consumer", "command place order/bug retrying×1 +0no_consumer")
	require.EqualValues(t, 2, must.Get(r.Summarise(t.Context(), waiting.Filter{}, 1)).Count)

	r.place("bank", "", "2")
	r.serve()
	r.await(waiting.Filter{}, "command place order/bank unavailable×0 +1", "command place order/bug retrying×2 +0")
	require.Equal(t, since, r.list(waiting.Filter{AggregateID: "bank"})[0].Since)
	testenv.Eventually(t, "the decided command's row to go", func() bool { return r.Count(`settle.waits`) == 2 })
}

func TestAWaitDatesFromItsFirstFailure(t *testing.T) {
	r := newRig(t)
	r.place("1", "bug", "1")
	tries := make(chan time.Time, 1)
	r.onTry.Store(new(func() { tries <- time.Now().Truncate(time.Microsecond) }))
	r.serve()
	r.await(waiting.Filter{}, "command place order/1 retrying×1 +0")
	since, tried := r.list(waiting.Filter{})[0].Since, <-tries
	require.False(t, since.Before(tried), "it has been failing since %s, and was first tried at %s", since, tried)

	r.try(waiting.Filter{})
	r.await(waiting.Filter{}, "command place order/1 retrying×2 +0")
	require.Equal(t, since, r.list(waiting.Filter{})[0].Since)
}

func TestARequestDuringATryGetsATryOfItsOwn(t *testing.T) {
	r := newRig(t)
	r.serve()
	r.place("1", "bug", "1")
	r.await(waiting.Filter{}, "command place order/1 retrying×1 +0")
	r.onTry.Store(new(func() { r.try(waiting.Filter{}) }))
	r.try(waiting.Filter{})
	r.AwaitRows(1, `settle.waits WHERE asked_at IS NULL`)
	require.Equal(t, 3, r.Count(`settle.journal`))
}

func TestARequestThatIsHeardDuringATrySurvivesItsSlowReport(t *testing.T) {
	r := newRig(t)
	var proxy *testenv.Proxy
	proxy, r.DatabaseURL = r.ProxyDatabase(t)
	r.serve()
	r.place("1", "bug", "1")
	r.await(waiting.Filter{}, "command place order/1 retrying×1 +0")
	r.onTry.Store(new(func() {
		r.try(waiting.Filter{})
		r.AwaitRows(1, `settle.waits WHERE heard`)
		proxy.Delay(100 * time.Millisecond)
	}))
	r.try(waiting.Filter{})
	r.AwaitRows(1, `settle.waits WHERE attempts > 1`)
	proxy.Delay(0)
	r.AwaitRows(1, `settle.waits WHERE asked_at IS NULL`)
	require.Equal(t, 3, r.Count(`settle.journal`))
}

func TestASlowReportOfAnEarlierTryLeavesARequest(t *testing.T) {
	r := newRig(t)
	fill(r.Env, 1)
	report := &pgx.Batch{}
	waits.Table{Schema: r.Env.Schema, Partition: 1}.QueuePut(report, []waits.Row{{
		Place: waits.Place{Sequence: 1, Lane: []byte("order.1")}, TriedAt: time.Now(), State: waits.Unavailable, About: []string{"order/1"},
	}})
	r.try(waiting.Filter{})
	r.Check(r.Env.Pool.SendBatch(t.Context(), report).Close())
	require.Equal(t, 1, r.Count(`settle.waits WHERE asked_at IS NOT NULL`))
}

// fill stores n waits, of ten causes.
func fill(env *testenv.Env, n int) {
	env.Exec(`
		INSERT INTO settle.waits (partition, sequence, since, tried_at, due_at, behind, attempts, n, lane, stream, command_id,
			kind, aggregate, aggregate_id, handler, command, state, cause, error, about)
		SELECT i % 16, i, now() - i * interval '1 ms', now(), now(), 1, 0, 0, convert_to('order.' || i, 'UTF8'), 'order/' || i, i,
			'command', 'order', i, 'place', 'place', 'unavailable', 'unavailable-' || i % 10, 'the bank answered 503', ARRAY['order/' || i]
		FROM generate_series(1, $1::integer) i`, n)
	env.Exec(`ANALYZE settle.waits`)
}

func TestManyWaitsAreCountedUpToALimitAndAllTried(t *testing.T) {
	r := newRig(t)
	fill(r.Env, waiting.MaxCounted+500)
	summary := must.Get(r.Summarise(t.Context(), waiting.Filter{}, 3))
	require.True(t, summary.More)
	require.EqualValues(t, waiting.MaxCounted, summary.Count)
	require.Equal(t, 2050, r.try(waiting.Filter{Cause: "unavailable-3"}).Count)
	require.Equal(t, 2050, r.Count(`settle.waits WHERE asked_at IS NOT NULL`))

	_, err := r.List(t.Context(), waiting.Filter{}, "nonsense", 1)
	require.Equal(t, errors.CodeInvalid, errors.CodeOf(err))
	_, err = r.List(t.Context(), waiting.Filter{AggregateID: "\x00"}, "", 1)
	require.Equal(t, errors.CodeInvalid, errors.CodeOf(err))
}

func BenchmarkAMillionWaits(b *testing.B) {
	env := testenv.New(b)
	fill(env, 1_000_000)
	service := waiting.Service{Pool: env.Pool, Namespace: env.Namespace}
	for name, f := range map[string]waiting.Filter{"all": {}, "cause": {Cause: "unavailable-3"}, "aggregate": {Aggregate: "order", AggregateID: "7"}} {
		b.Run("summary/"+name, func(b *testing.B) {
			for b.Loop() {
				must.Get(service.Summarise(b.Context(), f, 20))
			}
		})
		b.Run("list/"+name, func(b *testing.B) {
			for b.Loop() {
				must.Get(service.List(b.Context(), f, "", 50))
			}
		})
	}
}
