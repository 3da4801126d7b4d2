package relay

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	maxLettersPerBatch = 500
	maxRemovalsAtOnce  = 16

	// lastRecountGap is how far audits are spaced out if they never make the
	// counts agree, as when the stream has a limit that drops letters.
	lastRecountGap = 10 * time.Minute
)

const unresolved = `status IN ('open', 'redriving')`

// A deadLetterLane makes the dead-letter stream hold exactly the unresolved
// letters. It applies the changes that triggers have queued. Whenever the
// stream is not as this lane left it, whether through a loss, an operator or a
// thawed relay, it audits all of it.
type deadLetterLane struct {
	*term
	name  string // of the stream
	chain chain

	target  jetstream.Stream // as of the last check
	checked time.Time        // zero after a failure
	audit   *audit           // in progress
	audited time.Time        // when the stream that was last audited was created

	counted   int64 // messages in the stream when it last agreed with PostgreSQL; -1 after a change
	recounts  *backoff.ExponentialBackOff
	recountAt time.Time
}

func newDeadLetterLane(t *term) *deadLetterLane {
	return &deadLetterLane{
		term: t, name: t.config.Namespace.DeadLetterStream(), chain: chain{conn: t.conn},
		recounts: newBackOff(t.config.CheckInterval, lastRecountGap),
	}
}

func (d *deadLetterLane) close(context.Context) { _ = d.chain.Close() }

func (d *deadLetterLane) step(ctx context.Context) (next pace, err error) {
	switch {
	case !d.reconciled.Load():
		// An audit against a restored database would destroy the only copies of what that has lost.
	case d.audit != nil:
		next, err = behind, d.continueAudit(ctx)
	case time.Since(d.checked) >= d.config.CheckInterval:
		if err = d.check(ctx); d.target != nil {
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

// check starts an audit unless the stream is as this lane left it.
func (d *deadLetterLane) check(ctx context.Context) (err error) {
	d.target, err = d.stream(ctx, d.name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		// A service that has no dead letters needs no stream for them.
		if letters, _, countErr := d.count(ctx); countErr != nil || letters == 0 {
			return countErr
		}
	}
	if err != nil {
		return err
	}
	d.checked = time.Now()
	info := d.target.CachedInfo()
	if !info.Created.Equal(d.audited) || lastSequence(d.target) != d.chain.last {
		d.startAudit()
		return nil
	}
	stored := int64(info.State.Msgs)
	if stored == d.counted || time.Now().Before(d.recountAt) {
		return nil
	}
	switch letters, queued, err := d.count(ctx); {
	case err != nil || queued:
		return err
	case letters == stored:
		d.counted = stored
		d.recounts.Reset()
	default:
		d.recountAt = time.Now().Add(d.recounts.NextBackOff())
		d.startAudit()
	}
	return nil
}

// count returns the number of unresolved letters, and whether changes were queued at that instant.
func (d *deadLetterLane) count(ctx context.Context) (letters int64, queued bool, err error) {
	err = d.read(ctx, "count dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`
			SELECT count(*), (SELECT min(id) FROM settle.dead_letter_outbox WHERE id >= $1::bigint) IS NOT NULL
			FROM settle.dead_letters WHERE `+unresolved), d.letterFloor.get(),
		).QueryRow(scanInto(&letters, &queued))
	})
	return letters, queued, err
}

// sync applies one batch of queued changes.
func (d *deadLetterLane) sync(ctx context.Context) (pace, error) {
	room := d.conn.MaxPayload()
	if limit := int64(d.target.CachedInfo().Config.MaxMsgSize); limit > 0 {
		room = min(room, limit)
	}
	changes, full, err := d.readChanges(ctx, room)
	if err != nil || len(changes) == 0 {
		return idle, err
	}
	var (
		ids       []int64
		messages  []*message.Message
		published = map[int64]bool{}
		obsolete  []string
	)
	for _, c := range changes {
		ids = append(ids, c.id)
		if c.unresolved && !published[c.letter.id] {
			published[c.letter.id] = true
			messages = append(messages, c.letter.toMessage(ctx, d.config.Namespace, int(room)))
		}
		if c.oldCode != nil && (!c.unresolved || subjectCode(*c.oldCode) != subjectCode(c.letter.code)) {
			obsolete = append(obsolete, d.config.Namespace.DeadLetterSubject(subjectCode(*c.oldCode), c.letter.id))
		}
	}
	d.counted = -1
	if err := d.chain.Publish(d.name, messages...); err != nil {
		return idle, err
	}
	d.metrics.deadLetters.Add(float64(len(messages)))
	if err := d.purge(ctx, obsolete); err != nil {
		return idle, err
	}
	d.letterFloor.saw(ids[len(ids)-1])
	return paceAfter(len(ids), full), d.write(ctx, "record published dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`DELETE FROM settle.dead_letter_outbox WHERE id = ANY ($1::bigint[])`), ids)
	})
}

// purge removes the subjects' messages. The bound on the sequence keeps a thawed
// relay from removing what its successor has published.
func (d *deadLetterLane) purge(ctx context.Context, subjects []string) error {
	if d.chain.last == 0 {
		return nil // there is nothing to remove, and older servers take a bound of 1 for none
	}
	bound := jetstream.WithPurgeSequence(uint64(d.chain.last) + 1)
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
	return broker.Classify("remove a dead letter from its stream", group.Wait())
}
