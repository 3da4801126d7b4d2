package relay

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	firstHoldDelay = 100 * time.Millisecond
	lastHoldDelay  = 5 * time.Second
	holdDoublings  = 8 // enough to get from firstHoldDelay to lastHoldDelay

	// failedRoundGap spaces out rounds in which every key is refused again.
	failedRoundGap = 250 * time.Millisecond

	maxErrorBytes     = 2048
	maxSetAsideLogged = 10 // for one batch
)

// heldRows finds the rows under the hold h. It is written so that only the
// index by hold can serve it.
const heldRows = `FROM settle.outbox o WHERE o.held AND (o.hold, o.id) >= (h.key, h.outbox_id) AND o.hold <= h.key ORDER BY o.hold, o.id`

// selectHeld reads one message of a key that was just refused, and $3 messages of any other.
var selectHeld = selectRows(`
	SELECT o.*, false AS waits FROM settle.outbox_holds h
	CROSS JOIN LATERAL (SELECT * ` + heldRows + ` LIMIT CASE WHEN h.attempts > 0 THEN 1 ELSE $3::integer END) o
	WHERE h.key = ANY ($2::text[])`)

// A holdUpdate is the outcome of an attempt at one held key.
type holdUpdate struct {
	key      string
	first    int64 // the row that the hold had at its head
	attempts int   // how often that row has been refused
	refused  *delivery
}

func newHolds(refused []*delivery) []holdUpdate {
	return postgres.Column(refused, func(p **delivery) holdUpdate { return holdUpdate{key: (*p).hold(), refused: *p} })
}

func (m *outboxPublisher) sendHeld(ctx context.Context) (progress, error) {
	due, batch, err := m.readDue(ctx)
	if err != nil || len(due) == 0 {
		return idle, err
	}
	result, err := m.deliver(ctx, slices.Concat(batch.commands, batch.messages))
	if err != nil {
		return idle, err
	}
	if err := m.recordHeld(ctx, due, result); err != nil {
		return idle, err
	}
	if len(result.sent) > 0 {
		return behind, nil
	}
	if len(due) == maxMessagesPerBatch {
		wait.Sleep(ctx, failedRoundGap, nil)
		m.holds.wake()
	}
	return idle, nil
}

func (m *outboxPublisher) readDue(ctx context.Context) (due []holdUpdate, batch rowBatch, err error) {
	err = m.read(ctx, "read held keys", func(b *pgx.Batch) {
		b.Queue(m.schema.SQL(`
			SELECT key, outbox_id, attempts FROM settle.outbox_holds WHERE retry_at <= now() ORDER BY retry_at LIMIT $1::integer`),
			maxMessagesPerBatch,
		).Query(func(rows pgx.Rows) (err error) {
			due, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (r holdUpdate, err error) {
				err = row.Scan(&r.key, &r.first, &r.attempts)
				return r, err
			})
			return err
		})
	})
	if err != nil || len(due) == 0 {
		return nil, batch, err
	}
	err = m.read(ctx, "read held messages", func(b *pgx.Batch) {
		keys := postgres.Column(due, func(r *holdUpdate) string { return r.key })
		b.Queue(m.schema.SQL(selectHeld), maxBatchBytes, keys, maxMessagesPerBatch/len(due)).Query(m.collect(&batch))
	})
	return due, batch, err
}

func (m *outboxPublisher) recordHeld(ctx context.Context, due []holdUpdate, result batchResult) error {
	refused := make(map[string]*delivery, len(result.refused))
	for _, p := range result.refused {
		refused[p.hold()] = p
	}
	for i := range due {
		due[i].refused = refused[due[i].key]
	}
	m.holding.Lock()
	defer m.holding.Unlock()
	ctx, cancel := withGrace(ctx)
	defer cancel()
	err := m.admit(ctx, "record published messages", result.commands, func(b *pgx.Batch) {
		m.takeTurn(b, "outbox_holds")
		m.queueDelete(b, true, result.sent)
		m.queueHoldUpdates(b, due)
	})
	if err == nil {
		m.report(result.refused)
	}
	return err
}

// queueHold puts fresh rows under their keys' holds, creating those that are
// missing. A row that committed late may become the head of its hold.
func (m *outboxPublisher) queueHold(b *pgx.Batch, rows []*delivery) {
	b.Queue(m.schema.SQL(`
		WITH moved AS (
			UPDATE settle.outbox SET held = true, hold = ($2::text[])[array_position($1::bigint[], id)]
			WHERE NOT held AND `+amongIDs("$1")+` RETURNING hold, id)
		INSERT INTO settle.outbox_holds AS h (key, outbox_id, attempts, error, retry_at)
		SELECT hold, min(id), 0, '', now() FROM moved GROUP BY hold
		ON CONFLICT (key) DO UPDATE SET (outbox_id, attempts, error, retry_at) = (excluded.outbox_id, 0, '', now())
		WHERE excluded.outbox_id < h.outbox_id`),
		postgres.Column(rows, func(p **delivery) int64 { return (*p).order }),
		postgres.Column(rows, func(p **delivery) string { return (*p).hold() }))
}

