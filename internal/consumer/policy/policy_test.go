package policy

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

var (
	errNotFound  = newerr.Repository(errors.CodeNotFound, "", nil)
	errRetryable = []error{
		errors.New("plain"), errNotFound, newerr.Handler(errors.CodeTimeout, nil), newerr.Storage(errors.Retryable, "", nil),
		newerr.Lock(errors.CodeLockBusy, "", nil), newerr.Repository(errors.CodeConcurrentWrite, "", nil),
	}
)

func TestRulings(t *testing.T) {
	p := Policy{MaxAttempts: 3, BackoffInitial: time.Second, BackoffMax: time.Minute}
	for name, c := range map[string]struct {
		attempt Attempt
		action  Action
		outcome journal.Outcome
	}{
		"success":                 {Attempt{Number: 3}, Ack, journal.Applied},
		"rejection":               {Attempt{Err: errors.Rejected("no"), Number: 1}, DeadLetter, journal.Rejected},
		"permanent":               {Attempt{Err: fmt.Errorf("wrapped: %w", errors.Invalid("no")), Number: 1}, DeadLetter, journal.DeadLettered},
		"retryable":               {Attempt{Err: errNotFound, Number: 2}, Retry, journal.Retry},
		"last attempt":            {Attempt{Err: errNotFound, Number: 3}, DeadLetter, journal.DeadLettered},
		"waiting, out of tries":   {Attempt{Err: errors.Unavailable("later"), Number: 9}, Retry, ""},
		"queued within budget":    {Attempt{Err: errNotFound, Number: 1, Behind: 2 * time.Second}, Retry, journal.Retry},
		"queued for the budget":   {Attempt{Err: errNotFound, Number: 1, Behind: 3 * time.Second}, DeadLetter, journal.DeadLettered},
		"queued, another failure": {Attempt{Err: errors.New("plain"), Number: 1, Behind: time.Hour}, Retry, journal.Retry},
	} {
		if got := p.Rule(c.attempt); got.Action != c.action || got.Outcome != c.outcome {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestRetryAfterWaitsThatLongAndSpendsNoAttempt(t *testing.T) {
	p := Policy{MaxAttempts: 1, BackoffInitial: time.Second, BackoffMax: time.Minute}
	for asked, want := range map[time.Duration]time.Duration{time.Hour: time.Hour, 1: time.Millisecond, 99 * time.Hour: MaxDelay, -5: time.Second} {
		err := errors.Join(errors.Unavailable("also"), fmt.Errorf("wrapped: %w", errors.RetryAfter(asked, "slow down")))
		require.Equal(t, Ruling{Action: Retry, Delay: want}, p.Rule(Attempt{Err: err, Number: 1}))
	}
}

func TestNoPolicyRetriesForEver(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := Policy{MaxAttempts: rapid.IntRange(1, 100).Draw(t, "attempts"), BackoffInitial: time.Duration(rapid.Int64Range(1e3, 1e12).Draw(t, "initial"))}
		p.BackoffMax = p.BackoffInitial * time.Duration(rapid.IntRange(1, 50).Draw(t, "factor"))
		wish := time.Duration(rapid.Int64().Draw(t, "wish"))
		choice := rapid.SampledFrom([]*Choice{nil, {Delay: wish, Retry: true}}).Draw(t, "choice")
		for attempt := 1; attempt <= p.MaxAttempts; attempt++ {
			r := p.Rule(Attempt{Err: rapid.SampledFrom(errRetryable).Draw(t, "error"), Number: attempt, Choice: choice})
			if (r.Action == DeadLetter) != (attempt == p.MaxAttempts) || r.Outcome == "" || r.Delay < 0 || r.Delay > MaxDelay {
				t.Fatalf("attempt %d: %+v", attempt, r)
			}
		}
	})
}

func TestDelaysDoubleUpToTheMaximum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := Policy{BackoffInitial: time.Duration(rapid.Int64Range(1e6, 1e9).Draw(t, "initial")), BackoffMax: time.Minute}
		n := rapid.IntRange(1, 1000).Draw(t, "n")
		nominal := min(p.BackoffInitial<<min(n-1, 20), p.BackoffMax)
		if got := p.Delay(n, rapid.Float64Range(-1, 1).Draw(t, "jitter")); got < nominal*79/100 || got > min(nominal*121/100, p.BackoffMax) {
			t.Fatalf("delay %d is %s, far from %s", n, got, nominal)
		}
	})
}

func TestBatchRulings(t *testing.T) {
	state := func(code string) error { return postgres.Classify("", &pgconn.PgError{Code: code}) }
	fatal := postgres.Classify("", &pgconn.PgError{Code: "XX000", Severity: "FATAL"})
	for name, c := range map[string]struct {
		failure BatchFailure
		want    Action
	}{
		"outage":                {BatchFailure{Err: state("23514"), Failures: 9, Alone: true, Outage: true}, Pause},
		"cut once":              {BatchFailure{Err: state("08006"), Failures: 1, Alone: true}, Reload},
		"cut every time":        {BatchFailure{Err: state("08006"), Failures: MaxFailures}, Split},
		"cut every time alone":  {BatchFailure{Err: state("08006"), Previous: state("08006"), Failures: MaxFailures, Alone: true}, DeadLetter},
		"bad data":              {BatchFailure{Err: state("22012"), Failures: 1}, Split},
		"bad data alone, once":  {BatchFailure{Err: state("22012"), Failures: 1, Alone: true}, Reload},
		"bad data alone, twice": {BatchFailure{Err: state("22012"), Previous: state("22012"), Failures: 2, Alone: true}, DeadLetter},
		"never the same":        {BatchFailure{Err: state("22012"), Previous: state("XX000"), Failures: MaxFailures, Alone: true}, Retry},
		"fatal every time":      {BatchFailure{Err: fatal, Previous: fatal, Failures: MaxFailures, Alone: true}, Retry},
		"deadlock":              {BatchFailure{Err: state("40P01"), Failures: 1}, Reload},
		"contention alone":      {BatchFailure{Err: state("55P03"), Failures: 99, Alone: true}, Retry},
	} {
		if got := RuleOnBatch(c.failure); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
