package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
)

// contentionDelay is how long a command waits for a head that is locked.
const contentionDelay = 100 * time.Millisecond

// work tries spans until they are settled or set aside, and finds out whose
// fault each failure is. It returns an error if there is an outage.
func (r *Runner) work(ctx context.Context, b *batch, spans []span) error {
	for strikes := 1; ; strikes++ {
		if spans = due(spans); len(spans) == 0 {
			return nil
		}
		err := r.try(ctx, b, spans)
		if err == nil {
			return nil
		}
		if errors.CodeOf(err) == errors.CodeLockExpired {
			return err // the keeper is about to end the session
		}
		if errors.CodeOf(err) == errors.CodeLockBusy && r.setAsideBusy(ctx, spans) {
			strikes = 0
			continue
		}

		alone := len(spans) == 1 && spans[0].to-spans[0].from == 1
		outage := r.diagnose(ctx, spans[0].lane.session.partition.lease, err, strikes)
		action := ruleOnBatch(batchFailure{err: err, strikes: strikes, alone: alone, outage: outage != nil})
		r.metrics.recoveries.WithLabelValues(string(action)).Inc()
		r.log.Debug("a batch failed", "action", action, "code", errors.CodeOf(err), "error", err)
		switch action {
		case pause:
			return outage
		case split:
			first, second := halve(spans)
			if err := r.work(ctx, b, first); err != nil {
				return err
			}
			spans, strikes = second, 0
		case retry:
			spans[0].waitForLock()
		case deadLetter:
			return r.blame(ctx, b, spans[0], err)
		case reload, ack:
		}
	}
}

// blame records that a command breaks its own transaction.
func (r *Runner) blame(ctx context.Context, b *batch, s span, cause error) error {
	c := s.commands[s.from]
	problem := c.problem
	c.problem, c.call = cause, nil
	defer func() { c.problem = problem }() // a later attempt starts afresh
	return r.try(ctx, b, []span{s})
}

func (run *run) waitForLock() {
	run.stopped, run.next, run.hold = true, blocked, &hold{delay: contentionDelay}
}

// setAsideBusy takes out of the batch the commands that need a head which
// someone else has locked. It reports whether there were any.
func (r *Runner) setAsideBusy(ctx context.Context, spans []span) (found bool) {
	needs := map[event.StreamID]bool{}
	for _, s := range spans {
		for _, c := range s.commands[s.from:s.to] {
			for _, read := range c.call.reads() {
				needs[read.Before.Stream] = true
			}
		}
	}
	streams := make([]event.StreamID, 0, len(needs))
	for stream := range needs {
		streams = append(streams, stream)
	}
	busy := map[event.StreamID]bool{}
	b := &pgx.Batch{}
	eventsql.QueueBusy(b, r.schema, streams, func(stream event.StreamID) { busy[stream] = true })
	if r.send(ctx, r.config.Pool, "find locked streams", b) != nil {
		return false
	}
	for i, s := range spans {
		for at := s.from; at < s.to; at++ {
			for _, read := range s.commands[at].call.reads() {
				if busy[read.Before.Stream] {
					spans[i].to = min(spans[i].to, at)
				}
			}
		}
		if spans[i].to == s.from {
			s.waitForLock()
		}
		found = found || spans[i].to < s.to
	}
	return found
}

// diagnose returns an error if a batch's failure is no command's fault.
func (r *Runner) diagnose(ctx context.Context, l lease.Lease, failure error, strikes int) error {
	switch {
	case ctx.Err() != nil:
		return failure
	case postgres.IsOutage(failure):
		r.config.Pool.Reset() // after a failover, only new connections reach the new primary
		return failure
	case contended(failure) && strikes < maxStrikes:
		return nil
	}
	err := r.probe(ctx, l)
	if err != nil {
		r.config.Pool.Reset()
	}
	return err
}

// probe makes every kind of read and write that a batch makes, for a command
// that is known to be harmless, rolls them back, and commits. If that fails,
// Settle's own statements are failing, whatever the SQLSTATE.
func (r *Runner) probe(ctx context.Context, l lease.Lease) error {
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
	tx, err := r.begin(ctx, []lease.Lease{l}, 1)
	if err != nil {
		return err
	}
	defer tx.end(ctx)
	b := tx.batch()
	b.Queue("SAVEPOINT probe")
	journal.QueueFind(b, r.schema, []journal.Key{entry.Key})
	eventsql.QueueRead(b, r.schema, []eventsql.Range{{Stream: stream, Through: eventsql.Latest}}, 1)
	eventsql.QueueMoves(b, r.schema, []eventsql.Move{{Stream: stream, By: 1}}, func(event.StreamID, int64) {})
	if err := w.queue(b, r.schema); err != nil {
		return err
	}
	b.Queue("ROLLBACK TO probe")
	lease.Confirm(b, r.schema, l)
	b.Queue("COMMIT")
	if err := tx.send(ctx, "write a probe", b); err != nil {
		return fmt.Errorf("PostgreSQL takes no commands: %w", err)
	}
	return nil
}
