package relay

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// lostPage is how many messages are in memory at once. Each may be as large as max_payload.
const lostPage = 2 * maxReadsAtOnce

// A Lost is a message of the event stream that PostgreSQL could not publish again.
type Lost struct {
	broker.Stored
	Stream  event.StreamID // zero for a stray
	Version int64
}

// A Divergence says how the event stream and the log are related.
type Divergence struct {
	Shared  bool  // they begin with the same events
	Expired int64 // events that PostgreSQL lacks, and that the stream no longer holds
}

// EachLost visits, in order, the messages that follow the last one on which the
// event stream and the log agree, leaving out the events that PostgreSQL has.
func EachLost(
	ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace, events *jetstream.StreamInfo, visit func(Lost) error,
) (Divergence, error) {
	c, err := newStreamCheck(ctx, db, js, namespace, events)
	if err != nil {
		return Divergence{}, err
	}
	agreed, err := c.lastAgreed(ctx)
	d := Divergence{Shared: agreed > c.start(), Expired: max(c.offset.positionAt(c.start())-c.logEnd, 0)}
	for after := agreed; err == nil && after < c.last(); after += lostPage {
		err = c.visitLost(ctx, after, min(after+lostPage, c.last()), visit)
	}
	return d, err
}

// lastAgreed returns the last sequence that holds the event which belongs there, or the stream's start.
func (c *streamCheck) lastAgreed(ctx context.Context) (int64, error) {
	for through := min(c.last(), c.offset.sequence+c.logEnd-c.offset.position); through > c.start(); through -= lostPage {
		inPlace, err := c.skim(ctx, max(through-lostPage, c.start()), through)
		if err != nil {
			return 0, err
		}
		if len(inPlace) > 0 {
			return int64(inPlace[len(inPlace)-1]), nil
		}
	}
	return c.start(), nil
}

func (c *streamCheck) visitLost(ctx context.Context, after, through int64, visit func(Lost) error) error {
	page := make([]broker.Stored, through-after)
	reads, reading := errgroup.WithContext(ctx)
	reads.SetLimit(maxReadsAtOnce)
	for i := range page {
		reads.Go(func() (err error) {
			page[i], err = c.get(reading, after+1+int64(i))
			if errors.Is(err, jetstream.ErrMsgNotFound) {
				return nil
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return err
	}
	claims := make([]claimedEvent, len(page))
	for i, m := range page {
		if claimed, isEvent := c.claimedEvent(m); isEvent {
			claims[i] = claimed
		}
	}
	kept, err := postgres.Select(ctx, c.db, "look for events", pgx.RowTo[int], c.schema().SQL(`
		SELECT n - 1 FROM unnest($1::text[], $2::bigint[], $3::text[]) WITH ORDINALITY AS m (stream, version, id, n)
		WHERE EXISTS (SELECT FROM settle.events e WHERE e.stream = m.stream AND e.version = m.version AND e.id::text = m.id)`),
		postgres.Column(claims, func(e *claimedEvent) string { return e.stream.String() }),
		postgres.Column(claims, func(e *claimedEvent) int64 { return e.version }),
		postgres.Column(claims, func(e *claimedEvent) string { return e.id }))
	for i, m := range page {
		if err == nil && m.Sequence != 0 && !slices.Contains(kept, i) {
			err = visit(Lost{Stored: m, Stream: claims[i].stream, Version: claims[i].version})
		}
	}
	return err
}

// ExpectDeletion records how a stream is set up, so that it can be created again, and that its deletion will be no loss.
func ExpectDeletion(ctx context.Context, db postgres.Querier, namespace wire.Namespace, info *jetstream.StreamInfo) error {
	kept := info.Config
	kept.FirstSeq = 0
	config, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	_, err = db.Exec(ctx, postgres.Schema(namespace).SQL(upsertSeenStream), kept.Name, string(config), 0, info.TimeStamp)
	return postgres.Classify("remember a stream", err)
}
