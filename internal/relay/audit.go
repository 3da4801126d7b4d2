package relay

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	auditPage = 1000

	// auditConsumerLife is how long NATS keeps the consumer of an audit that failed.
	auditConsumerLife = time.Minute

	// auditTimeout bounds one page. It is long because a cluster that has just restarted is
	// slow to create and delete consumers, and each new try would give it one more.
	auditTimeout = 4 * requestTimeout
)

// An audit reads the headers of the whole dead-letter stream, one page in each step.
// It removes each copy that does not match an unresolved dead letter's current state,
// and at the end queues the dead letters that have no copy.
type audit struct {
	consumer jetstream.Consumer
	current  []int64 // dead letters with a good copy, at eight bytes each
	removed  int
}

// A streamCopy is one message of the dead-letter stream.
type streamCopy struct {
	deadLetter       int64
	sequence         uint64
	subject, version string
}

func (d *deadLetterPublisher) startAudit() {
	d.audit, d.audited = &audit{current: []int64{}}, time.Time{}
}

func (d *deadLetterPublisher) continueAudit(ctx context.Context) error {
	a := d.audit
	page, err := a.nextPage(ctx, d.target)
	if err != nil {
		return broker.Classify("read stream "+d.name, err)
	}
	if len(page) > 0 {
		return d.auditPage(ctx, page)
	}
	var missing int
	err = d.write(ctx, "queue missing dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`
			WITH queued AS (
				INSERT INTO settle.dead_letter_outbox (letter)
				SELECT id FROM settle.dead_letters WHERE `+unresolved+`
				EXCEPT SELECT unnest($1::bigint[]) EXCEPT SELECT letter FROM settle.dead_letter_outbox
				ORDER BY 1 RETURNING 1)
			SELECT count(*) FROM queued`), a.current).QueryRow(scanInto(&missing))
	})
	if err != nil {
		return err
	}
	if missing > 0 || a.removed > 0 {
		d.log.Warn("the dead-letter stream differed from PostgreSQL; repairing it", "stream", d.name, "missing", missing, "removed", a.removed)
		d.metrics.repairs.WithLabelValues(kindDeadLetter).Inc()
	}
	// Whatever reached the stream after the audit began shows at the next check.
	d.audit, d.audited, d.appender.last, d.counted = nil, d.target.CachedInfo().Created, lastSequence(d.target), -1
	d.checked = time.Now()
	return nil
}

// nextPage returns no copies at the end of the stream.
func (a *audit) nextPage(ctx context.Context, stream jetstream.Stream) (page []streamCopy, err error) {
	if stream.CachedInfo().State.Msgs == 0 {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, auditTimeout)
	defer cancel()
	if a.consumer == nil {
		a.consumer, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			Description: "The relay, comparing this stream with PostgreSQL",
			AckPolicy:   jetstream.AckNonePolicy, HeadersOnly: true,
			MemoryStorage: true, Replicas: 1, InactiveThreshold: auditConsumerLife,
		})
		if err != nil {
			return nil, err
		}
	}
	fetched, err := a.consumer.FetchNoWait(auditPage)
	if err != nil {
		return nil, err
	}
	for m := range fetched.Messages() {
		meta, err := m.Metadata()
		if err != nil {
			return nil, err
		}
		subject := m.Subject()
		id, _ := strconv.ParseInt(subject[strings.LastIndexByte(subject, '.')+1:], 10, 64) // no dead letter has the id 0
		page = append(page, streamCopy{id, meta.Sequence.Stream, subject, m.Headers().Get(wire.HeaderWatermillUUID)})
	}
	if err := fetched.Error(); err != nil || len(page) > 0 {
		return page, err
	}
	// Deleting the consumer also shows that the server was there to answer the fetch.
	return nil, stream.DeleteConsumer(ctx, a.consumer.CachedInfo().Name)
}

func (d *deadLetterPublisher) auditPage(ctx context.Context, page []streamCopy) error {
	versions := make(map[string]string, len(page)) // by subject
	// Under the fence, since a server that has just taken over may have lost letters.
	err := d.write(ctx, "read dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`SELECT id, code, `+unresolved+`, `+deadLetterRevision+` FROM settle.dead_letters l WHERE id = ANY ($1::bigint[])`),
			postgres.Column(page, func(c *streamCopy) int64 { return c.deadLetter }),
		).Query(func(rows pgx.Rows) error {
			var (
				l      deadLetter
				wanted bool
			)
			_, err := pgx.ForEachRow(rows, []any{&l.id, &l.code, &wanted, &l.version}, func() error {
				if wanted {
					versions[d.config.Namespace.DeadLetterSubject(subjectCode(l.code), l.id)] = l.version
				}
				return nil
			})
			return err
		})
	})
	if err != nil {
		return err
	}
	var stale []uint64
	for _, c := range page {
		if version, wanted := versions[c.subject]; wanted && version == c.version {
			d.audit.current = append(d.audit.current, c.deadLetter)
		} else {
			stale = append(stale, c.sequence)
		}
	}
	d.audit.removed += len(stale)
	return removeEach(ctx, stale, d.target.DeleteMsg)
}
