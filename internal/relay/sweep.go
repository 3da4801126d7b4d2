package relay

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	sweepPage      = 500
	maxReadsAtOnce = 32
)

// A sweep goes round the obligations that were sent, and asks NATS whether it still
// has each. It takes one page at each check of the stream, and after a sign of loss
// goes through them all at once. Only what is really gone is sent again, so a command
// may wait for any time, through any number of reconnects, and be stored once.
type sweep struct {
	*term
	after  int64 // the id that the next page follows
	urgent bool  // this pass follows a sign of loss

	info    *jetstream.StreamInfo // of the stream, at the latest look that found it
	highest int64                 // the highest sequence that the stream is known to have given out
	leader  string                // of the stream, on a cluster
	missing error                 // the stream does not exist
}

// A sent is an obligation as the sweep reads it.
type sent struct {
	obligation.Ref
	sequence int64 // 0 if none was recorded
	lost     bool
}

// sawSequence notes where a command has just been stored. A stream that gives a
// sequence out again has lost the message that had it.
func (s *sweep) sawSequence(sequence int64) {
	if sequence <= s.highest {
		s.doubt.Store(true)
	}
	s.highest = sequence
}

func (s *sweep) lookAtStream(ctx context.Context) error {
	stream, err := s.stream(ctx, s.config.Namespace.CommandStream())
	s.missing = nil
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		s.missing = err // no failure, unless something is owed
		return nil
	}
	if err != nil {
		return err
	}
	if cluster := stream.CachedInfo().Cluster; cluster != nil && cluster.Leader != s.leader {
		s.leader = cluster.Leader
		s.doubt.Store(true)
	}
	s.info, s.highest = stream.CachedInfo(), lastSequence(stream)
	return nil
}

// nextPage checks one page of the obligations up to the sender's cursor. It returns
// the cursor, moved back before any that has to be sent again.
func (s *sweep) nextPage(ctx context.Context, cursor int64) (int64, error) {
	if !s.urgent && s.doubt.Swap(false) {
		s.after, s.urgent = 0, true
	}
	var page []sent
	err := s.read(ctx, "read the obligations", func(b *pgx.Batch) {
		b.Queue(s.schema.SQL(`
			SELECT id, nonce, coalesce(sequence, 0) FROM settle.obligations WHERE id > $1::bigint ORDER BY id LIMIT $2::integer`), s.after, sweepPage,
		).Query(func(rows pgx.Rows) (err error) {
			page, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (o sent, err error) {
				err = row.Scan(&o.ID, &o.Nonce, &o.sequence)
				return o, err
			})
			return err
		})
	})
	if err == nil && len(page) > 0 {
		err = s.findLost(ctx, page)
	}
	if err != nil {
		return cursor, err
	}
	var lost []sent
	for _, o := range page {
		if o.lost {
			lost = append(lost, o)
		}
		if o.lost || o.sequence == 0 {
			cursor = min(cursor, o.ID-1)
		}
	}
	if err := s.markUnsent(ctx, lost); err != nil {
		return cursor, err
	}
	if len(page) < sweepPage {
		s.after, s.urgent = 0, false
	} else {
		s.after = page[len(page)-1].ID
	}
	return cursor, nil
}

func (s *sweep) findLost(ctx context.Context, page []sent) error {
	if s.missing != nil {
		return s.missing
	}
	name := s.config.Namespace.CommandStream()
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(maxReadsAtOnce)
	for i := range page {
		o := &page[i]
		if o.sequence == 0 {
			continue
		}
		reads.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			stored, err := broker.GetStored(ctx, s.js, s.info, uint64(o.sequence))
			if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
				return err
			}
			header, _ := stored.Header() // a message whose headers cannot be read is not the relay's
			o.lost = obligation.RefOf(header) != o.Ref
			return nil
		})
	}
	return broker.Classify("read stream "+name, reads.Wait())
}

// markUnsent has the lost obligations sent again, with all that follow them in their
// lanes: the consumer will drop those, since they are now out of turn. A verdict
// commits before its ack, so a message that is gone for that reason has no row by now.
func (s *sweep) markUnsent(ctx context.Context, lost []sent) error {
	if len(lost) == 0 {
		return nil
	}
	var count int
	err := s.write(ctx, "record lost commands", func(b *pgx.Batch) {
		b.Queue(s.schema.SQL(`
			WITH marked AS (
				UPDATE settle.obligations SET sequence = NULL WHERE id = ANY (ARRAY(
					SELECT later.id FROM (SELECT lane, min(id) AS id FROM settle.obligations WHERE id = ANY ($1::bigint[]) GROUP BY lane) first
					CROSS JOIN LATERAL (
						SELECT id FROM settle.obligations WHERE (lane, id) >= (first.lane, first.id) AND lane <= first.lane AND sequence IS NOT NULL
						FOR UPDATE SKIP LOCKED) later))
				RETURNING 1)
			SELECT count(*) FROM marked`), postgres.Column(lost, func(o *sent) int64 { return o.ID }),
		).QueryRow(scanInto(&count))
	})
	if err != nil || count == 0 {
		return err
	}
	s.metrics.resent.Add(float64(count))
	s.urgent = true // where one was lost, more may be
	return s.reportLoss(ctx, s.config.Namespace.CommandStream(), fmt.Sprintf("%d commands that commits owe are gone from it", count))
}
