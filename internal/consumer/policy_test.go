package consumer

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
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
	p := policy{maxAttempts: 3, initial: time.Second, max: time.Minute}
	for name, c := range map[string]struct {
		trial   trial
		action  action
		outcome journal.Outcome
	}{
		"success":                 {trial{attempt: 3}, ack, journal.Applied},
		"rejection":               {trial{err: errors.Rejected("no"), attempt: 1}, deadLetter, journal.Rejected},
		"permanent":               {trial{err: fmt.Errorf("wrapped: %w", errors.Invalid("no")), attempt: 1}, deadLetter, journal.DeadLettered},
		"retryable":               {trial{err: errNotFound, attempt: 2}, retry, journal.Retry},
		"last attempt":            {trial{err: errNotFound, attempt: 3}, deadLetter, journal.DeadLettered},
		"waiting, out of tries":   {trial{err: errors.Unavailable("later"), attempt: 9}, retry, ""},
		"queued within budget":    {trial{err: errNotFound, attempt: 1, queued: 2 * time.Second}, retry, journal.Retry},
		"queued for the budget":   {trial{err: errNotFound, attempt: 1, queued: 3 * time.Second}, deadLetter, journal.DeadLettered},
		"queued, another failure": {trial{err: errors.New("plain"), attempt: 1, queued: time.Hour}, retry, journal.Retry},
	} {
		if got := p.rule(c.trial); got.action != c.action || got.outcome != c.outcome {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestNoPolicyRetriesForEver(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := policy{maxAttempts: rapid.IntRange(1, 100).Draw(t, "attempts"), initial: time.Duration(rapid.Int64Range(1e3, 1e12).Draw(t, "initial"))}
		p.max = p.initial * time.Duration(rapid.IntRange(1, 50).Draw(t, "factor"))
		wish := time.Duration(rapid.Int64().Draw(t, "wish"))
		p.choose = rapid.SampledFrom([]func(error, int, time.Duration) (time.Duration, bool){
			nil,
			func(error, int, time.Duration) (time.Duration, bool) { return wish, true },
			func(error, int, time.Duration) (time.Duration, bool) { panic("no opinion") },
		}).Draw(t, "choice")
		for attempt := 1; attempt <= p.maxAttempts; attempt++ {
			r := p.rule(trial{err: rapid.SampledFrom(errRetryable).Draw(t, "error"), attempt: attempt})
			if (r.action == deadLetter) != (attempt == p.maxAttempts) || r.outcome == "" || r.delay < 0 || r.delay > maxDelay {
				t.Fatalf("attempt %d: %+v", attempt, r)
			}
		}
	})
}

func TestDelaysDoubleUpToTheMaximum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := policy{initial: time.Duration(rapid.Int64Range(1e6, 1e9).Draw(t, "initial")), max: time.Minute}
		n := rapid.IntRange(1, 1000).Draw(t, "n")
		nominal := min(p.initial<<min(n-1, 20), p.max)
		if got := p.delay(n); got < nominal*79/100 || got > min(nominal*121/100, p.max) {
			t.Fatalf("delay %d is %s, far from %s", n, got, nominal)
		}
	})
}

