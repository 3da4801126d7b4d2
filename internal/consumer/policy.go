package consumer

import (
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// An action is what the runner does about a result.
type action string

const (
	ack        action = "ack"         // commit the verdict, then ack
	reload     action = "reload"      // roll back, read again, decide again
	split      action = "split"       // halve the batch, until the culprit stands alone
	retry      action = "retry"       // try the command again after a delay
	pause      action = "pause"       // stop taking work until the server is usable
	deadLetter action = "dead_letter" // commit the verdict and a dead letter, then ack
)

const (
	// jitter is small enough that each delay is longer than the one before.
	jitter = 0.2

	// maxDelay bounds what an application's Retry may ask for.
	maxDelay = 24 * time.Hour

	// maxDoublings takes any schedule to its maximum.
	maxDoublings = 64
)

// A policy decides what follows from a command's result. It does no I/O.
type policy struct {
	maxAttempts      int
	initial, max     time.Duration
	recordRejections bool
	choose           func(err error, attempt int, proposed time.Duration) (time.Duration, bool)
}

// A trial is one attempt at a command.
type trial struct {
	err     error // nil for success
	attempt int   // 1 for the first; waits are not counted
	waits   int   // how often in a row its lane has waited without spending an attempt

	// queued is how long the command has waited behind others that were
	// not_found. It is 0 if it has not.
	queued time.Duration
}

// A ruling is the policy's answer to a trial.
type ruling struct {
	action  action
	outcome journal.Outcome // empty for a wait, which leaves no trace and spends no attempt
	delay   time.Duration
}

func (p policy) rule(t trial) ruling {
	failure := errors.Describe(t.err)
	giveUp := ruling{action: deadLetter, outcome: journal.DeadLettered}
	switch {
	case t.err == nil:
		return ruling{action: ack, outcome: journal.Applied}
	case failure.Code == errors.CodeRejected && p.recordRejections:
		return ruling{action: ack, outcome: journal.Rejected}
	case failure.Code == errors.CodeRejected:
		return ruling{action: deadLetter, outcome: journal.Rejected}
	case failure.Class == errors.Permanent:
		return giveUp
	case failure.Code == errors.CodeUnavailable:
		return ruling{action: retry, delay: p.delay(t.waits + 1)}
	case t.attempt >= p.maxAttempts:
		return giveUp
	}

	delay, again := p.consult(t)
	if failure.Code == errors.CodeNotFound && t.queued > 0 {
		left := p.budget() - t.queued
		delay, again = min(delay, left), again && left > 0
	}
	if !again {
		return giveUp
	}
	return ruling{action: retry, outcome: journal.Retry, delay: delay}
}

// consult asks the application. If it panics, the default stands.
func (p policy) consult(t trial) (delay time.Duration, again bool) {
	delay, again = p.delay(t.attempt), true
	if p.choose != nil {
		defer func() { _ = recover() }()
		chosen, ok := p.choose(t.err, t.attempt, delay)
		delay, again = min(max(chosen, 0), maxDelay), ok
	}
	return delay, again
}

// delay returns how long to wait after the nth failure.
func (p policy) delay(n int) time.Duration {
	schedule := newSchedule(p.initial, p.max, jitter)
	for range min(n, maxDoublings) - 1 {
		schedule.NextBackOff()
	}
	return min(schedule.NextBackOff(), p.max)
}

// budget returns how long all of a command's attempts take, without jitter.
func (p policy) budget() time.Duration {
	schedule := newSchedule(p.initial, p.max, 0)
	retries := p.maxAttempts - 1
	total := float64(max(retries-maxDoublings, 0)) * float64(p.max)
	for range min(retries, maxDoublings) {
		total += float64(min(schedule.NextBackOff(), p.max))
	}
	return time.Duration(min(total, 1<<62))
}

func newSchedule(initial, limit time.Duration, jitter float64) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(initial), backoff.WithMaxInterval(limit), backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(jitter), backoff.WithMaxElapsedTime(0))
}

// newOutageSchedule paces the probes of a server that is unusable.
func newOutageSchedule() *backoff.ExponentialBackOff {
	return newSchedule(50*time.Millisecond, time.Second, jitter)
}

// maxStrikes is how often in a row a batch may meet a passing kind of failure
// before its own commands are suspected.
const maxStrikes = 3

// A batchFailure is a batch that failed as a whole.
type batchFailure struct {
	err     error
	strikes int  // how often in a row it has, this time included
	alone   bool // it is a single command
	outage  bool // PostgreSQL takes no batch at all
}

// contended reports whether err only means that another transaction came first.
func contended(err error) bool {
	code := errors.CodeOf(err)
	return code == errors.CodeConcurrentWrite || code == errors.CodeLockBusy ||
		postgres.IsContention(err) || journal.IsAlreadyDecided(err)
}

// ruleOnBatch decides what follows from a batch's failure. For a command that
// stands alone, retry means that it waits without spending an attempt, and
// deadLetter that the failure is its own, and goes to [policy.rule].
func ruleOnBatch(f batchFailure) action {
	switch {
	case f.outage:
		return pause
	case f.strikes < maxStrikes && (contended(f.err) || errors.IsRetryable(f.err)):
		return reload
	case !f.alone:
		return split
	case contended(f.err):
		return retry
	default:
		return deadLetter
	}
}
