package consumer

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
)

// contentionDelay is how long a command waits for a head that is locked.
const contentionDelay = 100 * time.Millisecond

var errLocked = newerr.Lock(errors.CodeLockBusy, "", errors.New("another transaction has locked an aggregate or a key that the command needs"))

// run tries spans until they are acked or set aside, and finds out whose fault
// each failure is. It returns an error if there is an outage.
func (b *batch) run(ctx context.Context, spans []span) error {
	var failure policy.BatchFailure
	for spans = due(spans); len(spans) > 0; spans = due(spans) {
		err, wasOptimistic := b.try(ctx, spans), b.optimistic
		b.optimistic = false
		switch {
		case wasOptimistic && needsCare(err):
			b.caution.raise()
			b.metrics.recoveries.WithLabelValues(string(policy.Reload)).Inc()
			continue
		case err == nil, errors.CodeOf(err) == errors.CodeLockExpired: // the keeper is about to end that session
			return err
		case errors.CodeOf(err) == errors.CodeLockBusy && b.setAsideLocked(ctx, spans):
			failure = policy.BatchFailure{}
			continue
		}

		failure = policy.BatchFailure{Err: err, Previous: failure.Err, Failures: failure.Failures + 1, Alone: countCommands(spans) == 1}
		outage := b.diagnose(ctx, spans[0].Session.lease, failure)
		failure.Outage = outage != nil
		action := policy.RuleOnBatch(failure)
		b.metrics.recoveries.WithLabelValues(string(action)).Inc()
		b.Logger.Debug("a batch failed", "action", action, "code", errors.CodeOf(err), "error", err)
		switch action {
		case policy.Pause:
			return outage
		case policy.Split:
			first, second := halve(spans)
			if err := b.run(ctx, first); err != nil {
				return err
			}
			spans, failure = second, policy.BatchFailure{}
		case policy.Retry:
			b.postpone(spans[0], err)
		case policy.DeadLetter:
			return b.blame(ctx, spans[0], err)
		case policy.Reload, policy.Ack:
		}
	}
	return nil
}

// due returns the spans whose first command is next in its lane.
func due(spans []span) []span {
	next := make([]span, 0, len(spans))
	for _, s := range spans {
		if s.from < s.to && s.from == s.Result.Acked && !s.stopped && s.Session.ctx.Err() == nil {
			next = append(next, s)
		}
	}
	return next
}

// halve cuts two or more commands into two parts, keeping their order.
func halve(spans []span) (first, second []span) {
	if len(spans) > 1 {
		return spans[:len(spans)/2], spans[len(spans)/2:]
	}
	s := spans[0]
	middle := (s.from + s.to) / 2
	return []span{{s.lane, s.from, middle}}, []span{{s.lane, middle, s.to}}
}

// blame records that a span's one command breaks its own transaction.
func (b *batch) blame(ctx context.Context, s span, cause error) error {
	c := s.commands[s.from]
	problem := c.problem
	c.problem = cause
	defer func() { c.problem = problem }() // a later attempt starts afresh
	return b.try(ctx, []span{s})
}

// postpone makes a span's one command wait, at no cost in attempts, after a
// failure that is not the command's fault and that other commands do not meet.
func (b *batch) postpone(s span, cause error) {
	s.waitForLock()
	defer b.noteObstacle(s, cause)
	if policy.Contended(cause) {
		return
	}
	s.Result.Wait.Delay, s.Result.FreeWait = b.policy.Delay(s.FreeWaits+1, jitter()), true
	if key := s.commands[s.from].key; b.failureLog.Allow() {
		b.Logger.Warn("a command waits, since PostgreSQL fails on it and on no other", "aggregate", key.Stream.Aggregate,
			"aggregate_id", key.Stream.ID, "command_id", key.CommandID, "error", cause)
	}
}

func (l *lane) waitForLock() {
	l.stopped, l.Result.Kind, l.Result.Wait = true, scheduler.Contended, &scheduler.Wait{Delay: contentionDelay}
}

