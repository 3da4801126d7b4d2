package engine

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/wire"
)

// wiring builds a Registry, and collects every mistake on the way.
type wiring struct {
	registry    *Registry
	middleware  Middleware
	subscribers []*SubscriberDef
	sources     []*SourceDef
	mistakes    []error
}

// NewRegistry checks an application's parts and reports all their mistakes at
// once. Later changes to the parts do not reach the registry.
func NewRegistry(parts ...Part) (*Registry, error) {
	w := wiring{registry: &Registry{MaxEventBytes: wire.DefaultMaxBody, aggregates: map[string]*aggregate{}, inboxes: map[string]inbox{}}}
	w.registry.Build = func() string { return "" }
	Group(parts).addTo(&w)
	w.addPersonal()
	for _, def := range w.subscribers {
		w.addSubscriber(def)
	}
	for _, def := range w.sources {
		w.addSource(def)
	}
	w.registry.addSpareInboxes()
	if len(w.mistakes) > 0 {
		return nil, errors.Join(w.mistakes...)
	}
	w.registry.chain = w.middleware.chain()
	return w.registry, nil
}

func (w *wiring) mistake(format string, args ...any) {
	w.mistakes = append(w.mistakes, fmt.Errorf(format, args...))
}

// check records as mistakes err, or each of the errors that it joins.
func (w *wiring) check(where string, err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			w.check(where, part)
		}
	} else if err != nil {
		w.mistake("%s: %w", where, err)
	}
}

func (g Group) addTo(w *wiring) {
	for i, part := range g {
		if part == nil || isNilPointer(part) {
			w.mistake("part %d of the application is nil", i+1)
			continue
		}
		part.addTo(w)
	}
}

func (m Middleware) addTo(w *wiring) {
	for i, wrap := range m {
		if wrap == nil {
			w.mistake("middleware %d is nil", i+1)
		}
	}
	w.middleware = append(w.middleware, m...)
}

func (h Headers) addTo(w *wiring) {
	for _, name := range h {
		err := wire.CheckHeaderName(name)
		w.check("allowed headers", err)
		if _, known := w.registry.headerName(name); err == nil && !known {
			w.registry.headers = append(w.registry.headers, name)
		}
	}
}

func (def *AggregateDef) addTo(w *wiring) {
	where := fmt.Sprintf("aggregate %q", def.Name)
	w.check(where, wire.CheckName("the name", def.Name))
	if w.registry.aggregates[def.Name] != nil {
		w.mistake("%s is declared twice", where)
	}
	if kind := def.Type.Kind(); kind == reflect.Pointer || kind == reflect.Interface {
		w.mistake("%s: the state must be a value such as a struct, not %s", where, def.Type)
	}
	a := &aggregate{
		AggregateDef: *def,
		zero:         reflect.New(def.Type).Interface(),
		mayOverlap:   !isFlat(def.Type) && !copiesItself(def.Type),
		commands:     map[string]*command{},
		events:       map[string]*eventType{},
		eventOf:      map[reflect.Type]*eventType{},
	}
	a.shape = sync.OnceValue(func() string { return a.snapshotShape(w.registry.Build()) })
	w.registry.aggregates[def.Name] = a
	for _, e := range def.Events {
		w.addEvent(a, &eventType{EventDef: *e}, fmt.Sprintf("%s: event %q", where, e.Name))
	}
	for _, c := range def.Commands {
		w.addCommand(a, &command{CommandDef: *c}, fmt.Sprintf("%s: command %q", where, c.Name))
	}
}

func (w *wiring) addCommand(a *aggregate, c *command, where string) {
	register(w, a.commands, c, c.Name, c.Aliases, where)
	c.schema = w.schema(c.Type, where)
	w.plan(c.Type, lossless.Receive, where)
	if c.schema != nil && !slices.Contains([]body.Kind{body.Object, body.Map, body.Any}, c.schema.Kind) {
		w.mistake("%s: a body is a JSON object, so its type must be a struct, not %s", where, c.Type)
	}
	c.schemas = []*body.Schema{c.schema}
	for _, up := range c.Upcasters {
		at := fmt.Sprintf("%s: the upcaster from %s", where, up.Old)
		if up.Convert == nil {
			w.mistake("%s is nil", at)
		}
		w.plan(up.Old, lossless.Receive, at)
		c.schemas = append(c.schemas, w.schema(up.Old, at))
	}
	if c.Handle == nil {
		w.mistake("%s: the handler is nil", where)
	}
	if slices.ContainsFunc(c.Rules, func(rule RepairRule) bool { return rule == nil }) {
		w.mistake("%s: a repair rule is nil", where)
	}
}

