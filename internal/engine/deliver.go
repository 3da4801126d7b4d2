package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// An EventEnv is an [Env] in which reactions may run. Only the
// runner has one, which keeps replay and dry runs from touching the outside world.
type EventEnv interface {
	// Event returns the event that PostgreSQL says a command delivers, or nil if there
	// is nothing left to do. A storage error aborts the decision.
	Event(ctx context.Context, in Input) (*event.Record, error)
}

// addSpareInboxes gives each reaction an inbox for the aggregates whose events it does not handle,
// unless the name is taken. A delivery that was made for another build then waits for that build
// or is passed over, where it would be dead-lettered as a command to an unknown aggregate.
func (r *Registry) addSpareInboxes() {
	for _, s := range r.subscribers {
		for source := range r.aggregates {
			name := InboxName(s.Name, source)
			if s.Kind == Reaction && !r.IsEventHandler(name) && r.aggregates[name] == nil && r.Source(name) == nil {
				r.inboxes[name] = inbox{s, source}
			}
		}
	}
}

// deliver is [Registry.Decide] for a command to an inbox.
func (r *Registry) deliver(ctx context.Context, s *Subscriber, in Input, env Env) Decision {
	events, ok := env.(EventEnv)
	if !ok {
		return Decision{Err: newerr.InvalidState("%s delivers an event to %s, which only the running service may do", label(in.Stream), s.Name)}
	}
	e, err := events.Event(ctx, in)
	if e == nil {
		return Decision{Err: err, Aborted: errors.CodeOf(err) == errors.CodeStorage}
	}
	messages, err := s.react(ctx, in, e)
	if err != nil {
		return Decision{Err: readable(err)}
	}
	return Decision{Messages: messages}
}

// IsReadModel reports whether an aggregate is the name under which a read model's
// dead letters are kept. Read models follow the event log, so a command to one has no effect.
func (r *Registry) IsReadModel(aggregate string) bool {
	s, _ := r.Inbox(aggregate)
	return s != nil && s.Kind != Reaction
}

// Handles reports whether s has a function for an event.
func (s *Subscriber) Handles(e *event.Record) bool { return s.handlers[NameOf(e)] != nil }

// Project adds to w what a read model writes for an event, if anything.
func (s *Subscriber) Project(w *Writes, e *event.Record, twin Twin) (err error) {
	h := s.handlers[NameOf(e)]
	if h == nil {
		return nil
	}
	defer func() {
		if err != nil {
			err = newerr.Repository(errors.CodeModel, fmt.Sprintf("read model %s: event %d of %s", s.Name, e.Version, label(e.Stream)), err)
		}
	}()
	defer catch(&err, errors.CodePanic)
	_, data, err := s.registry.aggregates[e.Stream.Aggregate].read(e, twin)
	if err != nil {
		return err
	}
	w.begin(s.Kind, e)
	h.Project(w, e, data)
	return w.err
}

// react runs a reaction as if the event were its command, so that messages get
// their ids, correlation and causation from the event.
func (s *Subscriber) react(ctx context.Context, in Input, e *event.Record) (_ []Message, err error) {
	defer catch(&err, errors.CodePanic)
	_, data, err := s.registry.aggregates[e.Stream.Aggregate].decode(e)
	if err != nil {
		return nil, newerr.Repository(errors.CodeUnreadableHistory, fmt.Sprintf("read event %d of %s", e.Version, label(e.Stream)), err)
	}
	in.CommandID = e.ID.String()
	in.Headers = map[string]string{wire.HeaderCorrelationID: cmp.Or(e.CorrelationID, e.CommandID), wire.HeaderTraceparent: e.Traceparent}
	s.registry.carry(in.Headers, e.Header)
	run := &Run{ctx: ctx, registry: s.registry, in: in}
	err = s.handlers[NameOf(e)].React(run, e, data)
	if run.out.mistake != nil {
		return nil, run.out.mistake
	}
	return run.out.messages, err
}

// IdempotencyKey is the same for each attempt of one reaction at one event.
func (run *Run) IdempotencyKey() uuid.UUID { return run.derive("idempotency", event.StreamID{}, 0) }
