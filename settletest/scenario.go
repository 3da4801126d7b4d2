// Package settletest tests an application's handlers.
//
// A [Scenario] needs no servers. It runs commands through the same checks,
// middleware, handlers and encoding as the service, on history kept in memory:
//
//	settletest.For(t, ledger.Aggregate()).
//		Given("account", "alice", ledger.Opened{Owner: "Alice", Currency: "USD"}).
//		When("account", "deposit", "alice", ledger.Deposit{Amount: 100}).
//		Then(ledger.Deposited{Amount: 100, Balance: 100})
//
// It decides every command several times, and fails the test if the answers
// differ, as they do with time.Now or the order of a map, or if the handler
// changes the state that it was given.
//
// [Start] runs the whole application on real servers, with its follow-up
// commands, timers, read models and reactions:
//
//	s := settletest.Start(t, settle.NewApp(ledger.Aggregate(), ledger.Balances()))
//	s.Send("account", "open", "alice", ledger.Open{Owner: "Alice"})
//	accounts := settletest.Query[string](s, `SELECT account FROM balances`)
package settletest

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	bodies "github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

// T is what a [Scenario] needs of a *testing.T.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

// A Scenario is an application with a history. A command that succeeds adds its
// events to that history, so one scenario can take several commands in turn.
type Scenario struct {
	t        T
	registry *engine.Registry
	env      memoryEnv
	now      time.Time
	headers  map[string]string
	commands int
}

// For starts a scenario with no history, at midnight UTC on 1 January 2030.
func For(t T, parts ...handlers.Part) *Scenario {
	t.Helper()
	registry := newRegistry(t, parts)
	return &Scenario{
		t:        t,
		registry: registry,
		env: memoryEnv{
			registry: registry, states: map[event.StreamID]*engine.State{},
			holders: map[engine.ClaimKey]event.StreamID{}, stubs: map[[2]string]engine.Lookup{},
		},
		now:     time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC),
		headers: map[string]string{},
	}
}

func newRegistry(t T, parts []handlers.Part) *engine.Registry {
	t.Helper()
	registry, err := engine.NewRegistry(settle.NewApp(parts...))
	if err != nil {
		t.Fatalf("the application is wired wrongly:\n%v", err)
	}
	return registry
}

// Stored is an event as an earlier build stored it. Give it to [Scenario.Given]
// to test an alias or an upcaster.
type Stored struct {
	_ [0]func()

	Type          string // the name that it was stored under
	SchemaVersion int    // from 1
	JSON          string
}

// Given adds events to the history of an aggregate.
func (s *Scenario) Given(aggregate, id string, events ...any) *Scenario {
	s.t.Helper()
	stream := event.StreamID{Aggregate: aggregate, ID: id}
	state := s.env.state(stream)
	records := s.encode(stream, events)
	for i := range records {
		records[i].Version = state.Version + int64(i) + 1
	}
	state, err := s.registry.Fold(state, records)
	if err != nil {
		s.t.Fatalf("given: %v", err)
	}
	s.env.states[stream] = state
	return s
}

func (s *Scenario) encode(stream event.StreamID, events []any) []event.Record {
	s.t.Helper()
	records := make([]event.Record, len(events))
	for i, e := range events {
		if old, ok := e.(Stored); ok {
			records[i] = event.Record{Stream: stream, Type: old.Type, SchemaVersion: old.SchemaVersion, Data: json.RawMessage(old.JSON)}
			continue
		}
		record, err := s.registry.EncodeEvent(stream, e)
		if err != nil {
			s.t.Fatalf("%v", err)
		}
		records[i] = record
	}
	return records
}

// At sets the time of the commands that follow.
func (s *Scenario) At(now time.Time) *Scenario {
	s.now = now.UTC().Truncate(time.Microsecond)
	return s
}

// Header sets a header of the commands that follow. An empty value removes it.
func (s *Scenario) Header(name, value string) *Scenario {
	s.t.Helper()
	allowed := append(s.registry.AllowedHeaders(),
		wire.HeaderExpectedVersion, wire.HeaderCorrelationID, wire.HeaderCausationID, wire.HeaderTraceparent)
	i := slices.IndexFunc(allowed, func(known string) bool { return strings.EqualFold(known, name) })
	switch {
	case i < 0:
		s.t.Fatalf("handlers cannot see the header %q; allow it with handlers.AllowHeaders", name)
	case value == "":
		delete(s.headers, allowed[i])
	default:
		s.headers[allowed[i]] = value
	}
	return s
}

