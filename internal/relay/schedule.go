package relay

import (
	"context"

	"github.com/jackc/pgx/v5"
)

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

// releaseDue moves scheduled messages to the outbox, by PostgreSQL's clock.
func (t *term) releaseDue(ctx context.Context) (progress, error) {
	var moved int
	err := t.write(ctx, "release scheduled messages", func(b *pgx.Batch) {
		t.takeTurn(b, "outbox_schedule")
		b.Queue(t.schema.SQL(moveDue), t.scheduleWatermark.get(), maxMessagesPerBatch).QueryRow(scanInto(&moved))
	})
	if moved > 0 {
		t.messages.wake()
	}
	return progressAfter(moved, moved == maxMessagesPerBatch), err
}
