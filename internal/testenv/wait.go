package testenv

import (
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
