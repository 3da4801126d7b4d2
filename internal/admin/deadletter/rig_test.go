package deadletter

import (
	"context"
	"encoding/json"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A rig is a consumer, a relay and a Service. Beside the ledger it has two
// aggregates that list their notes: "diary", and "strict", which stops at a dead letter.
type rig struct {
	*Service
	t   *testing.T
	ctx context.Context
	env *testenv.Env

	broken  atomic.Bool  // notes fail while it is set
	handled atomic.Int64 // calls of the notes' handler
}

type (
	note struct {
		Text string `json:"text"`
	}
	notes struct{ Texts []string }
)

// newIdleRig has neither a consumer nor a relay yet.
func newIdleRig(t *testing.T, options ...testenv.Option) *rig {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	t.Cleanup(cancel)
	r := &rig{t: t, ctx: ctx, env: testenv.New(t, options...)}
	registry := must.Get(engine.NewRegistry(ledger.Aggregate(), r.notebook("diary"), r.notebook("strict").StopAtDeadLetter()))
	r.Service = New(Config{Namespace: r.env.Namespace, Pool: r.env.Pool, NATS: r.env.NATS, Registry: registry})
	return r
}

func newRig(t *testing.T, options ...testenv.Option) *rig {
	t.Helper()
	r := newIdleRig(t, options...)
	r.consume()
	r.relay()
	return r
}

func (r *rig) notebook(name string) *handlers.Aggregate[notes] {
	a := handlers.NewAggregate[notes](name)
	handlers.On(a, "noted", func(s *notes, e note) { s.Texts = append(s.Texts, e.Text) })
	handlers.CreateOrHandle(a, "note", func(_ *handlers.Context, _ notes, c note) (handlers.Events, error) {
		r.handled.Add(1)
		switch {
		case c.Text == "exit":
			runtime.Goexit()
		case c.Text == "hang":
			<-r.ctx.Done()
		case r.broken.Load():
			return nil, errors.New("the ink is dry")
		}
		return handlers.Events{c}, nil
	})
	return a
}

// background runs work until stop is called, or the test ends.
func (r *rig) background(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	stop = func() { cancel(); running.Wait() }
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) serve(run func(context.Context) error) (stop func()) {
	return r.background(func(ctx context.Context) {
		if err := run(ctx); err != nil {
			r.t.Error(err)
		}
	})
}

func (r *rig) consume() (stop func()) {
	return r.serve(must.Get(consumer.New(consumer.Config{
		Namespace: r.env.Namespace, Pool: r.env.Pool, NATS: r.env.NATS, Registry: r.config.Registry, Logger: r.env.Logger,
		Build: "test", MaxAttempts: 1,
	})).Run)
}

func (r *rig) relay() (stop func()) {
	return r.serve(must.Get(outbox.NewRelay(r.env.Pool, r.env.NATS, outbox.RelayOptions{Namespace: string(r.env.Namespace), Logger: r.env.Logger})).Run)
}

// must is for calls that no test expects to fail.
func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if g, w := must.Get(json.Marshal(got)), must.Get(json.Marshal(want)); string(g) != string(w) {
		t.Errorf("%s: got %s, want %s", what, g, w)
	}
}

// send publishes to "aggregate.command.id", with a command id if one is given.
func (r *rig) send(tail, body string, commandID ...string) {
	r.t.Helper()
	msg := &nats.Msg{Subject: string(r.env.Namespace) + ".cmd." + tail, Data: []byte(body)}
	if len(commandID) > 0 {
		msg.Header = nats.Header{wire.HeaderCommandID: commandID}
	}
	_, err := r.env.JS.PublishMsg(r.ctx, msg)
	r.check(err)
}

// settle waits until everything that was sent or redriven has its verdict.
func (r *rig) settle() {
	r.t.Helper()
	testenv.Eventually(r.t, "every verdict", func() bool {
		waiting := r.count(`SELECT (SELECT count(*) FROM settle.outbox) + count(*) FROM settle.dead_letters WHERE status = 'redriving'`)
		return waiting == 0 && r.stored(r.env.Namespace.CommandStream()) == 0
	})
}

