package outgoing

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

const insertNow = `
	INSERT INTO settle.outbox (message_id, topic, key, headers, body)
	SELECT id, topic, key, headers::json, coalesce(body, '')
	FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::bytea[])
		WITH ORDINALITY AS m (id, topic, key, headers, body, n)
	ORDER BY n`

const insertLater = `
	INSERT INTO settle.outbox_schedule (due_at, timer, message_id, topic, key, headers, body)
	SELECT greatest(at, (SELECT clock_timestamp())), nullif(timer, ''), id, topic, key, headers::json, coalesce(body, '')
	FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::bytea[], $6::timestamptz[], $7::text[])
		WITH ORDINALITY AS m (id, topic, key, headers, body, at, timer, n)
	ORDER BY at, n
	ON CONFLICT (timer) DO UPDATE SET (id, due_at, message_id, topic, key, headers, body) =
		(excluded.id, excluded.due_at, excluded.message_id, excluded.topic, excluded.key, excluded.headers, excluded.body)`

const withdraw = `DELETE FROM settle.outbox_schedule WHERE timer = ANY ($1::text[])`

// Queue adds to b at most three statements, which enqueue the messages in slice
// order and return no rows. Each message must have passed [Check].
func Queue(b *pgx.Batch, schema postgres.Schema, messages []Message) {
	// Nobody can see a timer between two operations of one transaction, so only
	// the last one counts.
	last := map[string]int{}
	for i, m := range messages {
		if m.Timer != "" {
			last[m.Timer] = i
		}
	}
	var (
		now, later        columns
		times             []time.Time
		timers, withdrawn []string
	)
	for i, m := range messages {
		switch {
		case m.Timer != "" && last[m.Timer] != i:
		case m.Cancel:
			withdrawn = append(withdrawn, m.Timer)
		case m.At.IsZero():
			now.add(m)
			if m.Timer != "" {
				withdrawn = append(withdrawn, m.Timer)
			}
		default:
			later.add(m)
			times, timers = append(times, m.At), append(timers, m.Timer)
		}
	}
	if len(withdrawn) > 0 {
		b.Queue(schema.SQL(withdraw), withdrawn)
	}
	if len(now.ids) > 0 {
		b.Queue(schema.SQL(insertNow), now.ids, now.topics, now.keys, now.headers, now.bodies)
	}
	if len(later.ids) > 0 {
		b.Queue(schema.SQL(insertLater), later.ids, later.topics, later.keys, later.headers, later.bodies, times, timers)
	}
}

type columns struct {
	ids, topics, keys, headers []string
	bodies                     [][]byte
}

func (c *columns) add(m Message) {
	if m.ID == "" {
		m.ID = uuid.NewString()
	}
	headers := []byte("{}")
	if len(m.Headers) > 0 {
		headers, _ = json.Marshal(m.Headers) // strings always encode
	}
	c.ids = append(c.ids, m.ID)
	c.topics = append(c.topics, m.Topic)
	c.keys = append(c.keys, cmp.Or(m.Key, m.Topic))
	c.headers = append(c.headers, string(headers))
	c.bodies = append(c.bodies, m.Body)
}
