package consumer

import (
	"context"
	"sync"
	"time"
)

// A callContext is the context of [context.WithDeadline], which it makes only once somebody
// waits for it or finds that it has ended. Most handlers do neither, and so cost no timer.
// If the deadline has passed and the parent has ended by then, the error is the parent's.
type callContext struct {
	parent   context.Context
	deadline time.Time

	mu        sync.Mutex
	made      context.Context // nil until it is needed
	stop      context.CancelFunc
	cancelled bool // before it was made, and before anything else ended it
}

func (c *callContext) begin(parent context.Context, timeout time.Duration) {
	c.parent, c.deadline = parent, time.Now().Add(timeout)
}

func (c *callContext) cancel() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.made != nil {
		c.stop()
	} else if time.Until(c.deadline) > 0 && c.parent.Err() == nil {
		c.cancelled = true
	}
}

// current returns the context that has been made, or else the parent. It makes one if the call has ended, or with always.
func (c *callContext) current(always bool) context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.made != nil:
	case c.cancelled:
		c.made, c.stop = context.WithCancel(context.WithoutCancel(c.parent))
		c.stop()
	case always || time.Until(c.deadline) <= 0:
		c.made, c.stop = context.WithDeadline(c.parent, c.deadline)
	default:
		return c.parent
	}
	return c.made
}

// Deadline implements [context.Context].
func (c *callContext) Deadline() (time.Time, bool) {
	if earlier, set := c.parent.Deadline(); set && earlier.Before(c.deadline) {
		return earlier, true
	}
	return c.deadline, true
}

// Done implements [context.Context].
func (c *callContext) Done() <-chan struct{} { return c.current(true).Done() }

// Err implements [context.Context].
func (c *callContext) Err() error { return c.current(false).Err() }

// Value implements [context.Context].
func (c *callContext) Value(key any) any { return c.current(false).Value(key) }
