package relay

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	maxDeadLettersPerBatch = 500
	maxRemovalsAtOnce      = 16

	// lastRecountGap is how far audits are spaced out if they never make the
	// counts agree, as when the stream has a limit that drops dead letters.
	lastRecountGap = 10 * time.Minute
)

const unresolved = `status IN ('open', 'redriving')`

// A deadLetterPublisher makes the dead-letter stream hold exactly the unresolved
// dead letters. It applies the changes that triggers have queued. Whenever the
// stream is not as this worker left it, whether through a loss, an operator or a
// former relay, it audits the whole stream.
type deadLetterPublisher struct {
	*term
	name     string // of the stream
	appender appender

	epochsChecked bool // a lost lease shows a restore that has lost no published event

	target  jetstream.Stream // as of the last check
	checked time.Time        // zero after a failure
	audit   *audit           // in progress
	audited time.Time        // when the stream that was last audited was created

	counted   int64 // messages in the stream when it last agreed with PostgreSQL; -1 after a change
	recounts  *backoff.ExponentialBackOff
	recountAt time.Time
}

func newDeadLetterPublisher(t *term) *deadLetterPublisher {
	return &deadLetterPublisher{
		term: t, name: t.config.Namespace.DeadLetterStream(), appender: appender{conn: t.conn},
		recounts: wait.Backoff(t.config.CheckInterval, lastRecountGap),
	}
}

func (d *deadLetterPublisher) step(ctx context.Context) (next progress, err error) {
	switch {
	case !d.reconciled.Load():
		// An audit against a restored database would destroy the only copies of the rows that the restore lost.
	case !d.epochsChecked:
		err = CheckEpochs(ctx, d.pool, d.js, d.config.Namespace)
		next, d.epochsChecked = behind, err == nil
	case d.audit != nil:
		next, err = behind, d.continueAudit(ctx)
	case time.Since(d.checked) >= d.config.CheckInterval:
		err = d.check(ctx)
		if d.target != nil {
			d.deadLetters.wake()
		}
	default:
		next, err = d.sync(ctx)
	}
	if err != nil {
		d.checked, d.audit = time.Time{}, nil
	}
	return next, err
}

// check starts an audit unless the stream is as this worker left it.
func (d *deadLetterPublisher) check(ctx context.Context) (err error) {
	d.target, err = d.stream(ctx, d.name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		// A service that has no dead letters needs no stream for them.
		if count, _, countErr := d.count(ctx); countErr != nil || count == 0 {
			return countErr
		}
	}
	if err != nil {
		return err
	}
	d.checked = time.Now()
	info := d.target.CachedInfo()
	if !info.Created.Equal(d.audited) || lastSequence(d.target) != d.appender.last {
		d.startAudit()
		return nil
	}
	stored := int64(info.State.Msgs)
	if stored == d.counted || time.Now().Before(d.recountAt) {
		return nil
	}
	switch count, queued, err := d.count(ctx); {
	case err != nil || queued:
		return err
	case count == stored:
		d.counted = stored
		d.recounts.Reset()
	default:
		d.recountAt = time.Now().Add(d.recounts.NextBackOff())
		d.startAudit()
	}
	return nil
}

// count returns the number of unresolved dead letters, unless changes were queued at that instant.
func (d *deadLetterPublisher) count(ctx context.Context) (count int64, queued bool, err error) {
	err = d.read(ctx, "count dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`
			SELECT (SELECT count(*) FROM settle.dead_letters WHERE `+unresolved+` AND NOT queued), queued
			FROM (SELECT (SELECT id FROM settle.dead_letter_outbox WHERE id >= $1::bigint ORDER BY 1 LIMIT 1) IS NOT NULL) q (queued)`), d.deadLetterWatermark.get(),
		).QueryRow(scanInto(&count, &queued))
	})
	return count, queued, err
}

// sync applies one batch of queued changes.
func (d *deadLetterPublisher) sync(ctx context.Context) (progress, error) {
	room := d.conn.MaxPayload()
	if limit := int64(d.target.CachedInfo().Config.MaxMsgSize); limit > 0 {
		room = min(room, limit)
	}
	changes, full, err := d.readChanges(ctx, room)
	if err != nil || len(changes) == 0 {
		return idle, err
	}
	if err := d.confirm(ctx); err != nil {
		return idle, err
	}
	var (
		ids       []int64
		messages  []Message
		published = map[int64]bool{}
		obsolete  []string
	)
	for _, c := range changes {
		ids = append(ids, c.id)
		if c.unresolved && !published[c.deadLetter.id] {
			published[c.deadLetter.id] = true
			messages = append(messages, c.deadLetter.toMessage(d.config.Namespace, int(room)))
		}
		if c.oldCode != nil && (!c.unresolved || subjectCode(*c.oldCode) != subjectCode(c.deadLetter.code)) {
			obsolete = append(obsolete, d.config.Namespace.DeadLetterSubject(subjectCode(*c.oldCode), c.deadLetter.id))
		}
	}
	d.counted = -1
	if err := d.appender.publish(ctx, d.name, len(messages), func(i int) Message { return messages[i] }); err != nil {
		return idle, err
	}
	d.metrics.deadLetters.Add(float64(len(messages)))
	if err := d.purge(ctx, obsolete); err != nil {
		return idle, err
	}
	d.deadLetterWatermark.saw(ids[len(ids)-1])
	return progressAfter(len(ids), full), d.write(ctx, "record published dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`DELETE FROM settle.dead_letter_outbox WHERE id = ANY ($1::bigint[])`), ids)
	})
}

// purge removes the subjects' messages. The bound on the sequence keeps a former
// relay from removing what its successor has published.
func (d *deadLetterPublisher) purge(ctx context.Context, subjects []string) error {
	if d.appender.last == 0 {
		return nil // there is nothing to remove, and older servers take a bound of 1 for none
	}
	bound := jetstream.WithPurgeSequence(uint64(d.appender.last) + 1)
	return removeEach(ctx, subjects, func(ctx context.Context, subject string) error {
		return d.target.Purge(ctx, jetstream.WithPurgeSubject(subject), bound)
	})
}

func removeEach[T any](ctx context.Context, copies []T, remove func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxRemovalsAtOnce)
	for _, c := range copies {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			return remove(ctx, c)
		})
	}
	return broker.Classify("remove a message from its stream", group.Wait())
}
