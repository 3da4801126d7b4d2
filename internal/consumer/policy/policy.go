// Package policy decides what follows from a result: a command's, or that of a
// batch which failed as a whole. It is pure: even its jitter is an input.
package policy

import (
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/journal"
)

// An Action is what the consumer does about a result.
type Action string

// The actions.
const (
	Ack        Action = "ack"         // commit the verdict, then ack
	Reload     Action = "reload"      // roll back, read again, decide again
	Split      Action = "split"       // halve the batch, until the culprit stands alone
	Retry      Action = "retry"       // try the command again after a delay
	Pause      Action = "pause"       // stop taking work until the server is usable
	DeadLetter Action = "dead_letter" // commit the verdict and a dead letter, then ack
)

const (
	// MaxDelay bounds the delay that an application may choose.
	MaxDelay = 24 * time.Hour

	// maxJitter is small enough that each delay is longer than the one before.
	maxJitter = 0.2

	// maxDoublings takes any schedule to its longest delay.
	maxDoublings = 64
)

// A Policy holds the settings that rulings depend on.
type Policy struct {
	MaxAttempts      int
	BackoffInitial   time.Duration
	BackoffMax       time.Duration
	RecordRejections bool
}

// An Attempt is one run of a command.
type Attempt struct {
	Err       error   // nil for success
	Number    int     // 1 for the first; waits that spend no attempt are not counted
	FreeWaits int     // how often in a row the lane has waited without spending an attempt
	Jitter    float64 // from -1 to 1: how far to move the delay, down or up

	// Behind is how long the command has been queued behind others that were not_found.
	Behind time.Duration

	// Choice is the application's answer, if it has given one. See [Policy.Proposal].
	Choice *Choice
}

// A Choice is whether to try a command again, and after how long.
type Choice struct {
	Delay time.Duration
	Retry bool
}

// A Ruling is the policy's answer to an attempt.
type Ruling struct {
	Action  Action
	Outcome journal.Outcome // empty for a wait that spends no attempt, and so leaves no journal row
	Delay   time.Duration
}

// Rule says what follows from an attempt.
func (p Policy) Rule(a Attempt) Ruling {
	failure := errors.Describe(a.Err)
	waits := failure.Code == errors.CodeUnavailable && failure.Class == errors.Retryable
	giveUp := Ruling{Action: DeadLetter, Outcome: journal.DeadLettered}
	switch {
	case a.Err == nil:
		return Ruling{Action: Ack, Outcome: journal.Applied}
	case failure.Code == errors.CodeRejected && p.RecordRejections:
		return Ruling{Action: Ack, Outcome: journal.Rejected}
	case failure.Code == errors.CodeRejected:
		return Ruling{Action: DeadLetter, Outcome: journal.Rejected}
	case waits && failure.RetryAfter > 0:
		return Ruling{Action: Retry, Delay: min(max(failure.RetryAfter, time.Millisecond), MaxDelay)}
	case waits:
		return Ruling{Action: Retry, Delay: p.Delay(a.FreeWaits+1, a.Jitter)}
	}
	delay, retry := p.Proposal(a)
	if retry && a.Choice != nil {
		delay, retry = min(max(a.Choice.Delay, 0), MaxDelay), a.Choice.Retry
	}
	if failure.Code == errors.CodeNotFound && a.Behind > 0 {
		left := p.totalDelay() - a.Behind
		delay, retry = min(delay, left), retry && left > 0
	}
	if !retry {
		return giveUp
	}
	return Ruling{Action: Retry, Outcome: journal.Retry, Delay: delay}
}

// Proposal reports whether an attempt is a retryable failure with attempts left,
// and if so returns the default delay. Only then does a [Choice] count.
func (p Policy) Proposal(a Attempt) (delay time.Duration, ok bool) {
	if !errors.IsRetryable(a.Err) || errors.CodeOf(a.Err) == errors.CodeUnavailable || a.Number >= p.MaxAttempts {
		return 0, false
	}
	return p.Delay(a.Number, a.Jitter), true
}

// Delay returns how long to wait after the nth failure.
func (p Policy) Delay(n int, jitter float64) time.Duration {
	schedule := wait.Backoff(p.BackoffInitial, p.BackoffMax)
	schedule.RandomizationFactor = 0 // the library's jitter cannot be seeded
	for range min(n, maxDoublings) - 1 {
		schedule.NextBackOff()
	}
	return min(time.Duration(float64(schedule.NextBackOff())*(1+maxJitter*jitter)), p.BackoffMax)
}

// totalDelay returns how long a command waits between all of its attempts, without jitter.
func (p Policy) totalDelay() time.Duration {
	retries := p.MaxAttempts - 1
	total := float64(max(retries-maxDoublings, 0)) * float64(p.BackoffMax)
	for n := range min(retries, maxDoublings) {
		total += float64(p.Delay(n+1, 0))
	}
	return time.Duration(min(total, 1<<62))
}
