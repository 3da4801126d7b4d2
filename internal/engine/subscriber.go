package engine

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
)

// A Kind says when a subscriber runs, and what it may do. The values are stored.
type Kind string

// The kinds.
const (
	Inline   Kind = "inline"   // writes tables in the event's own transaction
	Async    Kind = "async"    // writes tables after the commit
	Reaction Kind = "reaction" // acts on the outside world after the commit
)

// A SubscriberDef is a read model or a reaction with its Go types erased.
type SubscriberDef struct {
	Name    string
	Kind    Kind
	Tables  string // the statements that create a read model's tables
	Version int

	FromNow           bool
	StopsAtDeadLetter bool

	// A reaction makes at most Concurrency calls at once in a replica, and Rate
	// calls in RatePer in the whole service. Zero means the default.
	Concurrency, Rate int
	RatePer           time.Duration

	Handlers []HandlerDef
}

// A HandlerDef is what a subscriber does with one type of event. A read model's
// has Project, and a reaction's has React. Data is a pointer to the type.
type HandlerDef struct {
	Type    reflect.Type
	Project func(w *Writes, e *event.Record, data any)
	React   func(run *Run, e *event.Record, data any) error
}

// Typed joins a stored event and a pointer to its decoded data.
func Typed[E any](e *event.Record, data any) event.Of[E] {
	return event.Of[E]{
		Data:      *data.(*E),
		Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Version: e.Version, ID: e.ID, Time: e.Time, Metadata: e.Metadata,
	}
}

// A Subscriber is a checked [SubscriberDef].
type Subscriber struct {
	SubscriberDef

	// Fingerprint changes with the subscriber's kind, version, tables or the events
	// that it handles, and not with its Additions. A read model then needs new tables.
	Fingerprint string
	Additions   []Addition
	Seeds       bool // the SQL may put rows in its tables, or move a sequence

	registry *Registry
	handlers map[EventName]*HandlerDef // under aliases too
}

// An EventName is an event as it is stored: under its name or an alias.
type EventName struct{ Aggregate, Type string }

// String returns "aggregate.type".
func (n EventName) String() string { return n.Aggregate + "." + n.Type }

// NameOf returns the name that an event is stored under.
func NameOf(e *event.Record) EventName { return EventName{e.Stream.Aggregate, e.Type} }

// Events lists the events that s handles, in no order.
func (s *Subscriber) Events() []EventName { return slices.Collect(maps.Keys(s.handlers)) }

// An inbox is the pseudo-aggregate whose commands bring one subscriber the
// events of one kind of aggregate.
type inbox struct {
	subscriber *Subscriber
	source     string
}

// InboxName returns the aggregate to which a subscriber's events from the
// aggregate source are addressed. The id is that of the event's own aggregate.
func InboxName(subscriber, source string) string { return subscriber + "-on-" + source }

// Subscribers lists the read models and reactions in the order of their declaration.
func (r *Registry) Subscribers() []*Subscriber { return r.subscribers }

// Subscriber returns a read model or a reaction, or nil.
func (r *Registry) Subscriber(name string) *Subscriber {
	if i := slices.IndexFunc(r.subscribers, func(s *Subscriber) bool { return s.Name == name }); i >= 0 {
		return r.subscribers[i]
	}
	return nil
}

// IsEventHandler reports whether the commands of an aggregate are deliveries of
// events to a read model or a reaction. They have effects beyond a Decision, so
// they can be redriven as they are, but not replayed, tried or repaired.
func (r *Registry) IsEventHandler(aggregate string) bool {
	_, ok := r.inboxes[aggregate]
	return ok
}

// Inbox is the inverse of [InboxName]. The subscriber is nil for any other name.
func (r *Registry) Inbox(aggregate string) (subscriber *Subscriber, source string) {
	in := r.inboxes[aggregate]
	return in.subscriber, in.source
}

func (def *SubscriberDef) addTo(w *wiring) { w.subscribers = append(w.subscribers, def) }

// addSubscriber runs once every aggregate is known, so the order of parts is free.
func (w *wiring) addSubscriber(def *SubscriberDef) {
	where := fmt.Sprintf("read model %q", def.Name)
	if def.Kind == Reaction {
		where = fmt.Sprintf("reaction %q", def.Name)
	}
	w.check(where, wire.CheckName("the name", def.Name))
	switch {
	case w.registry.Subscriber(def.Name) != nil:
		w.mistake("%s: another read model or reaction has that name", where)
		return
	case len(def.Handlers) == 0:
		w.mistake("%s handles no event", where)
	case def.Kind != Reaction && strings.TrimSpace(def.Tables) == "":
		w.mistake("%s declares no table", where)
	case def.Concurrency < 0:
		w.mistake("%s: the concurrency must be at least 1", where)
	case def.Rate < 0 || def.Rate > 0 && def.RatePer <= 0:
		w.mistake("%s: a rate needs at least 1 call and a positive time", where)
	case def.Kind == Inline && def.FromNow:
		w.mistake("%s: an inline model covers all events, so it cannot start from now", where)
	}
	s := &Subscriber{SubscriberDef: *def, registry: w.registry, handlers: map[EventName]*HandlerDef{}}
	s.Handlers = slices.Clone(def.Handlers)
	w.registry.subscribers = append(w.registry.subscribers, s)
	for i := range s.Handlers {
		h := &s.Handlers[i]
		switch {
		case h.Project == nil && h.React == nil:
			w.mistake("%s: the function for %s is nil", where, h.Type)
		case slices.ContainsFunc(s.Handlers[:i], func(other HandlerDef) bool { return other.Type == h.Type }):
			w.mistake("%s handles %s twice", where, h.Type)
		case !w.subscribe(s, h, where):
			w.mistake("%s: %s is no aggregate's event; declare it with handlers.On", where, h.Type)
		}
	}
	s.fingerprint()
}

// subscribe gives h the events of its type, from every aggregate that has them.
func (w *wiring) subscribe(s *Subscriber, h *HandlerDef, where string) (found bool) {
	r := w.registry
	for _, source := range r.AggregateNames() {
		e := r.aggregates[source].eventOf[h.Type]
		if h.Type == erasedEvent.Type && r.erasable(source) {
			e = erasedEvent
		}
		if e == nil || e.Type != h.Type {
			continue
		}
		found = true
		for _, name := range append([]string{e.Name}, e.Aliases...) {
			s.handlers[EventName{source, name}] = h
		}
		name := InboxName(s.Name, source)
		other := r.inboxes[name].subscriber
		switch {
		case other == s:
		case other != nil || r.aggregates[name] != nil:
			w.mistake("%s: its events are addressed to %q, and that name is taken", where, name)
		case len(name) > wire.MaxNameBytes:
			w.mistake("%s: its events are addressed to %q, which is over the limit of %d bytes", where, name, wire.MaxNameBytes)
		}
		r.inboxes[name] = inbox{s, source}
	}
	return found
}

// addToCatalog uses keys that the view settle.subscribers and package subscription read.
func (s *Subscriber) addToCatalog(catalog map[string]string) {
	catalog["subscriber "+s.Name] = s.Fingerprint
	if s.Kind == Inline {
		catalog["inline models"] = s.registry.InlineModels()
	}
	for name := range s.handlers {
		catalog["subscriber "+s.Name+" "+name.String()] = "1"
		catalog[CommandKey(InboxName(s.Name, name.Aggregate), name.Type)] = "1"
	}
}