// setAsideLocked takes out of the spans the commands that need a head or a key which
// another transaction has locked. It reports whether there were any.
func (b *batch) setAsideLocked(ctx context.Context, spans []span) (found bool) {
	locked, lockedKeys := map[event.StreamID]bool{}, map[engine.ClaimKey]bool{}
	for _, s := range spans {
		for _, c := range s.all() {
			for _, read := range c.call.decision().Reads {
				locked[read.Before.Stream] = false
			}
			for _, claimed := range c.call.decision().Claims {
				lockedKeys[claimed.Key] = false
			}
		}
	}
	statements := &pgx.Batch{}
	eventsql.QueueBusy(statements, b.db.schema, slices.Collect(maps.Keys(locked)), func(stream event.StreamID) { locked[stream] = true })
	claim.QueueBusy(statements, b.db.schema, slices.Collect(maps.Keys(lockedKeys)), func(key engine.ClaimKey) { lockedKeys[key] = true })
	if b.db.send(ctx, "find locked streams", statements) != nil {
		return false
	}
	for i, s := range spans {
		first := slices.IndexFunc(s.all(), func(c *command) bool {
			d := c.call.decision()
			return slices.ContainsFunc(d.Reads, func(read engine.Read) bool { return locked[read.Before.Stream] }) ||
				slices.ContainsFunc(d.Claims, func(claimed engine.Claim) bool { return lockedKeys[claimed.Key] })
		})
		if first == 0 {
			s.waitForLock()
			b.noteObstacle(s, errLocked)
		}
		if first >= 0 {
			spans[i].to, found = s.from+first, true
		}
	}
	return found
}

// diagnose returns an error if PostgreSQL would fail any batch.
func (b *batch) diagnose(ctx context.Context, l lease.Lease, f policy.BatchFailure) error {
	switch {
	case ctx.Err() != nil:
		return f.Err
	case policy.Contended(f.Err) && f.Failures < policy.MaxFailures:
		return nil
	}
	outage := f.Err
	if !postgres.IsOutage(f.Err) {
		outage = b.probe(ctx, l)
	}
	if outage != nil {
		b.Pool.Reset() // after a failover, only new connections reach the new primary
	}
	return outage
}

// probe makes every kind of read and write that a batch makes, for a command
// that is known to be harmless, rolls them back, and commits. If that fails,
// Settle's own statements are failing, whatever the SQLSTATE.
func (b *batch) probe(ctx context.Context, l lease.Lease) error {
	stream := event.StreamID{Aggregate: "settle probe", ID: uuid.NewString()}
	entry := journal.NewEntry(
		&engine.Input{Stream: stream, Command: "probe", CommandID: stream.ID, Time: time.Now()},
		&engine.Decision{Err: errors.New("probe")})
	entry.N, entry.Attempt, entry.Outcome = 1, 1, journal.DeadLettered
	w := writes{
		events:    []event.Record{{Stream: stream, Version: 1, Type: "probed", SchemaVersion: 1, Data: []byte("{}"), Time: entry.Time}},
		snapshots: []eventsql.Snapshot{{Stream: stream, Version: 1, State: []byte("{}")}},
		entries:   []*journal.Entry{&entry},
		letters:   []journal.DeadLetter{{Entry: &entry}},
		messages:  []outgoing.Message{{Topic: "probe", Key: stream.ID}},
	}
	tx := &transaction{db: b.db, registry: b.Registry, leases: []lease.Lease{l}, lockTimeout: lockTimeout}
	defer tx.end(ctx)
	schema, statements := b.db.schema, tx.statements()
	statements.Queue("SAVEPOINT probe")
	journal.QueueFind(statements, schema, []journal.Key{entry.Key})
	eventsql.QueueRead(statements, schema, []eventsql.Range{{Stream: stream, Through: eventsql.Latest}}, eventsql.FullPage)
	eventsql.QueueMoves(statements, schema, []eventsql.Move{{Stream: stream, By: 1}}, func(event.StreamID, int64) {})
	key := engine.ClaimKey(sha256.Sum256([]byte(stream.ID)))
	claim.QueueLock(statements, schema, []engine.ClaimKey{key}, claim.Holders{})
	claim.QueueWrite(statements, schema, claim.Holders{key: {}}, nil)
	if err := w.queue(statements, schema); err != nil {
		return err
	}
	eventsql.QueuePlacedEvents(statements, schema, w.events, &w.placed)
	statements.Queue("ROLLBACK TO probe")
	lease.Confirm(statements, schema, l)
	postgres.QueueCommit(statements)
	if err := tx.send(ctx, "write a probe", statements); err != nil {
		return fmt.Errorf("PostgreSQL takes no commands: %w", err)
	}
	return nil
}
