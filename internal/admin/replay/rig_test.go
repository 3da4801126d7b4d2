package replay

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// A rig makes decisions and stores them as the consumer does, at times of the
// test's choosing.
type rig struct {
	*testenv.Env
	t        testing.TB
	registry *engine.Registry
	now      time.Time
	states   map[event.StreamID]*engine.State
	sent     int

	entries []*journal.Entry // not stored yet
	events  []event.Record
}

func newRig(t testing.TB, parts ...engine.Part) *rig {
	return &rig{
		Env: testenv.New(t), t: t, registry: registryOf(t, parts...),
		now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), states: map[event.StreamID]*engine.State{},
	}
}

func registryOf(t testing.TB, parts ...engine.Part) *engine.Registry {
	t.Helper()
	return must.Get(engine.NewRegistry(parts...))
}

func (r *rig) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	if state := r.states[id]; state != nil {
		return state, nil
	}
	return r.registry.Empty(id), nil
}

func (*rig) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

// decide runs a command as build v1, with the id c1, c2, c3…
func (r *rig) decide(stream, command, body string) *journal.Entry {
	r.sent++
	in := engine.Input{Stream: event.ParseStreamID(stream), Command: command, CommandID: fmt.Sprint("c", r.sent), Body: []byte(body), Time: r.now}
	r.now = r.now.Add(time.Millisecond)
	d := r.registry.Decide(r.t.Context(), in, r)
	for _, read := range d.Reads {
		r.states[read.After.Stream] = read.After
	}
	e := journal.NewEntry(&in, &d)
	e.N, e.Attempt, e.Build = 1, 1, "v1"
	e.Outcome = verdictOf(&d, &journal.Entry{}).Outcome
	r.entries, r.events = append(r.entries, &e), append(r.events, d.Events...)
	return &e
}

// source stores what has been decided.
func (r *rig) source() *Database {
	r.t.Helper()
	b := &pgx.Batch{}
	r.Check(journal.QueueAppend(b, r.Schema, r.entries))
	eventsql.QueueEvents(b, r.Schema, r.events)
	r.Check(r.Pool.SendBatch(r.t.Context(), b).Close())
	r.entries, r.events = nil, nil
	return NewDatabase(r.Pool, r.Schema)
}

func (r *rig) exec(statement string) {
	r.t.Helper()
	r.source()
	r.Exec(statement)
}

// replay runs everything with a build: the rig's own application if no parts are given.
func (r *rig) replay(build string, options Options, parts ...engine.Part) *Report {
	r.t.Helper()
	registry := r.registry
	if parts != nil {
		registry = registryOf(r.t, parts...)
	}
	return collect(r.t, registry, build, options, r.source(), Selection{})
}

func collect(t testing.TB, registry *engine.Registry, build string, options Options, source Source, selection Selection) *Report {
	t.Helper()
	return must.Get(must.Get(New(registry, build, options)).Collect(t.Context(), source, selection, 1<<20))
}

// expect checks each result's status and causes, as in "mismatch [other_build]".
func expect(t *testing.T, report *Report, want ...string) {
	t.Helper()
	var got []string
	for _, r := range report.Results {
		got = append(got, fmt.Sprint(r.Status, " ", r.Causes))
	}
	if fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
		t.Fatalf("got %q, want %q\n%s", got, want, must.Get(json.MarshalIndent(report.Results, "", " ")))
	}
}

const exactMatch = "exact_match []"

// A tally is a small aggregate whose one command does what a test says.
type (
	tally struct{ Count int }
	noted struct {
		Value json.RawMessage `json:"value"`
	}
	extra struct{}
	note  struct {
		Text string `json:"text,omitempty"`
	}
	noteFunc = func(*handlers.Context, tally, note) (handlers.Events, error)
)

func tallies(handle noteFunc) engine.Part {
	a := handlers.NewAggregate[tally]("tally")
	handlers.On(a, "noted", func(s *tally, _ noted) { s.Count++ })
	handlers.On[tally, extra](a, "extra", nil)
	handlers.CreateOrHandle(a, "note", handle)
	return a
}

func notes(format string, args ...any) handlers.Events {
	return handlers.Events{noted{fmt.Appendf(nil, format, args...)}}
}

// noting always notes the same JSON.
func noting(value string) engine.Part {
	return tallies(func(*handlers.Context, tally, note) (handlers.Events, error) { return notes("%s", value), nil })
}
