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

	"github.com/ThreeDotsLabs/watermill/message"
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

// messageLanes publish the table outbox. One lane takes fresh rows, and hands
// a key that is refused to the other, until that has emptied it.
type messageLanes struct {
	*term

	// holding makes the two take turns at outbox_holds, so that a hold is never
	// lifted while a row is being put under it.
	holding sync.Mutex
	warned  time.Time // guarded by holding
}

func newMessageLanes(t *term) *messageLanes { return &messageLanes{term: t} }

// A rowBatch is what selectRows found.
type rowBatch struct {
	parcels []*parcel
	waiting []*parcel // rows whose key is held; they have only an id and a key
	lastID  int64
	full    bool // of bytes
}

func (m *messageLanes) sendFresh(ctx context.Context) (pace, error) {
	var batch rowBatch
	err := m.read(ctx, "read the outbox", func(b *pgx.Batch) {
		b.Queue(m.schema.SQL(selectFresh), maxBatchBytes, m.messageFloor.get(), maxMessagesPerBatch).Query(m.collect(&batch))
	})
	count := len(batch.parcels) + len(batch.waiting)
	if err != nil || count == 0 {
		return idle, err
	}
	m.messageFloor.saw(batch.lastID)
	result, err := m.deliver(ctx, batch.parcels)
	if err != nil {
		return idle, err
	}
	toHold := slices.Concat(batch.waiting, result.blocked)
	if len(toHold) > 0 {
		m.holding.Lock()
		defer m.holding.Unlock()
	}
	ctx, cancel := lingering(ctx)
	defer cancel()
	err = m.write(ctx, "record published messages", func(b *pgx.Batch) {
		m.queueDelete(b, false, result.sent)
		if len(toHold) > 0 {
			m.takeTurn(b, "outbox_holds")
			m.queueHold(b, toHold)
			m.queueReview(b, firstRefusals(result.refused))
		}
	})
	if err != nil {
		return idle, err
	}
	m.report(result.refused)
	return paceAfter(count, batch.full || count == maxMessagesPerBatch || result.untried), nil
}

// A delivery is what became of a batch.
type delivery struct {
	sent    []int64
	refused []*parcel // the first of each key that has one
	blocked []*parcel // those, and the later ones of their keys
	untried bool      // time ran out for others
}

// deliver publishes the parcels. It returns an error if there is nothing to
// record because NATS is away, which is no key's fault.
func (m *messageLanes) deliver(ctx context.Context, parcels []*parcel) (delivery, error) {
	var d delivery
	if err := m.connected(); err != nil {
		return d, err
	}
	dispatch(ctx, parcels)
	outage := m.connected()
	stopped := map[string]bool{} // by key: true if it was refused, false if it was only cut short
	for _, p := range parcels {
		refused, stop := stopped[p.key]
		switch {
		case p.sent:
			d.sent = append(d.sent, p.id)
		case refused:
			d.blocked = append(d.blocked, p)
		case !stop && p.refusal != nil && outage == nil:
			stopped[p.key] = true
			d.refused, d.blocked = append(d.refused, p), append(d.blocked, p)
		default:
			stopped[p.key], d.untried = false, true
		}
	}
	m.metrics.messages.Add(float64(len(d.sent)))
	if len(d.sent) == 0 {
		return d, outage
	}
	return d, nil
}

func (m *messageLanes) queueDelete(b *pgx.Batch, held bool, ids []int64) {
	if len(ids) > 0 {
		b.Queue(m.schema.SQL(`DELETE FROM settle.outbox WHERE held = $1::boolean AND id = ANY ($2::bigint[])`), held, ids)
	}
}

func (m *messageLanes) collect(batch *rowBatch) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		var (
			row     outgoing.Message
			waits   bool
			created time.Time
			headers []byte
		)
		targets := []any{&batch.lastID, &row.Key, &waits, &created, &row.ID, &row.Topic, &headers, &row.Body, &batch.full}
		_, err := pgx.ForEachRow(rows, targets, func() error {
			p := &parcel{id: batch.lastID, key: row.Key, topic: row.Topic}
			if waits {
				batch.waiting = append(batch.waiting, p)
			} else {
				p.refusal = m.pack(p, row, headers, created)
				batch.parcels = append(batch.parcels, p)
			}
			return nil
		})
		return err
	}
}

// pack gives p its message and its destination. It checks the row again, since
// anyone may have written it, and some subjects make NATS hang up.
func (m *messageLanes) pack(p *parcel, row outgoing.Message, headers []byte, created time.Time) error {
	if err := json.Unmarshal(headers, &row.Headers); err != nil {
		return errors.Transport(errors.Permanent, "read headers", err)
	}
	namespace := m.config.Namespace
	if err := outgoing.Check(namespace, row, math.MaxInt); err != nil {
		return err
	}
	p.message = message.NewMessage(row.ID, row.Body)
	metadata, identified := p.message.Metadata, false
	for name, value := range row.Headers {
		// These are orders to the server, and one of them can wedge a stream.
		if len(name) < len("Nats-") || !strings.EqualFold(name[:len("Nats-")], "Nats-") {
			metadata[name] = value
		}
		identified = identified || strings.EqualFold(name, wire.HeaderCommandID)
	}
	if !identified && strings.HasPrefix(p.topic, string(namespace)+".cmd.") {
		metadata[wire.HeaderCommandID] = row.ID
	}
	if m.foreign != nil && (m.conn == nil || !strings.HasPrefix(p.topic, string(namespace)+".")) {
		p.via, metadata[KeyMetadata] = m.foreign, p.key
		return nil
	}
	// JetStream should drop a repeat of this row, but not another row with the same id.
	p.via, metadata[wire.HeaderMsgID] = streamPublisher{m.js}, fmt.Sprintf("%s@%d.%d", row.ID, created.UnixMicro(), p.id)
	return nil
}