func (w *wiring) addEvent(a *aggregate, e *eventType, where string) {
	register(w, a.events, e, e.Name, e.Aliases, where)
	schema := w.schema(e.Type, where)
	e.plan = w.plan(e.Type, lossless.Store, where)
	if other := a.eventOf[e.Type]; other != nil {
		w.mistake("%s: %s is already the type of the event %q", where, e.Type, other.Name)
	}
	a.eventOf[e.Type], a.eventOf[reflect.PointerTo(e.Type)] = e, e
	if e.Apply == nil {
		e.Apply = func(_, _ any) {}
	}

	e.Upcasters = slices.SortedFunc(slices.Values(e.Upcasters), func(a, b Upcaster) int { return cmp.Compare(a.From, b.From) })
	for i, up := range e.Upcasters {
		next := e.Type
		if i+1 < len(e.Upcasters) {
			next = e.Upcasters[i+1].Old
		}
		switch {
		case up.From != i+1:
			w.mistake("%s: upcasters must go from versions 1, 2, 3…, each once; found one from %d in place of %d", where, up.From, i+1)
			return
		case up.Convert == nil:
			w.mistake("%s: the upcaster from version %d is nil", where, up.From)
		case up.New != next:
			w.mistake("%s: the upcaster from version %d returns %s, but version %d is %s", where, up.From, up.New, up.From+1, next)
		}
		at := fmt.Sprintf("%s: version %d", where, up.From)
		w.plan(up.Old, lossless.Receive, at)
		old, err := body.Of(up.Old)
		w.check(at, err)
		e.addForm(up.Old, old)
	}
	e.addForm(e.Type, schema)
	e.writes = len(e.forms)
	for i, down := range e.Downcasts {
		switch {
		case i > 0:
			w.mistake("%s has more than one downcaster", where)
		case down.From < 1 || down.From >= len(e.forms):
			w.mistake("%s: the downcaster to version %d needs an upcaster from that version", where, down.From)
		case down.Convert == nil:
			w.mistake("%s: the downcaster is nil", where)
		case down.New != e.Type || down.Old != e.forms[down.From-1].goType:
			w.mistake("%s: the downcaster to version %d must be a func(%s) %s", where, down.From, e.Type, e.forms[down.From-1].goType)
		default:
			e.writes, e.plan = down.From, w.plan(down.Old, lossless.Store, where)
		}
	}
}

// addForm adds the next version. The schema is nil after a wiring mistake.
func (e *eventType) addForm(t reflect.Type, schema *body.Schema) {
	f := form{goType: t, schema: schema, unmarshal: unmarshalerFor(t)}
	if schema != nil {
		f.shape = shape.Of(schema)
	}
	e.forms = append(e.forms, f)
}

func (w *wiring) schema(t reflect.Type, where string) *body.Schema {
	if kind := t.Kind(); kind == reflect.Pointer || kind == reflect.Interface {
		w.mistake("%s: the type must be a value such as a struct, not %s", where, t)
		return nil
	}
	schema, err := body.Of(t)
	w.check(where, err)
	return schema
}

// plan records as a mistake each part of a type that would not survive JSON.
func (w *wiring) plan(t reflect.Type, use lossless.Use, where string) *lossless.Plan {
	plan, err := lossless.For(t, use)
	w.check(where, err)
	return plan
}

// register adds a command or event to byName, under its name and its aliases.
func register[T any](w *wiring, byName map[string]*T, entry *T, name string, aliases []string, where string) {
	for _, name := range append([]string{name}, aliases...) {
		w.check(where, wire.CheckName("the name", name))
		if byName[name] != nil {
			w.mistake("%s: the name %q is declared twice", where, name)
		}
		byName[name] = entry
	}
}

// headerName returns the canonical spelling of a header that handlers may see.
func (r *Registry) headerName(name string) (string, bool) {
	for _, names := range [][]string{standardHeaders, r.headers} {
		for _, known := range names {
			if strings.EqualFold(known, name) {
				return known, true
			}
		}
	}
	return "", false
}

var standardHeaders = []string{wire.HeaderExpectedVersion, wire.HeaderCorrelationID, wire.HeaderCausationID, wire.HeaderTraceparent}
