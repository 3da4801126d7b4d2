package handlers

import (
	"context"
	"reflect"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A Context gives a handler everything beside its state and command. What the
// handler reads from it is recorded with the decision, so that replay gives the same.
//
// It is also a [context.Context], which ends when the handler's time is up. Its
// other methods are for the handler's own goroutine, until the handler returns.
type Context struct{ run *engine.Run }

var _ context.Context = (*Context)(nil)

// Aggregate returns the name of the addressed aggregate, such as "account".
func (c *Context) Aggregate() string { return c.run.Stream().Aggregate }

// AggregateID returns the id of the addressed aggregate.
func (c *Context) AggregateID() string { return c.run.Stream().ID }

// Command returns the command's declared name, even if it came under an alias.
func (c *Context) Command() string { return c.run.Command() }

// CommandID returns the command's idempotency key.
func (c *Context) CommandID() string { return c.run.CommandID() }

// Version returns how many events the addressed aggregate has so far.
func (c *Context) Version() int64 { return c.run.Version() }

// Now returns the time of the decision, in UTC. Every call returns the same time.
func (c *Context) Now() time.Time { return c.run.Time() }

// NewID returns a new UUID on each call. The same command always gets the same
// UUIDs, in the same order, so do not use them as secrets.
func (c *Context) NewID() string { return c.run.NewID().String() }

// Header returns a header of the command, named in any letter case, or "" if it
// was not sent. Asking for one that [AllowHeaders] has not named fails the command.
func (c *Context) Header(name string) string { return c.run.Header(name) }

// Deadline implements [context.Context].
func (c *Context) Deadline() (time.Time, bool) { return c.run.Context().Deadline() }

// Done implements [context.Context].
func (c *Context) Done() <-chan struct{} { return c.run.Context().Done() }

// Err implements [context.Context].
func (c *Context) Err() error { return c.run.Context().Err() }

// Value implements [context.Context].
func (c *Context) Value(key any) any { return c.run.Context().Value(key) }

// Loaded is another aggregate, as it was before this command.
type Loaded[S any] struct {
	State   S
	Version int64

	run *engine.Run
	id  event.StreamID
}

// Load reads another aggregate, whose state must be an S. If that aggregate
// changes before the decision commits, the handler runs again.
//
// If the aggregate does not exist the error has the code not_found. A handler that returns
// that error is tried again later.
func Load[S any](ctx *Context, aggregate, id string) (*Loaded[S], error) {
	stream := event.StreamID{Aggregate: aggregate, ID: id}
	state, version, err := ctx.run.Load(stream, reflect.TypeFor[S]())
	if err != nil {
		return nil, err
	}
	return &Loaded[S]{State: *as[S](state), Version: version, run: ctx.run, id: stream}, nil
}

// Append adds events to the loaded aggregate. They commit together with the
// handler's own, or not at all. State and Version do not change.
func (l *Loaded[S]) Append(events ...any) { l.run.Append(l.id, events) }
