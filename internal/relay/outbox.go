package relay

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
)

const maxMessagesPerBatch = 500

// selectRows reads the outbox rows that a query finds, in id order, as far as
// they fit in $1 bytes. The query adds the column waits; a row for which that
// is true comes without its content.
func selectRows(query string) string {
	return `
		SELECT id, key, waits, created_at, message_id, topic,
		       CASE WHEN NOT waits THEN headers END, CASE WHEN NOT waits THEN body END, through >= $1::bigint
		FROM (
			SELECT *, sum(size) OVER (ORDER BY id) AS through
			FROM (SELECT *, CASE WHEN waits THEN 0 ELSE octet_length(body) + octet_length(headers::text) END AS size
			      FROM (` + query + `) found) sized
		) counted WHERE through - size < $1::bigint ORDER BY id`
}

var selectFresh = selectRows(`
	SELECT *, coalesce((SELECT true FROM settle.outbox_holds h WHERE h.key = o.key), false) AS waits
	FROM settle.outbox o WHERE NOT held AND id >= $2::bigint ORDER BY id LIMIT $3::integer`)

// An outboxPublisher publishes the table outbox, with two workers. The messages
// worker takes fresh rows. Once a key is refused, the holds worker takes over
// that key until it has no rows left.
type outboxPublisher struct {
	*term

	// holding makes the two workers take turns at outbox_holds, so that a hold is never
	// lifted while a row is being put under it.
	holding sync.Mutex
	warned  time.Time // guarded by holding
}

// A rowBatch is what selectRows found.
type rowBatch struct {
	deliveries []*delivery
	waiting    []*delivery // rows whose key is held; they have no headers or body
	lastID     int64
	full       bool // maxBatchBytes was reached
}

func (m *outboxPublisher) sendFresh(ctx context.Context) (progress, error) {
	var batch rowBatch
	err := m.read(ctx, "read the outbox", func(b *pgx.Batch) {
		b.Queue(m.schema.SQL(selectFresh), maxBatchBytes, m.messageWatermark.get(), maxMessagesPerBatch).Query(m.collect(&batch))
	})
	count := len(batch.deliveries) + len(batch.waiting)
	if err != nil || count == 0 {
		return idle, err
	}
	m.messageWatermark.saw(batch.lastID)
	result, err := m.deliver(ctx, batch.deliveries)
	if err != nil {
		return idle, err
	}
	toHold := slices.Concat(batch.waiting, result.blocked)
	if len(toHold) > 0 {
		m.holding.Lock()
		defer m.holding.Unlock()
	}
	ctx, cancel := withGrace(ctx)
	defer cancel()
	err = m.admit(ctx, "record published messages", result.commands, func(b *pgx.Batch) {
		m.queueDelete(b, false, result.sent)
		if len(toHold) > 0 {
			m.takeTurn(b, "outbox_holds")
			m.queueHold(b, toHold)
			m.queueHoldUpdates(b, newHolds(result.refused))
		}
	})
	if err != nil {
		return idle, err
	}
	m.report(result.refused)
	return progressAfter(count, batch.full || count == maxMessagesPerBatch || result.untried), nil
}

// A batchResult is what became of a batch.
type batchResult struct {
	sent     []int64
	commands []owed      // those of sent that are to become obligations
	refused  []*delivery // the first refused delivery of each key
	blocked  []*delivery // the refused deliveries, and the later ones of their keys
	untried  bool        // time ran out before some deliveries were tried
}

// deliver publishes a batch. It returns an error if there is nothing to
// record because NATS is away, which is no key's fault.
func (m *outboxPublisher) deliver(ctx context.Context, deliveries []*delivery) (batchResult, error) {
	var d batchResult
	if err := m.connected(); err != nil {
		return d, err
	}
	dispatch(ctx, deliveries)
	outage := m.connected()
	stopped := map[string]bool{} // by key: true if it was refused, false if it was only cut short
	for _, p := range deliveries {
		refused, stop := stopped[p.Key]
		switch {
		case p.sent:
			d.sent = append(d.sent, p.order)
			if p.publish == nil {
				d.commands = append(d.commands, owed{Message: p.Message, since: p.created})
			}
		case refused:
			d.blocked = append(d.blocked, p)
		case !stop && p.refusal != nil && outage == nil:
			stopped[p.Key] = true
			d.refused, d.blocked = append(d.refused, p), append(d.blocked, p)
		default:
			stopped[p.Key], d.untried = false, true
		}
	}
	m.metrics.messages.Add(float64(len(d.sent) - len(d.commands)))
	if len(d.sent) == 0 {
		return d, outage
	}
	return d, nil
}

func (m *outboxPublisher) queueDelete(b *pgx.Batch, held bool, ids []int64) {
	if len(ids) > 0 {
		b.Queue(m.schema.SQL(`DELETE FROM settle.outbox WHERE held = $1::boolean AND id = ANY ($2::bigint[])`), held, ids)
	}
}

func (m *outboxPublisher) collect(batch *rowBatch) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		var (
			row     outgoing.Message
			waits   bool
			created time.Time
			headers []byte
		)
		targets := []any{&batch.lastID, &row.Key, &waits, &created, &row.ID, &row.Topic, &headers, &row.Body, &batch.full}
		_, err := pgx.ForEachRow(rows, targets, func() error {
			p := &delivery{order: batch.lastID, created: created, Message: row}
			if waits {
				batch.waiting = append(batch.waiting, p)
			} else {
				p.refusal = m.prepare(p, headers)
				batch.deliveries = append(batch.deliveries, p)
			}
			return nil
		})
		return err
	}
}

// prepare gives p its headers and its destination. It checks the row again, since
// anyone may have written it, and some subjects make NATS hang up.
func (m *outboxPublisher) prepare(p *delivery, headers []byte) error {
	if err := json.Unmarshal(headers, &p.Headers); err != nil {
		return errors.Transport(errors.Permanent, "read headers", err)
	}
	namespace := m.config.Namespace
	isCommand, maxPayload := strings.HasPrefix(p.Topic, string(namespace)+".cmd."), math.MaxInt
	if isCommand && m.conn != nil {
		maxPayload = int(m.conn.MaxPayload()) // only the outbox can set a message aside
	}
	if err := outgoing.Check(namespace, p.Message, maxPayload); err != nil {
		return err
	}
	given, identified := p.Headers, false
	p.Headers = make(map[string]string, len(given)+2)
	for name, value := range given {
		// Nats-* headers instruct the server, and Nats-Expected-Last-Msg-Id can stop a stream for good.
		if !strings.HasPrefix(strings.ToLower(name), "nats-") {
			p.Headers[name] = value
		}
		identified = identified || strings.EqualFold(name, wire.HeaderCommandID)
	}
	if isCommand && !identified {
		p.Headers[wire.HeaderCommandID] = p.ID
	}
	if m.external != nil && (m.conn == nil || !strings.HasPrefix(p.Topic, string(namespace)+".")) {
		p.publish = m.external
		return nil
	}
	if isCommand {
		return nil
	}
	// JetStream should drop a repeat of this row, but not another row with the same id.
	p.publish, p.Headers[wire.HeaderMsgID] = m.publishToStream, fmt.Sprintf("%s@%d.%d", p.ID, p.created.UnixMicro(), p.order)
	return nil
}
