package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	maxAppendsPerClaim = 500
	maxEventsPerClaim  = 10_000 // not counting the last append, which is never split
)

// errLogRewound ends a term, so that the next one compares the log with the stream.
var errLogRewound = errors.New("the event log has become shorter")

// holdGate keeps a claim and a swap of read models apart. Outbox rows do not commit in the order of their ids, so
// a claim in flight may pass over a row that the swap sees, and the swap would count on the wrong positions.
const holdGate = `CASE WHEN NOT pg_try_advisory_xact_lock_shared('settle.subscriptions'::regclass::oid::integer, 0) THEN settle.hold_gate(NULL) END`

// lockLog keeps a claim apart from the commits that place their own events.
const lockLog = `CASE WHEN NOT pg_try_advisory_xact_lock('settle.event_log'::regclass::oid::integer, 1) THEN settle.await_log() END`

const claimEvents = `
	WITH log (last) AS (` + eventlog.SelectEnd + `),
	claimed AS (
		DELETE FROM settle.event_outbox WHERE (SELECT last FROM log) >= $2::bigint AND id = ANY (ARRAY(
			SELECT id FROM (
				SELECT id, sum(size) OVER (ORDER BY id) - size AS before
				FROM (SELECT id, cardinality(versions) AS size FROM settle.event_outbox
				      WHERE id >= $1::bigint ORDER BY id LIMIT $3::integer) oldest
			) counted WHERE before < $4::integer))
		RETURNING id, streams, versions, cardinality(versions) AS size),
	logged AS (
		INSERT INTO settle.event_log (last_position, streams, versions)
		SELECT (SELECT last FROM log) + sum(size) OVER (ORDER BY id), streams, versions FROM claimed WHERE size > 0)
	SELECT (SELECT last FROM log), count(*), coalesce(sum(size), 0)::bigint, coalesce(max(id), 0) FROM claimed`

// sequenced are events that were read in the round trip that brought word of their positions.
type sequenced struct {
	after  int64 // the position before the first
	events []event.Record
	readAt time.Time
}

// sequence commits the positions of the oldest appends. From then on every
// relay maps those events to the same sequences of the stream.
func (t *term) sequence(ctx context.Context) (progress, error) {
	if !t.reconciled.Load() {
		return idle, nil
	}
	var (
		known                  = t.logEnd.Load()
		before, events, lastID int64
		appends                int
		few                    []event.Record
	)
	first := lease.Fence(&postgres.Calls{}, t.lease)
	first.Add(turnCall("event_log")) // before the gate, since it ends an abandoned claim that a swap may be waiting for
	first.Add(holdGate)
	first.Add(lockLog)
	err := t.commit(ctx, "give events their positions", first, func(b *pgx.Batch) {
		b.Queue(t.schema.SQL(claimEvents), t.eventWatermark.get(), known, maxAppendsPerClaim, maxEventsPerClaim).
			QueryRow(scanInto(&before, &appends, &events, &lastID))
		if t.events != nil {
			eventlog.QueueReadFew(b, t.schema, known, &few)
		}
	})
	if err == nil && appends == 0 && before > known {
		err = t.confirm(ctx) // the commit that gave those positions may not have reached a synchronous standby
	}
	if err != nil {
		return idle, err
	}
	if before < known {
		return idle, errLogRewound
	}
	t.handOver(known, few)
	t.logReached(before + events)
	if appends == 0 {
		return idle, nil
	}
	t.eventWatermark.saw(lastID)
	return progressAfter(appends, appends == maxAppendsPerClaim || events >= maxEventsPerClaim), t.permit(ctx)
}

// handOver spares the event publisher a read of the events after a position, if it has room for them.
func (t *term) handOver(after int64, events []event.Record) {
	if len(events) == 0 {
		return
	}
	select {
	case t.sequenced <- sequenced{after: after, events: events, readAt: time.Now()}:
	default:
	}
}

// logReached tells the workers that read the log about a committed position.
func (t *term) logReached(position int64) {
	for known := t.logEnd.Load(); position > known; known = t.logEnd.Load() {
		if t.logEnd.CompareAndSwap(known, position) {
			t.events.notify()
			t.forwarder.notify()
			if t.hasReactions.Load() {
				t.feeder.notify()
			}
		}
	}
}
