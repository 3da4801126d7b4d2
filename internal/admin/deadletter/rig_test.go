package deadletter

import (
	"context"
	"encoding/json"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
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
	start.Relay(r.env)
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

func (r *rig) consume() {
	start.Consumer(r.env, consumer.Config{Registry: r.config.Registry, MaxAttempts: 1})
}

// send publishes to "aggregate.command.id", with a command id if one is given.
func (r *rig) send(tail, body string, commandID ...string) {
	r.t.Helper()
	var headers []string
	for _, id := range commandID {
		headers = append(headers, wire.HeaderCommandID, id)
	}
	r.env.Send(tail, body, headers...)
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if g, w := must.Get(json.Marshal(got)), must.Get(json.Marshal(want)); string(g) != string(w) {
		t.Errorf("%s: got %s, want %s", what, g, w)
	}
}

// settle waits until everything that was sent or redriven has its verdict.
func (r *rig) settle() {
	r.t.Helper()
	testenv.Eventually(r.t, "every verdict", func() bool {
		waiting := r.env.Count(`(SELECT FROM settle.outbox UNION ALL SELECT FROM settle.dead_letters WHERE status = 'redriving') waiting`)
		return waiting == 0 && r.env.Backlog() == 0
	})
}

// kill sends a command that fails, and returns its dead letter.
func (r *rig) kill(tail, body string, commandID ...string) int64 {
	r.t.Helper()
	newest := func() int64 {
		return testenv.Query[int64](r.env, `SELECT coalesce(max(id), 0) FROM settle.dead_letters`)[0]
	}
	before := newest()
	r.send(tail, body, commandID...)
	testenv.Eventually(r.t, "a dead letter", func() bool { return newest() > before })
	return newest()
}

func (r *rig) show(id int64) Detail { return must.Get(r.Show(r.ctx, id)) }

func (r *rig) current(aggregate, id string, into any) {
	if state := must.Get(r.state(r.ctx, event.StreamID{Aggregate: aggregate, ID: id})); state.Version > 0 {
		r.env.Check(json.Unmarshal(state.State, into))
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
	r.env.Check(run.await(r.ctx))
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
