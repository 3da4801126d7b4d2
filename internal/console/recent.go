package console

import (
	"sync"
	"time"
)

// A recent value is shared by everyone who asks for it within a while. The
// slower it is to load, the longer it is kept, so that pages which refresh
// themselves take at most about a tenth of one connection's time.
type recent[T any] struct {
	mu    sync.Mutex
	value T
	until time.Time
}

const (
	keptForCost = 10
	keptAtLeast = time.Second
	keptAtMost  = 30 * time.Second
)

func (c *recent[T]) get(load func() (T, error)) (T, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	start := time.Now()
	if start.Before(c.until) {
		return c.value, nil
	}
	value, err := load()
	if err == nil {
		c.value, c.until = value, time.Now().Add(min(max(keptForCost*time.Since(start), keptAtLeast), keptAtMost))
	}
	return value, err
}

// expireSoon keeps the value no longer than one that was quick to load.
func (c *recent[T]) expireSoon() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if soon := time.Now().Add(keptAtLeast); soon.Before(c.until) {
		c.until = soon
	}
}

func (c *recent[T]) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.until = time.Time{}
}
