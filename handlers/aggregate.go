// Package handlers is where an application says what its commands mean.
//
// An [Aggregate] is a state type with a name. [On] says how each event changes
// the state. [Create] and [Handle] give each command a handler: a plain function
// from the state and the command to [Events] or an error.
//
//	account := handlers.NewAggregate[Account]("account")
//	handlers.On(account, "withdrawn", func(a *Account, e Withdrawn) { a.Balance = e.Balance })
//	handlers.Handle(account, "withdraw", withdraw)
//
// A handler only decides. It may run more than once for one command, and again
// in replay, so it takes the time, ids, other aggregates and outside facts from
// its [Context], and writes nothing itself. Effects on the outside world belong
// in a [Reaction].
//
// A command's Go type is its schema. Fields are named as in encoding/json, and
// are required unless they are pointers, have a default, or are tagged omitempty
// or omitzero. The tags default, enum, min, max and doc say more:
//
//	type Open struct {
//		Owner    string `json:"owner" min:"1" max:"200"`
//		Currency string `json:"currency" enum:"USD,EUR,GBP" default:"USD"`
//	}
//
// A command with a method Validate() error is also checked by that. Mistakes in
// the wiring are reported together when the application starts. One such mistake
// is a field of a command or event that would not survive JSON, such as an
// unexported one. The tag json:"-" says that a field is meant to be left out.
package handlers

import (
	"reflect"

	"github.com/settle/settle/internal/engine"
)

// A Part is a piece of an application: an [Aggregate], a [Reaction], a read model
// of package projection, the result of [Middleware] or [AllowHeaders], or a whole
// settle.App.
type Part interface{ part }

// part lets a type be a Part by embedding, with no exported field.
type part = engine.Part

// An Aggregate is a kind of entity whose state, an S, follows from its events.
// Declare all of it before giving it to an application.
//
// S starts as its zero value. Handlers and appliers work on deep copies, made by
// reflection unless S has a method Clone() S, and free if S holds no map, slice
// or pointer.
type Aggregate[S any] struct {
	part
	def   *engine.AggregateDef
	clone func(*S) S // nil if assignment is enough
}

// NewAggregate declares an aggregate. Its name appears in subjects and is stored
// with its events, so it must never change.
func NewAggregate[S any](name string) *Aggregate[S] {
	def := &engine.AggregateDef{Name: name, Type: reflect.TypeFor[S]()}
	a := &Aggregate[S]{part: def, def: def, clone: engine.Cloner[S]()}
	def.Clone = func(state any) any { return new(a.copyOf(state)) }
	return a
}

// Name returns the name that the aggregate was declared with.
func (a *Aggregate[S]) Name() string { return a.def.Name }

// StateVersion keeps snapshots from one build to the next, for as long as the version
// and S stay the same. Raise it whenever an applier or an upcaster changes its meaning.
// Without it, a build uses only the snapshots that it took itself.
func (a *Aggregate[S]) StateVersion(version int) *Aggregate[S] {
	a.def.StateVersion = &version
	return a
}

// StopAtDeadLetter makes each aggregate of this kind refuse further commands,
// with lock_poisoned, while it has an open dead letter. Use it where a command
// must never overtake a failed one.
func (a *Aggregate[S]) StopAtDeadLetter() *Aggregate[S] {
	a.def.StopsAtDeadLetter = true
	return a
}

func (a *Aggregate[S]) copyOf(state any) S {
	if a.clone == nil {
		return *as[S](state)
	}
	return a.clone(as[S](state))
}

// as recovers a type that the engine has erased.
func as[T any](pointer any) *T { return pointer.(*T) }
