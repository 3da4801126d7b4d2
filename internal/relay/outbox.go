package relay

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
)

const (
	maxMessagesPerBatch = 500

	// commandHoldPrefix and a key name the hold of that key's commands, which keep their
	// order apart from its other messages. A migration has this text too.
	commandHoldPrefix = "commands to "

	// passCommandsAfter is how long the commands in the outbox wait for a batch of other messages.
	passCommandsAfter = 200 * time.Millisecond
)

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

// freshRows reads $3 of the fresh rows from the id $2 on that meet a condition. The topics of commands start with $4.
func freshRows(condition string) string {
	return selectRows(`
		SELECT *, coalesce((
			SELECT true FROM settle.outbox_holds h
			WHERE h.key = CASE WHEN starts_with(o.topic, $4::text) THEN '` + commandHoldPrefix + `' || o.key ELSE o.key END), false) AS waits
		FROM settle.outbox o WHERE NOT held AND id >= $2::bigint AND ` + condition + ` ORDER BY id LIMIT $3::integer`)
}

var selectFresh, selectFreshCommands = freshRows(`true`), freshRows(`starts_with(topic, $4::text)`)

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
	commands, messages []*delivery
	lastID             int64
	full               bool // maxBatchBytes was reached
}

func (m *outboxPublisher) commandPrefix() string { return string(m.config.Namespace) + ".cmd." }

// sendFresh sends a batch, its commands first, since they need no broker.
func (m *outboxPublisher) sendFresh(ctx context.Context) (progress, error) {
	next, messages, err := m.takeFresh(ctx, selectFresh)
	if err != nil || len(messages) == 0 {
		return next, err
	}
	stop := m.passCommands(ctx)
	result, err := m.deliver(ctx, messages)
	passErr := stop()
	if err == nil {
		err = m.recordFresh(ctx, result)
	}
	if result.untried {
		next = behind
	}
	return next, cmp.Or(err, passErr)
}

// takeFresh reads a batch and sends its commands. It returns the other messages.
func (m *outboxPublisher) takeFresh(ctx context.Context, query string) (progress, []*delivery, error) {
	var batch rowBatch
	err := m.read(ctx, "read the outbox", func(b *pgx.Batch) {
		b.Queue(m.schema.SQL(query), maxBatchBytes, m.messageWatermark.get(), maxMessagesPerBatch, m.commandPrefix()).Query(m.collect(&batch))
	})
	count := len(batch.commands) + len(batch.messages)
	if err != nil || count == 0 {
		return idle, nil, err
	}
	m.messageWatermark.saw(batch.lastID)
	var result batchResult
	if len(batch.commands) > 0 {
		result, err = m.deliver(ctx, batch.commands)
		if err == nil {
			err = m.recordFresh(ctx, result)
		}
	}
	return progressAfter(count, batch.full || count == maxMessagesPerBatch || result.untried), batch.messages, err
}

// passCommands sends fresh commands until stop is called, so that a slow publisher holds none up.
func (m *outboxPublisher) passCommands(ctx context.Context) (stop func() error) {
	passing, cancel := context.WithCancel(ctx)
	var group errgroup.Group
	group.Go(func() (err error) {
		for next := idle; err == nil; next, _, err = m.takeFresh(ctx, selectFreshCommands) {
			if next != behind {
				wait.Sleep(passing, passCommandsAfter, nil)
			}
			if passing.Err() != nil {
				break
			}
		}
		return err
	})
	return func() error { cancel(); return group.Wait() }
}

func (m *outboxPublisher) recordFresh(ctx context.Context, result batchResult) error {
	if len(result.blocked) > 0 {
		m.holding.Lock()
		defer m.holding.Unlock()
	}
	ctx, cancel := withGrace(ctx)
	defer cancel()
	err := m.admit(ctx, "record published messages", result.commands, func(b *pgx.Batch) {
		m.queueDelete(b, false, result.sent)
		if len(result.blocked) > 0 {
			m.takeTurn(b, "outbox_holds")
			m.queueHold(b, result.blocked)
			m.queueHoldUpdates(b, newHolds(result.refused))
		}
	})
	if err == nil {
		m.report(result.refused)
	}
	return err
}

