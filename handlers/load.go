package handlers

import (
	"reflect"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// Loaded is another aggregate, as it was before this command.
type Loaded[S any] struct {
	State   S
	Version int64

	run *engine.Run
	id  event.StreamID
}

// Append adds events to the loaded aggregate. They commit together with the
// handler's own, or not at all. State and Version do not change.
func (l *Loaded[S]) Append(events ...any) { l.run.Append(l.id, events) }

// Load reads another aggregate. If that aggregate changes before the decision
// commits, the handler runs again.
//
// If the aggregate does not exist the error has the code not_found. A handler that returns
// that error is tried again later.
func (a *Aggregate[S]) Load(ctx *Context, id string) (*Loaded[S], error) {
	return load[S](ctx, a.def.Name, id, engine.MustExist)
}

// Create is [Aggregate.Load] for an aggregate that does not exist yet. The events
// of [Loaded.Append] bring it into being. If it exists, or this handler has created
// it already, the error has the code rejected.
func (a *Aggregate[S]) Create(ctx *Context, id string) (*Loaded[S], error) {
	return load[S](ctx, a.def.Name, id, engine.MustNotExist)
}

// LoadOrCreate is [Aggregate.Load], but gives the zero S at version 0 for an
// aggregate that does not exist.
func (a *Aggregate[S]) LoadOrCreate(ctx *Context, id string) (*Loaded[S], error) {
	return load[S](ctx, a.def.Name, id, engine.MayExist)
}

// Load is [Aggregate.Load] for a handler that has only the aggregate's name. Its state must be an S.
func Load[S any](ctx *Context, aggregate, id string) (*Loaded[S], error) {
	return load[S](ctx, aggregate, id, engine.MustExist)
}

func load[S any](ctx *Context, aggregate, id string, needs engine.Presence) (*Loaded[S], error) {
	stream := event.StreamID{Aggregate: aggregate, ID: id}
	state, version, err := ctx.run.Load(stream, reflect.TypeFor[S](), needs)
	if err != nil {
		return nil, err
	}
	return &Loaded[S]{State: *as[S](state), Version: version, run: ctx.run, id: stream}, nil
}
