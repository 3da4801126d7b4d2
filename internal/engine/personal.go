package engine

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
)

// erasedEvent is the event that every aggregate has, whatever its build declares.
var erasedEvent = &eventType{
	EventDef: EventDef{Name: event.ErasedType, Type: reflect.TypeFor[event.Erased](), Apply: func(_, _ any) {}},
	forms:    []form{{goType: reflect.TypeFor[event.Erased](), unmarshal: json.Unmarshal}},
}

// event returns the type that an aggregate's stored events of a name have, or nil.
func (a *aggregate) event(name string) *eventType {
	if name == event.ErasedType {
		return erasedEvent
	}
	return a.events[name]
}

// A personalType is an event or a command, under one of its names, that has personal fields.
type personalType struct {
	aggregate, name string
	isCommand       bool
	subjects        []body.Subject // of any of its versions
}

// about reports whether the type can hold data of a person who is an aggregate of a kind:
// a tag names that kind, or the type is that kind's own and has a tag that names none.
func (t personalType) about(kind string) bool {
	return slices.ContainsFunc(t.subjects, func(s body.Subject) bool { return cmp.Or(s.Aggregate, t.aggregate) == kind })
}

// HasPersonalFields reports whether any event or command has a field that is tagged personal.
func (r *Registry) HasPersonalFields() bool { return len(r.personal) > 0 }

// addPersonal runs once every aggregate is known, since a tag may name any of them.
func (w *wiring) addPersonal() {
	r := w.registry
	for _, name := range r.AggregateNames() {
		a := r.aggregates[name]
		if a.events[event.ErasedType] != nil || a.eventOf[erasedEvent.Type] != nil {
			w.mistake("aggregate %q: the event %q, of type event.Erased, is Settle's own", a.Name, event.ErasedType)
		}
		for _, name := range slices.Sorted(maps.Keys(a.events)) {
			e := a.events[name]
			var schemas []*body.Schema
			for _, f := range e.forms {
				schemas = append(schemas, f.schema)
			}
			w.addPersonalType(personalType{aggregate: a.Name, name: name}, schemas)
			for i := 0; name == e.Name && i+1 < len(schemas); i++ {
				w.check(fmt.Sprintf("aggregate %q: event %q: version %d", a.Name, name, i+1), checkTagsCarry(schemas[i], schemas[i+1], e.Upcasters[i]))
			}
		}
		for _, name := range slices.Sorted(maps.Keys(a.commands)) {
			c := a.commands[name]
			w.addPersonalType(personalType{aggregate: a.Name, name: name, isCommand: true}, c.schemas)
			for i := 0; name == c.Name && i < len(c.Upcasters); i++ {
				w.check(fmt.Sprintf("aggregate %q: command %q", a.Name, name), checkTagsCarry(c.schemas[i+1], c.schema, c.Upcasters[i]))
			}
		}
	}
}

func (w *wiring) addPersonalType(t personalType, schemas []*body.Schema) {
	for _, s := range schemas {
		if s != nil {
			t.subjects = append(t.subjects, s.Subjects()...)
		}
	}
	for _, s := range t.subjects {
		if s.Aggregate != "" && w.registry.aggregates[s.Aggregate] == nil {
			w.mistake("aggregate %q: %q has a field that is personal to %q, and there is no such aggregate", t.aggregate, t.name, s.Aggregate)
		}
	}
	if len(t.subjects) > 0 {
		w.registry.personal = append(w.registry.personal, t)
	}
}

// erasable reports whether an erasure can add its event to an aggregate.
func (r *Registry) erasable(aggregate string) bool {
	return slices.ContainsFunc(r.personal, func(t personalType) bool { return t.aggregate == aggregate || t.about(aggregate) })
}

// checkTagsCarry fails if an upcaster fills a personal field from a string that is not tagged, since
// that string is what is stored. It upcasts a sample in which each such string holds its own path.
func checkTagsCarry(old, next *body.Schema, up Upcaster) error {
	if old == nil || next == nil || up.Convert == nil || len(next.Subjects()) == 0 {
		return nil
	}
	var (
		paths    []string
		personal strings.Builder
	)
	mark := func(i int) string { return fmt.Sprintf("<%d>", i) }
	sample := sampleOf(old, old.Type.String(), 0, func(path string) string {
		paths = append(paths, path)
		return mark(len(paths) - 1)
	})
	b := body.Blanker{Whose: func(body.Subject, string) bool { return true }, Digest: func(value string) []byte {
		personal.WriteString(value)
		return make([]byte, 16)
	}}
	if data, err := upcastSample(sample, up); err == nil { // an upcaster need not take made-up values
		b.Blank(next, data)
	}
	for i, path := range paths {
		if strings.Contains(personal.String(), mark(i)) {
			return fmt.Errorf("the upcaster fills a personal field from %s, which is what is stored: tag that as personal too", path)
		}
	}
	return nil
}

// sampleOf returns a value for the schema's JSON that has only its plain strings which are not personal.
func sampleOf(s *body.Schema, path string, depth int, text func(path string) string) any {
	const maxDepth = 6 // a type may contain itself
	switch {
	case depth > maxDepth:
	case s.Kind == body.String && s.Format == "":
		return text(path)
	case s.Kind == body.Array:
		return []any{sampleOf(s.Elem, path, depth+1, text)}
	case s.Kind == body.Map:
		return map[string]any{"1": sampleOf(s.Elem, path, depth+1, text)}
	case s.Kind == body.Object:
		members := map[string]any{}
		for _, f := range s.Fields {
			if f.Personal == nil {
				members[f.Name] = sampleOf(f.Schema, path+"."+f.Name, depth+1, text)
			}
		}
		return members
	}
	return nil
}

func upcastSample(sample any, up Upcaster) (data []byte, err error) {
	defer catch(&err, errors.CodePanic)
	old := reflect.New(up.Old).Interface()
	if data, err = lossless.Marshal(sample); err != nil {
		return nil, err
	}
	_ = json.Unmarshal(data, old) // it fills what it can
	return lossless.Marshal(up.Convert(old))
}

// checkSent is [Registry.Check] for a follow-up, which may pass on the blanks in an erased state.
func (r *Registry) checkSent(m Message) error {
	err := r.Check(m.Stream.Aggregate, m.Command, m.Body)
	if err == nil {
		return nil
	}
	if stored, _ := r.ReadStored(m.Stream.Aggregate, m.Command, m.Body); stored.Blanked {
		return nil
	}
	return err
}
