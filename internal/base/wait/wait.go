// Package wait has Settle's one backoff schedule and its ways to wait that end with a context.
package wait

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Jitter is the share by which [Backoff] makes each delay longer or shorter.
const Jitter = 0.25

// Backoff returns delays that start at first, double up to longest, and never
// run out. The result is not safe for concurrent use.
func Backoff(first, longest time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(longest),
		backoff.WithMultiplier(2), backoff.WithRandomizationFactor(Jitter), backoff.WithMaxElapsedTime(0))
}

// Retry calls work again, after each of the schedule's delays, while it fails with an error that is retryable.
// If ctx ends during a delay, Retry returns ctx's error.
func Retry(ctx context.Context, schedule backoff.BackOff, retryable func(error) bool, work func() error) error {
	return backoff.Retry(func() error {
		err := work()
		if err != nil && !retryable(err) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(schedule, ctx))
}

// Sleep waits until d has passed, ctx ends or wake delivers, and reports
// whether wake delivered. A nil wake never does.
func Sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) (woken bool) {
	select {
	case <-wake:
		return true
	case <-time.After(d):
	case <-ctx.Done():
	}
	return false
}

// For returns the result of a call that cannot be interrupted, such as a read
// of a terminal. If ctx ends first, For returns its error and leaves the call running.
func For[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var (
		value, none T
		err         error
		done        = make(chan struct{})
	)
	go func() {
		defer close(done)
		value, err = call()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
