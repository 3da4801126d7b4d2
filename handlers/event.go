package handlers

import (
	"reflect"

	"github.com/settle/settle/internal/engine"
)

// Events are what a handler decides has happened, in order. Each is a value of a
// type declared with [On]. None at all is a success that changes nothing.
type Events []any

// An EventType is the declaration of a kind of event.
type EventType struct{ def *engine.EventDef }

// On declares an event: the name that it is stored and published under, its type
// E, and how it changes the state. Apply is nil for an event that changes nothing.
//
// Apply also runs for every old event whenever an aggregate is loaded, so it must
// depend on its arguments alone. It gets the event as decoded from its stored JSON.
func On[S, E any](a *Aggregate[S], name string, apply func(*S, E)) *EventType {
	def := &engine.EventDef{Name: name, Type: reflect.TypeFor[E](), Dropped: map[int][]string{}, Retyped: map[int][]string{}}
	if apply != nil {
		def.Applier = reflect.ValueOf(apply).Pointer()
		def.Apply = func(state, event any) { apply(as[S](state), *as[E](event)) }
	}
	a.def.Events = append(a.def.Events, def)
	return &EventType{def}
}

// Alias reads events that were stored under earlier names as this one.
func (e *EventType) Alias(names ...string) *EventType {
	e.def.Aliases = append(e.def.Aliases, names...)
	return e
}

// Dropped says that these fields of a stored version are gone for good, and were not renamed
// to any that came. Name a field as the refusal does, as in "lines.*.price".
func (e *EventType) Dropped(version int, fields ...string) *EventType {
	e.def.Dropped[version] = append(e.def.Dropped[version], fields...)
	return e
}

// Retyped says that these fields of a stored version have a new type which reads
// the old values rightly, so that they need no upcaster.
func (e *EventType) Retyped(version int, fields ...string) *EventType {
	e.def.Retyped[version] = append(e.def.Retyped[version], fields...)
	return e
}

// Upcast declares that an event's shape has changed: version from was an Old, and
// convert makes the next version of it. Versions count from 1, and new events are
// stored as the version after the last upcaster. Stored events are never rewritten.
func Upcast[Old, New any](e *EventType, from int, convert func(Old) New) *EventType {
	e.def.Upcasters = append(e.def.Upcasters, engine.Upcaster{From: from, Old: reflect.TypeFor[Old](), New: reflect.TypeFor[New](), Convert: erase(convert)})
	return e
}

// Downcast goes on storing new events as an earlier version, so that the release which
// adds an upcaster can be rolled back. Remove it in the next release. A command fails
// if upcasting does not give its event back as the handler returned it.
func Downcast[New, Old any](e *EventType, to int, convert func(New) Old) *EventType {
	e.def.Downcasts = append(e.def.Downcasts, engine.Upcaster{From: to, Old: reflect.TypeFor[Old](), New: reflect.TypeFor[New](), Convert: erase(convert)})
	return e
}

// erase returns convert as a function from a *From to a *To, or nil for nil.
func erase[From, To any](convert func(From) To) func(any) any {
	if convert == nil {
		return nil
	}
	return func(from any) any { return new(convert(*as[From](from))) }
}
