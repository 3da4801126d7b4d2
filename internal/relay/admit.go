package relay

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

// An owed is a command on its way into the table obligations.
type owed struct {
	Message
	reaction string    // or source that it delivers to, if any
	withheld []byte    // a body that is too large to send
	since    time.Time // when it came to be owed
}

// admit is [term.write] for a transaction that also adds obligations, in slice order.
// Such transactions take turns, so ids commit in order and the sender needs only a cursor.
func (t *term) admit(ctx context.Context, op string, commands []owed, queue func(*pgx.Batch)) error {
	if len(commands) == 0 {
		return t.write(ctx, op, queue)
	}
	t.admitting.Lock()
	defer t.admitting.Unlock()
	var lastID int64
	err := t.writeInTurn(ctx, op, "obligations", func(b *pgx.Batch) {
		queue(b)
		b.Queue(t.schema.SQL(`
			WITH added AS (
				INSERT INTO settle.obligations (created_at, lane, reaction, message_id, topic, headers, body, withheld)
				SELECT since, lane, nullif(reaction, ''), id, topic, headers::json, coalesce(body, ''), withheld
				FROM unnest($1::timestamptz[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::bytea[], $8::bytea[])
					WITH ORDINALITY AS c (since, lane, reaction, id, topic, headers, body, withheld, n)
				ORDER BY n RETURNING id)
			SELECT max(id) FROM added`),
			postgres.Column(commands, func(c *owed) time.Time { return c.since }),
			postgres.Column(commands, func(c *owed) string { return t.config.Namespace.ParseAddress(c.Topic).Lane() }),
			postgres.Column(commands, func(c *owed) string { return c.reaction }),
			postgres.Column(commands, func(c *owed) string { return c.ID }),
			postgres.Column(commands, func(c *owed) string { return c.Topic }),
			postgres.Column(commands, func(c *owed) string {
				headers, _ := json.Marshal(c.Headers) // strings always encode
				return string(headers)
			}),
			postgres.Column(commands, func(c *owed) []byte { return c.Body }),
			postgres.Column(commands, func(c *owed) []byte { return c.withheld }),
		).QueryRow(scanInto(&lastID))
	})
	if err == nil {
		t.lastObligation.Store(lastID)
	}
	t.sender.notify() // a commit that failed may have happened
	return err
}
