package projection_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
	"github.com/settle/settle/settletest"
)

type count struct {
	N     int64  `json:"n"`
	Times int    `json:"times,omitempty" default:"1"`
	Note  string `json:"note,omitempty"`
}

type counted struct {
	N    int64  `json:"n"`
	Note string `json:"note,omitempty"`
}

func counter() *handlers.Aggregate[struct{}] {
	c := handlers.NewAggregate[struct{}]("counter")
	handlers.On[struct{}, counted](c, "counted", nil)
	handlers.CreateOrHandle(c, "count", func(ctx *handlers.Context, _ struct{}, c count) (handlers.Events, error) {
		if c.Note == "announce" {
			ctx.Publish("news", nil, handlers.At(ctx.Now().AddDate(1, 0, 0)))
		}
		return slices.Repeat(handlers.Events{counted{c.N, c.Note}}, c.Times), nil
	})
	return c
}

func app(parts ...handlers.Part) *settle.App { return settle.NewApp(append(parts, counter())...) }

type declare = func(name, tables string) *projection.Model

// eachKind runs a test for inline and for async models.
func eachKind(t *testing.T, test func(*testing.T, declare)) {
	t.Parallel()
	for name, kind := range map[string]declare{"inline": projection.Inline, "async": projection.Async} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

// totals comes out wrong if an event is missed, repeated or out of order.
func totals(kind declare) *projection.Model {
	m := kind("totals", totalsTable)
	projection.On(m, addToTotals)
	return m
}

const totalsTable = `CREATE TABLE totals (id text PRIMARY KEY, sum bigint NOT NULL CHECK (sum >= 0), last bigint NOT NULL)`

func addToTotals(w *projection.Writer, e event.Of[counted]) {
	w.Row("totals", e.AggregateID).Add("sum", e.Data.N).Set("last", e.Version)
}

// totalsFailingAt100 is an async model whose write of a count of 100 fails until it is mended.
func totalsFailingAt100(mended *atomic.Bool) *projection.Model {
	m := projection.Async("totals", totalsTable)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		if e.Data.N == 100 && !mended.Load() {
			w.Exec(`SELECT 1 / 0`)
		}
		addToTotals(w, e)
	})
	return m
}

type rig struct {
	*settletest.Stack
	t *testing.T
}

func newRig(t *testing.T) rig { return rig{settletest.NewStack(t), t} }

// Serve has enough partitions for two replicas to get some each.
func (r rig) Serve(app *settle.App, adjust ...func(*settle.Options)) (stop func()) {
	r.t.Helper()
	return r.Stack.Serve(app, append(adjust, func(o *settle.Options) { o.Partitions = 3 })...)
}

func (r rig) sql(statement string) string {
	return postgres.Schema(r.Namespace).SQL(statement)
}

func (r rig) exec(statement string) {
	r.t.Helper()
	_, err := r.Pool.Exec(r.t.Context(), r.sql(statement))
	r.must(err)
}

func (r rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// rows returns a query's rows as PostgreSQL prints them, sorted.
func (r rig) rows(query string) string {
	r.t.Helper()
	rows := settletest.Query[string](r.Stack, r.sql(`SELECT q::text FROM (`+query+`) q`))
	slices.Sort(rows)
	return strings.Join(rows, " ")
}

func (r rig) expect(query, want string) {
	r.t.Helper()
	if got := r.rows(query); got != want {
		r.t.Errorf("%s\n got %.1000s\nwant %.1000s", query, got, want)
	}
}

func (r rig) await(query, want string) {
	r.t.Helper()
	testenv.Eventually(r.t, query+" to give "+want, func() bool { return r.rows(query) == want })
}

const (
	selectTruth   = `SELECT substr(stream, length('counter/') + 1), sum((data ->> 'n')::bigint), max(version) FROM settle.events GROUP BY stream`
	selectLetters = `SELECT stream, code FROM settle.dead_letters WHERE status = 'open'`
)

// expectExact compares totals with the events, once all is quiet.
func (r rig) expectExact() {
	r.t.Helper()
	r.Wait()
	want := r.rows(selectTruth)
	if want == "" {
		r.t.Fatal("there are no events to compare with")
	}
	r.expect(`SELECT id, sum, last FROM totals`, want)
	r.expect(selectLetters, "")
}

func (r rig) store(parts ...handlers.Part) subscription.Store {
	r.t.Helper()
	registry, err := engine.NewRegistry(app(parts...))
	r.must(err)
	pool, err := postgres.Open(context.Background(), r.DatabaseURL, "test")
	r.must(err)
	r.t.Cleanup(pool.Close)
	return subscription.Store{Pool: pool, Schema: postgres.Schema(r.Namespace), Registry: registry, Build: "test"}
}

func (r rig) redriveAll(parts ...handlers.Part) {
	r.t.Helper()
	store := r.store(parts...)
	letters := deadletter.New(deadletter.Config{Namespace: wire.Namespace(r.Namespace), Pool: store.Pool, Registry: store.Registry, NATS: r.NATS})
	request := deadletter.Request{Verb: deadletter.Redrive, Filter: deadletter.Filter{All: true}, Actor: "test"}
	r.must(letters.Run(r.t.Context(), &deadletter.Operation{Request: request}))
}

// flow keeps commands coming until stop is called. Awaiting more returns once
// some further ones have been applied.
func (r rig) flow() (more, stop func()) {
	var (
		senders sync.WaitGroup
		stopped atomic.Bool
		applied atomic.Int64
	)
	for sender := range 4 {
		senders.Go(func() {
			for i := 0; !stopped.Load(); i++ {
				command := client.Command{Aggregate: "counter", Name: "count", AggregateID: fmt.Sprint(sender, "-", i%7), Body: count{N: int64(i), Times: 1 + i%3}}
				if _, err := r.Client.Send(context.Background(), command); err != nil {
					r.t.Error(err)
					return
				}
				applied.Add(1)
			}
		})
	}
	stop = func() { stopped.Store(true); senders.Wait() }
	r.t.Cleanup(stop)
	return func() {
		goal := applied.Load() + 20
		testenv.Eventually(r.t, "commands to flow", func() bool { return applied.Load() >= goal })
	}, stop
}

func expectError(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got the error %v, want one with %q", err, text)
		}
	}
}