func TestBatchRulings(t *testing.T) {
	state := func(code string) error { return postgres.Classify("", &pgconn.PgError{Code: code}) }
	for name, c := range map[string]struct {
		failure batchFailure
		want    action
	}{
		"outage":               {batchFailure{err: state("23514"), strikes: 9, alone: true, outage: true}, pause},
		"cut once":             {batchFailure{err: state("08006"), strikes: 1, alone: true}, reload},
		"cut every time":       {batchFailure{err: state("08006"), strikes: maxStrikes}, split},
		"cut every time alone": {batchFailure{err: state("08006"), strikes: maxStrikes, alone: true}, deadLetter},
		"bad data":             {batchFailure{err: state("22012"), strikes: 1}, split},
		"bad data alone":       {batchFailure{err: state("22012"), strikes: 1, alone: true}, deadLetter},
		"deadlock":             {batchFailure{err: state("40P01"), strikes: 1}, reload},
		"contention alone":     {batchFailure{err: state("55P03"), strikes: 99, alone: true}, retry},
	} {
		if got := ruleOnBatch(c.failure); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

// The model is an aggregate that may come to exist, with commands that arrive,
// fail, wait and are replayed by takeovers in any order.
func TestQueueKeepsOrderButForACreatorThatPasses(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			q               queue
			unacked         []ticket
			sent            uint64
			exists, waiting bool
		)
		decide := func(t *rapid.T) {
			if waiting || len(q.tickets) == 0 {
				t.Skip()
			}
			first := q.tickets[0]
			place := slices.IndexFunc(unacked, func(u ticket) bool { return u.seq == first.seq })
			passed := unacked[:place]
			if len(passed) > 0 && (!first.creates || exists || slices.ContainsFunc(passed, func(u ticket) bool { return u.creates })) {
				t.Fatalf("command %d is decided before %v", first.seq, passed)
			}
			missing := !exists && !first.creates
			switch rapid.SampledFrom([]string{"succeeds", "waits", "gives up"}).Draw(t, "fate") {
			case "succeeds":
				if !missing {
					exists = true
					break
				}
				fallthrough
			case "waits":
				waiting = !q.wait(hold{notFound: missing, missing: missing}, 0)
				return
			}
			q.drop(1)
			unacked = slices.Delete(unacked, place, place+1)
		}
		t.Repeat(map[string]func(*rapid.T){
			"arrive": func(t *rapid.T) {
				sent++
				next := ticket{seq: sent, creates: rapid.IntRange(0, 3).Draw(t, "kind") == 0}
				unacked = append(unacked, next)
				waiting = !q.push(next) && waiting
			},
			"decide": decide, "decide again": decide,
			"timer":    func(*rapid.T) { waiting, q.missing = false, false },
			"takeover": func(*rapid.T) { q, waiting = queue{tickets: slices.Clone(unacked)}, false },
			"": func(t *rapid.T) {
				if len(q.tickets) != len(unacked) {
					t.Fatalf("the queue has %d commands of %d", len(q.tickets), len(unacked))
				}
				if waiting && q.missing && slices.ContainsFunc(q.tickets, func(u ticket) bool { return u.creates }) {
					t.Fatal("a creator waits behind commands that wait for it")
				}
			},
		})
	})
}

func TestOnlyTimeBehindAMissingAggregateCounts(t *testing.T) {
	q := queue{tickets: []ticket{{seq: 1, arrived: 0}, {seq: 2, arrived: 5}, {seq: 3, arrived: 150}, {seq: 4, arrived: 300}}}
	q.wait(hold{delay: 100, notFound: true}, 100)
	var got []time.Duration
	for _, ticket := range q.tickets {
		got = append(got, q.spell.queued(ticket, 400))
	}
	got = append(got, q.spell.from(390).queued(q.tickets[1], 400))
	if want := []time.Duration{0, 300, 250, 0, 10}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestParseDelivery(t *testing.T) {
	for reply, prefix := range map[string]string{
		"$JS.ACK.S.c.1.2.3.4.5":                "$JS.ACK.S.c.",
		"$JS.ACK.domain.hash.S.c.1.2.3.4.5":    "$JS.ACK.domain.hash.S.c.",
		"$JS.ACK.domain.hash.S.c.1.2.3.4.5.xy": "$JS.ACK.domain.hash.S.c.",
		"$JS.ACK.S.c.1.2":                      "",
		"_INBOX.x":                             "",
	} {
		got, err := parseDelivery(reply)
		if want := (delivery{ackPrefix: prefix, count: 1, seq: 2, delivery: 3, stored: 4, pending: 5}); (err == nil) != (prefix != "") || err == nil && got != want {
			t.Errorf("%s: got %+v, %v", reply, got, err)
		}
	}
}