// A batchResult is what became of a batch.
type batchResult struct {
	sent     []int64
	commands []owed      // those of sent that are to become obligations
	refused  []*delivery // the first refused delivery of each key
	blocked  []*delivery // the refused deliveries, the later ones of their keys, and those that wait
	untried  bool        // time ran out before some deliveries were tried
}

// deliver publishes a batch. It returns an error if there is nothing to
// record because a server is away, which is no key's fault.
func (m *outboxPublisher) deliver(ctx context.Context, deliveries []*delivery) (batchResult, error) {
	var d batchResult
	if err := m.connected(); err != nil {
		return d, err
	}
	if slices.ContainsFunc(deliveries, func(p *delivery) bool { return p.publish != nil }) {
		if err := m.confirm(ctx); err != nil {
			return d, err
		}
	}
	dispatch(ctx, slices.DeleteFunc(slices.Clone(deliveries), func(p *delivery) bool { return p.waits }))
	outage := m.connected()
	stopped := map[string]bool{} // by hold: true if it was refused, false if it was only cut short
	for _, p := range deliveries {
		refused, stop := stopped[p.hold()]
		switch {
		case p.sent:
			d.sent = append(d.sent, p.order)
			if p.publish == nil {
				d.commands = append(d.commands, owed{Message: p.Message, since: p.created})
			}
		case refused, p.waits:
			d.blocked = append(d.blocked, p)
		case !stop && p.refusal != nil && outage == nil:
			stopped[p.hold()] = true
			d.refused, d.blocked = append(d.refused, p), append(d.blocked, p)
		default:
			stopped[p.hold()], d.untried = false, true
		}
	}
	m.metrics.messages.Add(float64(len(d.sent) - len(d.commands)))
	if len(d.sent) == 0 {
		return d, outage
	}
	return d, nil
}

// amongIDs is the condition that an outbox row's id is in an array. The id is second in the primary
// key, so without the bounds a plan that was made for an empty table would walk the whole outbox.
func amongIDs(array string) string {
	return fmt.Sprintf(`id = ANY (%[1]s::bigint[])
		AND id BETWEEN (SELECT min(i) FROM unnest(%[1]s::bigint[]) i) AND (SELECT max(i) FROM unnest(%[1]s::bigint[]) i)`, array)
}

func (m *outboxPublisher) queueDelete(b *pgx.Batch, held bool, ids []int64) {
	if len(ids) > 0 {
		b.Queue(m.schema.SQL(`DELETE FROM settle.outbox WHERE held = $1::boolean AND `+amongIDs("$2")), held, ids)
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
			p := &delivery{order: batch.lastID, created: created, Message: row, waits: waits, command: strings.HasPrefix(row.Topic, m.commandPrefix())}
			if !waits {
				p.refusal = m.prepare(p, headers)
			}
			if p.command {
				batch.commands = append(batch.commands, p)
			} else {
				batch.messages = append(batch.messages, p)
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
	maxPayload := math.MaxInt
	if p.command && m.conn != nil {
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
	if p.command && !identified {
		p.Headers[wire.HeaderCommandID] = p.ID
	}
	if m.external != nil && (m.conn == nil || !strings.HasPrefix(p.Topic, string(namespace)+".")) {
		p.publish = m.external
		return nil
	}
	if p.command {
		return nil
	}
	// JetStream should drop a repeat of this row, but not another row with the same id.
	p.publish, p.Headers[wire.HeaderMsgID] = m.publishToStream, fmt.Sprintf("%s@%d.%d", p.ID, p.created.UnixMicro(), p.order)
	return nil
}
