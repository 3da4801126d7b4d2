package relay

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	firstRetry = 25 * time.Millisecond
	lastRetry  = time.Second

	// stuckAfter is far beyond the time-outs that bound a step.
	stuckAfter = 3 * time.Minute
)

// A pace is what a step says about the next one.
type pace int

const (
	idle     pace = iota // there was nothing to do
	caughtUp             // there was, and it is done
	behind               // there is more
)

// paceAfter returns the pace after a step that took n rows.
func paceAfter(n int, full bool) pace {
	switch {
	case full:
		return behind
	case n > 0:
		return caughtUp
	default:
		return idle
	}
}

// A lane is a loop around one bounded step.
type lane struct {
	name     string
	interval time.Duration // between steps if nobody wakes it; 0: only when woken
	step     func(context.Context) (pace, error)
	woken    chan struct{}
	told     atomic.Bool               // that it has work, by someone who will also tell it of the next
	stepping atomic.Pointer[time.Time] // since when; nil between steps
}

func (t *term) addLane(name string, interval time.Duration, step func(context.Context) (pace, error)) *lane {
	l := &lane{name: name, interval: interval, step: step, woken: make(chan struct{}, 1)}
	t.lanes = append(t.lanes, l)
	return l
}

// wake makes the lane, which may be nil, start at least one more step.
func (l *lane) wake() {
	if l == nil {
		return
	}
	select {
	case l.woken <- struct{}{}:
	default:
	}
}

// tell wakes the lane, which may be nil, on behalf of someone who does so for
// all their work. Finding that work is then no reason to poll more often.
func (l *lane) tell() {
	if l != nil {
		l.told.Store(true)
		l.wake()
	}
}

// drive steps a lane until the term must end, and returns why.
func (t *term) drive(ctx context.Context, l *lane) error {
	retries := newBackOff(firstRetry, lastRetry)
	for {
		told := l.told.Swap(false)
		l.stepping.Store(new(time.Now()))
		next, err := l.step(ctx)
		l.stepping.Store(nil)
		switch {
		case isHalt(err), errors.Is(err, errLogRewound), errors.CodeOf(err) == errors.CodeLockExpired:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			t.metrics.failures.WithLabelValues(string(errors.CodeOf(err))).Inc()
			if t.troubles.add(l, err) && postgres.IsOutage(err) {
				t.pool.Reset() // its other connections are as dead, or lead to a former primary
			}
			pause(ctx, retries.NextBackOff(), nil)
			continue
		}
		retries.Reset()
		t.troubles.clear(l)
		if next != idle && !told && l != t.poller {
			t.poller.wake() // where there was work, more is likely
		}
		if next != behind {
			pause(ctx, l.interval, l.woken)
		}
	}
}

// pause waits until ctx ends, woken delivers, or d, unless it is 0, has passed.
// It reports whether it was woken.
func pause(ctx context.Context, d time.Duration, woken <-chan struct{}) bool {
	var elapsed <-chan time.Time
	if d > 0 {
		elapsed = time.After(d)
	}
	select {
	case <-woken:
		return true
	case <-elapsed:
	case <-ctx.Done():
	}
	return false
}

func newBackOff(first, last time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(last),
		backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0.2), backoff.WithMaxElapsedTime(0))
}

func (t *term) stuck(now time.Time) error {
	for _, l := range t.lanes {
		if since := l.stepping.Load(); since != nil && now.Sub(*since) > stuckAfter {
			return fmt.Errorf("the relay's %s loop has been in one step for %s", l.name, now.Sub(*since).Round(time.Second))
		}
	}
	return nil
}