// Stub sets what a lookup answers for a key: value, or err if that is not nil. A
// scenario never fetches, and a lookup with no stub fails the test.
func Stub[K, V any](s *Scenario, lookup *handlers.Lookup[K, V], key K, value V, err error) {
	s.t.Helper()
	text, cause := engine.LookupKey(key)
	answer := engine.Lookup{Name: lookup.Name(), Key: text, Failure: engine.FailureOf(err)}
	if cause == nil && err == nil {
		answer.Value, cause = engine.LookupValue(&value)
	}
	if cause != nil {
		s.t.Fatalf("stub the lookup %s: %v", lookup.Name(), cause)
	}
	s.env.stubs[[2]string{answer.Name, answer.Key}] = answer
}

// State returns a copy of an aggregate's current state.
func State[S any](s *Scenario, aggregate, id string) S {
	s.t.Helper()
	value := s.env.state(event.StreamID{Aggregate: aggregate, ID: id}).Value()
	state, ok := engine.DeepCopy(value).(*S)
	if !ok {
		s.t.Fatalf("there is no aggregate %q whose state is a %T", aggregate, *new(S))
	}
	return *state
}

// When runs a command. The body is a value to encode as JSON, a string or bytes
// to take as they are, or nil for {}. If the command fails and the test does not
// look at its Result, the test fails.
func (s *Scenario) When(aggregate, command, id string, body any) *Result {
	s.t.Helper()
	s.commands++
	in := engine.Input{
		Stream:    event.StreamID{Aggregate: aggregate, ID: id},
		Command:   command,
		CommandID: "command-" + strconv.Itoa(s.commands),
		Body:      s.bytes(body, bodies.Encode),
		Headers:   s.headers,
		Time:      s.now,
	}
	if err := in.Stream.Validate(); err != nil {
		s.t.Fatalf("when: %v", err)
	}
	return s.run(fmt.Sprintf("%s %s %q", aggregate, command, id), in)
}

// run decides a command, and keeps what it changes.
func (s *Scenario) run(name string, in engine.Input) *Result {
	s.t.Helper()
	r := &Result{scenario: s, name: name, stream: in.Stream}
	r.decision = s.decide(r.name, in)
	for _, read := range r.decision.Reads {
		read.After.MarkCommitted()
		s.env.states[read.After.Stream] = read.After
	}
	for _, c := range r.decision.Claims {
		s.env.holders[c.Key] = c.After
	}
	s.t.Cleanup(func() {
		if !r.examined {
			r.mustSucceed()
		}
	})
	return r
}

func (s *Scenario) bytes(body any, encode func(any) ([]byte, error)) []byte {
	s.t.Helper()
	if text, ok := body.(string); ok {
		return []byte(text)
	}
	data, err := encode(body)
	if err != nil {
		s.t.Fatalf("encode the body: %v", err)
	}
	return data
}

// memoryEnv is the engine.Env of a scenario: its states, claims and stubbed lookups.
type memoryEnv struct {
	registry  *engine.Registry
	states    map[event.StreamID]*engine.State
	holders   map[engine.ClaimKey]event.StreamID
	stubs     map[[2]string]engine.Lookup // by name and key
	unstubbed error
}

func (w *memoryEnv) state(id event.StreamID) *engine.State {
	if s := w.states[id]; s != nil {
		return s
	}
	return w.registry.Empty(id)
}

func (w *memoryEnv) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	return w.state(id), nil
}

func (w *memoryEnv) Holder(_ context.Context, key engine.ClaimKey) (event.StreamID, error) {
	return w.holders[key], nil
}

func (w *memoryEnv) Lookup(_ context.Context, name, key string, _ func(context.Context) engine.Lookup) (engine.Lookup, error) {
	answer, ok := w.stubs[[2]string{name, key}]
	if !ok {
		w.unstubbed = fmt.Errorf("the lookup %s has no answer for the key %s; give it one with settletest.Stub", name, key)
	}
	return answer, w.unstubbed
}
