// Package wait has Settle's one backoff schedule and its one way to sleep.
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
