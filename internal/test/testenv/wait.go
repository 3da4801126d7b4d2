package testenv

import (
	"math"
	"testing"
	"time"
)

// Patience is how long a test waits for something that is bound to happen. It is
// far more than a busy machine needs, since only a failing test waits it out.
const Patience = 90 * time.Second

const maxPollInterval = 50 * time.Millisecond

// Eventually waits until the condition holds, and fails the test if it does not
// within [Patience]. What completes the sentence "timed out waiting for".
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !condition(); pause = min(2*pause, maxPollInterval) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

// AwaitDrained waits until a stream holds at most left messages. Its [Patience]
// starts again whenever the count falls, so a slow machine cannot fail it.
func (e *Env) AwaitDrained(t testing.TB, stream string, left int) {
	t.Helper()
	for fewest := math.MaxInt; fewest > left; {
		Eventually(t, "the stream "+stream+" to drain", func() bool {
			stored := e.Stored(stream)
			if stored < 0 || stored >= fewest {
				return false
			}
			fewest = stored
			return true
		})
	}
}

// Receive returns the next value of a channel, or its zero value once it is
// closed, and fails the test if neither comes within [Patience].
func Receive[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		t.Fatalf("timed out waiting for %s", what)
	}
	return value
}
