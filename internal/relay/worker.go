package relay

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	firstRetry = 25 * time.Millisecond
	lastRetry  = time.Second

	// stuckAfter is far beyond the time-outs that bound a step.
	stuckAfter = 3 * time.Minute

	// untilWoken is the interval of a worker that steps only when it is woken.
	untilWoken time.Duration = math.MaxInt64
)

// A progress is what a step reports, and decides whether the next one starts at once.
type progress int

const (
	idle     progress = iota // there was nothing to do
	caughtUp                 // there was work, and it is done
	behind                   // there is more work
)

// progressAfter returns the progress after a step that took n rows.
func progressAfter(n int, full bool) progress {
	switch {
	case full:
		return behind
	case n > 0:
		return caughtUp
	default:
		return idle
	}
}

// A worker is a loop around one bounded step.
type worker struct {
	name     string
	interval time.Duration // the longest wait between steps
	step     func(context.Context) (progress, error)
	woken    chan struct{}
	notified atomic.Bool               // notify was called since the last step began
	stepping atomic.Pointer[time.Time] // when the current step began; nil between steps
}

func (t *term) addWorker(name string, interval time.Duration, step func(context.Context) (progress, error)) *worker {
	w := &worker{name: name, interval: interval, step: step, woken: make(chan struct{}, 1)}
	t.workers = append(t.workers, w)
	return w
}

// wake makes the worker, which may be nil, start at least one more step.
func (w *worker) wake() {
	if w == nil {
		return
	}
	select {
	case w.woken <- struct{}{}:
	default:
	}
}

// notify is wake for a caller that announces all of its work. The work that the
// worker then finds is no reason to poll more often.
func (w *worker) notify() {
	if w != nil {
		w.notified.Store(true)
		w.wake()
	}
}

// runWorker steps a worker until the term must end, and returns why.
func (t *term) runWorker(ctx context.Context, w *worker) error {
	retries := wait.Backoff(firstRetry, lastRetry)
	for {
		notified := w.notified.Swap(false)
		w.stepping.Store(new(time.Now()))
		next, err := w.step(ctx)
		w.stepping.Store(nil)
		switch {
		case isHalt(err), errors.Is(err, errLogRewound), errors.CodeOf(err) == errors.CodeLockExpired:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			t.metrics.failures.WithLabelValues(string(errors.CodeOf(err))).Inc()
			if t.health.fail(w, err) && postgres.IsOutage(err) {
				t.pool.Reset() // the pool's other connections are dead too, or lead to a former primary
			}
			wait.Sleep(ctx, retries.NextBackOff(), nil)
			continue
		}
		retries.Reset()
		t.health.succeed(w)
		// The poller may see work a moment before it is announced, so a notice during the step counts too.
		if next != idle && !notified && !w.notified.Load() && w != t.poller {
			t.poller.wake() // where there was work, more is likely
		}
		if next != behind {
			wait.Sleep(ctx, w.interval, w.woken)
		}
	}
}

func (t *term) stuck(now time.Time) error {
	for _, w := range t.workers {
		if since := w.stepping.Load(); since != nil && now.Sub(*since) > stuckAfter {
			return fmt.Errorf("the relay's %s loop has been in one step for %s", w.name, now.Sub(*since).Round(time.Second))
		}
	}
	return nil
}