func (r *rig) stored(stream string) int {
	s, err := r.env.JS.Stream(r.ctx, stream)
	if err != nil {
		return -1
	}
	return int(s.CachedInfo().State.Msgs)
}

func (r *rig) count(sql string) (n int) {
	r.t.Helper()
	r.check(r.env.Pool.QueryRow(r.ctx, r.schema.SQL(sql)).Scan(&n))
	return n
}

// kill sends a command that fails, and returns its dead letter.
func (r *rig) kill(tail, body string, commandID ...string) int64 {
	r.t.Helper()
	const newest = `SELECT coalesce(max(id), 0) FROM settle.dead_letters`
	before := r.count(newest)
	r.send(tail, body, commandID...)
	testenv.Eventually(r.t, "a dead letter", func() bool { return r.count(newest) > before })
	return int64(r.count(newest))
}

func (r *rig) show(id int64) Detail { return must.Get(r.Show(r.ctx, id)) }

func (r *rig) current(aggregate, id string, into any) {
	if state := must.Get(r.state(r.ctx, event.StreamID{Aggregate: aggregate, ID: id})); state.Version > 0 {
		r.check(json.Unmarshal(state.State, into))
	}
}

func (r *rig) balance(id string) int64 {
	var account ledger.Account
	r.current(ledger.Name, id, &account)
	return account.Balance
}

func (r *rig) texts(aggregate, id string) []string {
	var n notes
	r.current(aggregate, id, &n)
	return n.Texts
}

func byID(ids ...int64) Request { return Request{Filter: Filter{IDs: ids}, Actor: "ada"} }

func everything() Request { return Request{Filter: Filter{All: true}, Actor: "ada"} }

func overtaking(request Request) Request {
	request.Overtake = true
	return request
}

func (r *rig) attempt(verb Verb, request Request) (Report, error) {
	o := &Operation{Request: request, MaxResults: math.MaxInt}
	o.Verb = verb
	err := r.Run(r.ctx, o)
	return o.Report(), err
}

func (r *rig) do(verb Verb, request Request) Report { return must.Get(r.attempt(verb, request)) }

func (r *rig) counted(verb Verb, request Request) Report {
	request.Verb = verb
	return must.Get(r.Count(r.ctx, request))
}

func receiptsOf(report Report) (receipts []Receipt) {
	for _, result := range report.Results {
		if result.Receipt != nil {
			receipts = append(receipts, *result.Receipt)
		}
	}
	return receipts
}

func (r *rig) redrive(request Request) []Receipt { return receiptsOf(r.do(Redrive, request)) }

func (r *rig) discard(request Request) []Receipt { return receiptsOf(r.do(Discard, request)) }

func (r *rig) wait(receipts []Receipt) []Outcome {
	r.t.Helper()
	run := r.newRun(&Operation{Request: Request{Wait: testenv.Patience}, MaxResults: math.MaxInt})
	run.awaited = slices.DeleteFunc(slices.Clone(receipts), func(receipt Receipt) bool { return !run.Awaits(receipt) })
	r.check(run.await(r.ctx))
	return pick(run.Report().Results, func(result Result) Outcome { return result.Verdict.Outcome })
}

func (r *rig) dryRun(request Request) []Prediction {
	request.DryRun = true
	return pick(r.do(Redrive, request).Results, func(result Result) Prediction { return *result.Prediction })
}

func (r *rig) proposals(f Filter, mode repair.Mode) []*Proposal {
	return pick(r.do(Repair, Request{Filter: f, Mode: mode, DryRun: true}).Results, func(result Result) *Proposal { return result.Proposal })
}

func pick[T, F any](all []T, field func(T) F) (fields []F) {
	for _, one := range all {
		fields = append(fields, field(one))
	}
	return fields
}

func effects(receipts []Receipt) []Effect {
	return pick(receipts, func(r Receipt) Effect { return r.Effect })
}

func outcomes(predictions []Prediction) []Outcome {
	return pick(predictions, func(t Prediction) Outcome { return t.Outcome })
}