// queueHoldUpdates lifts the holds that have no rows left, and points the others at
// their first rows. A hold whose first row was refused backs off; any other is due now.
// A hold has an error only while its first row is the one that was refused.
func (m *outboxPublisher) queueHoldUpdates(b *pgx.Batch, updates []holdUpdate) {
	n := len(updates)
	if n == 0 {
		return
	}
	keys, reasons, digests := make([]string, n), make([]string, n), make([][]byte, n)
	refused, attempts, delays := make([]int64, n), make([]int64, n), make([]int64, n)
	for i, r := range updates {
		keys[i] = r.key
		if r.refused == nil {
			continue
		}
		digest := sha256.Sum256(r.refused.Body)
		refused[i], attempts[i], digests[i] = r.refused.order, 1, digest[:]
		reasons[i] = cmp.Or(wire.Printable(r.refused.refusal.Error(), maxErrorBytes), "no reason was given")
		if r.refused.order == r.first {
			attempts[i] += int64(r.attempts)
		}
		if errors.IsRetryable(r.refused.refusal) {
			delays[i] = holdDelay(attempts[i]).Milliseconds()
		}
	}
	// An operator's drop commits before the next statement looks at the rows, or after this transaction.
	b.Queue(m.schema.SQL(`SELECT FROM settle.outbox_holds WHERE key = ANY ($1::text[]) FOR UPDATE`), keys)
	// A body that has changed since it was read has been blanked by an erasure, and the refusal may quote the old one.
	b.Queue(m.schema.SQL(`
		WITH reviewed AS (
			SELECT r.*, (SELECT o.id `+heldRows+` LIMIT 1) AS first,
			       r.digest <> (SELECT sha256(body) FROM settle.outbox WHERE held AND id = r.refused) AS blanked
			FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::text[], $5::bigint[], $6::bytea[]) AS r (key, refused, attempts, error, delay, digest)
			CROSS JOIN LATERAL (SELECT * FROM settle.outbox_holds WHERE key = r.key LIMIT 1) h),
		lifted AS (DELETE FROM settle.outbox_holds WHERE key = ANY (ARRAY(SELECT key FROM reviewed WHERE first IS NULL)))
		UPDATE settle.outbox_holds h SET
			outbox_id = r.first,
			attempts = CASE r.first WHEN r.refused THEN r.attempts WHEN h.outbox_id THEN h.attempts ELSE 0 END,
			error = CASE r.first WHEN r.refused THEN CASE WHEN r.blanked THEN $7::text ELSE r.error END WHEN h.outbox_id THEN h.error ELSE '' END,
			retry_at = CASE r.first WHEN r.refused THEN now() + nullif(r.delay, 0) * interval '1 ms' ELSE now() END
		FROM reviewed r WHERE h.key = ANY ($1::text[]) AND h.key = r.key AND r.first IS NOT NULL`),
		keys, refused, attempts, reasons, delays, digests, engine.Erased)
}

func holdDelay(attempts int64) (delay time.Duration) {
	delays := wait.Backoff(firstHoldDelay, lastHoldDelay)
	for range min(attempts, holdDoublings) {
		delay = delays.NextBackOff()
	}
	return delay
}

// report logs refusals that have been recorded. If there are any, the caller must have locked m.holding.
func (m *outboxPublisher) report(refused []*delivery) {
	setAside := 0
	for _, p := range refused {
		retryable := errors.IsRetryable(p.refusal)
		m.metrics.refusals.WithLabelValues(string(errors.Describe(p.refusal).Class)).Inc()
		log := m.log.With("outbox_id", p.order, "topic", wire.Printable(p.Topic, maxHeaderValue), "key", wire.Printable(p.Key, maxHeaderValue),
			"error", wire.Printable(p.refusal.Error(), maxErrorBytes))
		if retryable && time.Since(m.warned) >= reminderInterval {
			m.warned = time.Now()
			log.Warn("a message was refused; its key waits, and it will be tried again", "see", "consumer outbox")
		}
		if !retryable {
			setAside++
			if setAside <= maxSetAsideLogged {
				log.Error("a message can never be published, and is set aside; its key waits",
					"next", fmt.Sprintf("consumer outbox retry %d, or consumer outbox drop %[1]d", p.order))
			}
		}
	}
	if setAside > maxSetAsideLogged {
		m.log.Error("more messages are set aside", "count", setAside-maxSetAsideLogged, "see", "consumer outbox")
	}
}
