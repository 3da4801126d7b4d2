package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// timerWindow is about how many recent messages may await the relay or a consumer
// before more timers are released. The rest stay in the schedule, out of other commands' way.
const timerWindow = 2 * maxMessagesPerBatch

// longestTimerPause keeps timers moving when those before them wait behind producers'
// commands that are stuck, of which the table obligations knows nothing.
const longestTimerPause = 10 * time.Second

// moveDue skips a timer that another transaction is replacing or withdrawing, until a later poll.
const moveDue = `
	WITH due AS (
		DELETE FROM settle.outbox_schedule WHERE id = ANY (ARRAY(
			SELECT id FROM settle.outbox_schedule WHERE due_at BETWEEN to_timestamp($1::bigint) AND now()
			ORDER BY due_at, id LIMIT $2::integer FOR UPDATE SKIP LOCKED))
		RETURNING *),
	moved AS (
		INSERT INTO settle.outbox (message_id, topic, key, headers, body)
		SELECT message_id, topic, key, headers, body FROM due ORDER BY due_at, id)
	SELECT count(*) FROM due`

const countInFlight = `
	SELECT (SELECT count(*) FROM (SELECT FROM settle.outbox WHERE NOT held AND id >= $1::bigint ORDER BY id LIMIT $3::integer) fresh)
	     + (SELECT count(*) FROM settle.obligations WHERE id > $2::bigint AND reaction IS NULL AND reason IS NULL)`

const countHealthyLanes = `
	SELECT count(*) FROM (SELECT DISTINCT lane FROM settle.obligations WHERE id > $1::bigint AND reaction IS NULL) l
	CROSS JOIN LATERAL (SELECT reason FROM settle.obligations o WHERE o.lane BETWEEN l.lane AND l.lane ORDER BY o.lane, o.id LIMIT 1) head
	WHERE head.reason IS NULL`

// A releaser moves scheduled messages to the outbox, by PostgreSQL's clock.
type releaser struct {
	*term
	pace
	crowded bool // the last batch was full, so many are due
}

func (r *releaser) step(ctx context.Context) (progress, error) {
	if room, err := r.hasRoom(ctx); !room {
		return idle, err
	}
	var moved int
	err := r.writeInTurn(ctx, "release scheduled messages", "outbox_schedule", func(b *pgx.Batch) {
		b.Queue(r.schema.SQL(moveDue), r.scheduleWatermark.get(), maxMessagesPerBatch).QueryRow(scanInto(&moved))
	})
	if moved > 0 {
		r.messages.wake()
	}
	r.crowded = moved == maxMessagesPerBatch
	r.went()
	return progressAfter(moved, r.crowded), err
}

// hasRoom counts only the latest obligations. Once timers have waited for slowestPace, it counts
// their lanes instead, and only those that are not failing, so that slow and stuck aggregates hold up no other.
func (r *releaser) hasRoom(ctx context.Context) (bool, error) {
	if !r.crowded || time.Since(r.wentAt) >= longestTimerPause {
		return true, nil
	}
	if r.waiting() {
		return false, nil
	}
	var open int
	latest := r.lastObligation.Load() - 4*timerWindow
	err := r.read(ctx, "count the messages in flight", func(b *pgx.Batch) {
		if r.overdue() {
			b.Queue(r.schema.SQL(countHealthyLanes), latest).QueryRow(scanInto(&open))
		} else {
			b.Queue(r.schema.SQL(countInFlight), r.messageWatermark.get(), latest, 2*timerWindow).QueryRow(scanInto(&open))
		}
	})
	if err == nil && open > timerWindow {
		r.holdBack(r.schedule)
	}
	return err == nil && open <= timerWindow, err
}
