// Package projection keeps SQL tables in step with events.
//
// A read [Model] declares its tables, and [On] says what each event does to them:
//
//	balances := projection.Inline("balances", `
//		CREATE TABLE balances (account text PRIMARY KEY, balance bigint NOT NULL)`)
//	projection.On(balances, func(w *projection.Writer, e event.Of[Deposited]) {
//		w.Row("balances", e.AggregateID).Set("balance", e.Data.Balance)
//	})
//
// Give it to the application beside the aggregates. Settle creates the tables in
// the schema "<namespace>_read", fills them from the events so far, and makes each
// later event take effect exactly once, in the order of the commits. When the
// declaration changes, it builds new tables beside the old, and swaps them once
// the last replica with the old declaration has stopped.
package projection

import (
	"reflect"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// part lets a type be a handlers.Part by embedding, with no exported field.
type part = engine.Part

// A Model is some tables, and the functions that write them. Declare all of it
// before giving it to an application.
type Model struct {
	part
	def *engine.SubscriberDef
}

// Inline declares a model that is written in the transaction of each command, so
// whoever has a verdict can read its effect. If a write fails, the command fails.
//
// Tables is SQL that creates the model's tables and indexes, with no schema in
// their names. They belong to the model: a rebuild replaces them.
func Inline(name, tables string) *Model {
	def := &engine.SubscriberDef{Name: name, Kind: engine.Inline, Tables: tables}
	return &Model{part: def, def: def}
}

// Async is [Inline] for a model that is written shortly after the commit, so that
// it can neither slow a command nor fail it. An event that cannot be written
// becomes a dead letter, and its aggregate's later events wait until that is
// redriven or discarded, or the model is rebuilt.
func Async(name, tables string) *Model {
	def := &engine.SubscriberDef{Name: name, Kind: engine.Async, Tables: tables, StopsAtDeadLetter: true}
	return &Model{part: def, def: def}
}

// Version has the model rebuilt when the number changes. Raise it when a function
// changes its meaning; a change of the tables or of the events that it handles
// is noticed without it.
func (m *Model) Version(version int) *Model {
	m.def.Version = version
	return m
}

// FromNow makes an [Async] model leave out the events from before its first
// deployment, also when it is rebuilt.
func (m *Model) FromNow() *Model {
	m.def.FromNow = true
	return m
}

// On says what a model writes for events of type E. The function may run more
// than once for an event, and runs again in a rebuild, so it must depend on its
// arguments alone.
func On[E any](m *Model, project func(*Writer, event.Of[E])) {
	def := engine.HandlerDef{Type: reflect.TypeFor[E]()}
	if project != nil {
		def.Project = func(w *engine.Writes, e *event.Record, data any) { project(&Writer{w}, engine.Typed[E](e, data)) }
	}
	m.def.Handlers = append(m.def.Handlers, def)
}
