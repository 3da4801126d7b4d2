package handlers

import (
	"context"
	"time"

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
