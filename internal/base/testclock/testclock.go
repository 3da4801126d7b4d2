// Package testclock lets settletest move the time that handlers see. The clock travels
// in the context of the service, so that no option of a real program can set it.
package testclock

import (
	"context"
	"sync/atomic"
	"time"
)

// A Clock stands at the time that it was last set to, until the real time has caught up.
// A nil Clock, or one that was never set, is the real time.
type Clock struct{ set atomic.Pointer[time.Time] }

// Set moves the clock.
func (c *Clock) Set(t time.Time) { c.set.Store(new(t.UTC().Truncate(time.Microsecond))) }

// At returns what the clock shows at a real time.
func (c *Clock) At(actual time.Time) time.Time {
	if c == nil {
		return actual
	}
	if t := c.set.Load(); t != nil && t.After(actual) {
		return *t
	}
	return actual
}

type key struct{}

// With returns a context that carries c.
func With(ctx context.Context, c *Clock) context.Context { return context.WithValue(ctx, key{}, c) }

// From returns the clock that ctx carries, or nil.
func From(ctx context.Context) *Clock {
	c, _ := ctx.Value(key{}).(*Clock)
	return c
}
