package handlers

import (
	"reflect"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A CommandType is the declaration of a command whose body is a C.
type CommandType[C any] struct {
	def       *engine.CommandDef
	aggregate string
}

// Create declares a command that brings an aggregate into being. It is rejected
// if the aggregate exists, so its handler always gets the zero S.
func Create[S, C any](a *Aggregate[S], name string, handler func(*Context, S, C) (Events, error)) *CommandType[C] {
	return declare(a, name, engine.MustNotExist, handler)
}

// Handle declares a command to an existing aggregate. Until the aggregate exists
// the command fails with not_found, and is tried again.
func Handle[S, C any](a *Aggregate[S], name string, handler func(*Context, S, C) (Events, error)) *CommandType[C] {
	return declare(a, name, engine.MustExist, handler)
}

// CreateOrHandle declares a command that runs whether or not the aggregate
// exists. If it does not, the state is the zero S and [Context.Version] is 0.
func CreateOrHandle[S, C any](a *Aggregate[S], name string, handler func(*Context, S, C) (Events, error)) *CommandType[C] {
	return declare(a, name, engine.MayExist, handler)
}

func declare[S, C any](a *Aggregate[S], name string, needs engine.Presence, handler func(*Context, S, C) (Events, error)) *CommandType[C] {
	def := &engine.CommandDef{Name: name, Type: reflect.TypeFor[C](), Needs: needs}
	if handler != nil {
		def.Handle = func(run *engine.Run, state *engine.State, command any) ([]any, error) {
			var s S
			state.Use(func(value any) { s = a.copyOf(value) })
			if run.Watching() {
				defer run.Watch(new(s))()
			}
			return handler(&Context{run}, s, *as[C](command))
		}
	}
	a.def.Commands = append(a.def.Commands, def)
	return &CommandType[C]{def: def, aggregate: a.def.Name}
}

// Aggregate returns the name of the aggregate that takes the command.
func (c *CommandType[C]) Aggregate() string { return c.aggregate }

// Name returns the command's declared name.
func (c *CommandType[C]) Name() string { return c.def.Name }

// Alias also takes the command under other names, such as ones it used to have.
func (c *CommandType[C]) Alias(names ...string) *CommandType[C] {
	c.def.Aliases = append(c.def.Aliases, names...)
	return c
}

// UpcastCommand also takes the command in a form that it used to have, from timers, dead
// letters and producers alike. A body carries no version: one that does not fit C is tried
// as each Old in turn. So a field whose meaning changes needs a new name.
func UpcastCommand[Old, C any](c *CommandType[C], convert func(Old) C) *CommandType[C] {
	c.def.Upcasters = append(c.def.Upcasters, engine.Upcaster{Old: reflect.TypeFor[Old](), Convert: erase(convert)})
	return c
}

// Broken is a dead-lettered command, as a repair rule sees it.
type Broken[C any] struct {
	AggregateID string
	Body        []byte
	Command     C     // as much of Body as could be decoded
	Err         error // why it failed
}

// A Fix is a new body for a dead-lettered command.
type Fix struct {
	_ [0]func()

	Body   any    // a value to encode as JSON, or bytes to take as they are
	Reason string // shown to the operator who approves it
	Guess  bool   // the fix may not be what the sender meant, so conservative repair skips it
}

// Repair adds a rule that "dlq repair" asks about this command's dead letters.
// The rule returns nil if it has nothing to propose. It never runs while a
// command is handled, and its fix must still pass the schema and a dry run.
func (c *CommandType[C]) Repair(rule func(Broken[C]) *Fix) *CommandType[C] {
	var erased engine.RepairRule
	if rule != nil {
		erased = func(id event.StreamID, body []byte, partial any, failure error) *engine.Fix {
			fix := rule(Broken[C]{AggregateID: id.ID, Body: body, Command: *as[C](partial), Err: failure})
			if fix == nil {
				return nil
			}
			return &engine.Fix{Body: fix.Body, Reason: fix.Reason, Guess: fix.Guess}
		}
	}
	c.def.Rules = append(c.def.Rules, erased)
	return c
}
