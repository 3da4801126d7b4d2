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
	def := &engine.EventDef{Name: name, Type: reflect.TypeFor[E]()}
	if apply != nil {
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

// Upcast declares that an event's shape has changed: version from was an Old, and
// convert makes the next version of it. Versions count from 1, and new events are
// stored as the version after the last upcaster. Stored events are never rewritten.
func Upcast[Old, New any](e *EventType, from int, convert func(Old) New) *EventType {
	up := engine.Upcaster{From: from, Old: reflect.TypeFor[Old](), New: reflect.TypeFor[New]()}
	if convert != nil {
		up.Convert = func(old any) any { return new(convert(*as[Old](old))) }
	}
	e.def.Upcasters = append(e.def.Upcasters, up)
	return e
}
