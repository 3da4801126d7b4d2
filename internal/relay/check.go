package relay

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// selectOffset reads the offset that holds at the sequence $1 of a stream that was created at $2.
const selectOffset = `
	SELECT coalesce(max(sequence), 0), coalesce(max(position), 0) FROM (
		SELECT * FROM settle.event_offsets WHERE sequence <= $1::bigint AND stream_at >= $2::timestamptz ORDER BY sequence DESC LIMIT 1) latest`

// An offset says that after a sequence, the stream goes on with the event after a position.
type offset struct{ sequence, position int64 }

// positionAt returns the position of the event that belongs at a later sequence.
func (o offset) positionAt(sequence int64) int64 { return o.position + sequence - o.sequence }

// A streamCheck compares the event stream, as it was when it was looked up, with
// the log as it is afterwards. Read in that order, a sound log has every event of the stream.
type streamCheck struct {
	db        postgres.Querier
	js        jetstream.JetStream
	namespace wire.Namespace
	info      *jetstream.StreamInfo

	offset offset
	logEnd int64

	skimmed []uint64 // what skim has found, which spares strayAt its round trips
	trusted int64    // the sequence up to which a gap is taken for the event that belongs there
}

func newStreamCheck(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace, info *jetstream.StreamInfo) (*streamCheck, error) {
	c := &streamCheck{db: db, js: js, namespace: namespace, info: info, trusted: int64(info.State.LastSeq)}
	b := &pgx.Batch{}
	b.Queue(c.schema().SQL(selectOffset), c.last(), info.Created).QueryRow(scanInto(&c.offset.sequence, &c.offset.position))
	b.Queue(c.schema().SQL(eventlog.SelectEnd)).QueryRow(scanInto(&c.logEnd))
	return c, send(ctx, db, "read the event log", b)
}

func (c *streamCheck) schema() postgres.Schema { return postgres.Schema(c.namespace) }
func (c *streamCheck) last() int64             { return int64(c.info.State.LastSeq) }

// start returns the sequence up to which there is nothing to check.
func (c *streamCheck) start() int64 {
	return min(max(c.offset.sequence, int64(c.info.State.FirstSeq)-1), c.last())
}

// lastInPlace goes back from the stream's end, past any strays, to the last sequence
// that holds the event which belongs there, or that the stream no longer has.
func (c *streamCheck) lastInPlace(ctx context.Context) (int64, error) {
	for sequence := c.last(); sequence > c.start(); sequence-- {
		stray, err := c.strayAt(ctx, sequence)
		if err != nil || stray == nil {
			return sequence, err
		}
	}
	if published := c.offset.positionAt(c.start()); published > c.logEnd {
		return 0, halt("stream %s is ahead of PostgreSQL: it has had %d events, and PostgreSQL has published %d. "+reconcileAdvice,
			c.info.Config.Name, published, c.logEnd)
	}
	return c.start(), nil
}

// skim returns, in order, the sequences above after and up to through that hold the
// events which belong there. It asks for many at once, since events wait for it after a takeover.
func (c *streamCheck) skim(ctx context.Context, after, through int64) (inPlace []uint64, _ error) {
	reader := eventlog.Reader{DB: c.db, Schema: c.schema()}
	for end := min(c.offset.positionAt(through), c.logEnd); c.offset.positionAt(after) < end; {
		events, err := readEvents(ctx, &reader, c.offset.positionAt(after), end, nil)
		if err != nil {
			return nil, err
		}
		found := make([]uint64, len(events))
		reads, ctx := errgroup.WithContext(ctx)
		reads.SetLimit(maxReadsAtOnce)
		for i := range events {
			reads.Go(func() error {
				sequence := after + 1 + int64(i)
				got, err := c.get(ctx, sequence)
				if claimed, isEvent := c.claimedEvent(got); isEvent && claimed.id == events[i].ID.String() {
					found[i] = uint64(sequence)
				}
				if errors.Is(err, jetstream.ErrMsgNotFound) {
					return nil
				}
				return err
			})
		}
		if err := reads.Wait(); err != nil {
			return nil, err
		}
		inPlace = append(inPlace, slices.DeleteFunc(found, func(sequence uint64) bool { return sequence == 0 })...)
		after += int64(len(events))
	}
	return inPlace, nil
}

// doubtLastGaps has the gaps that follow the last skimmed event, above after and up to through, taken for
// deleted strays, unless an erasure explains them. If they were events, only those are published twice.
// An earlier gap stays trusted, since every event behind it would have to go again.
func (c *streamCheck) doubtLastGaps(ctx context.Context, after, through int64) error {
	if len(c.skimmed) > 0 {
		after = int64(c.skimmed[len(c.skimmed)-1])
	}
	if after >= through || c.info.Config.Retention != jetstream.LimitsPolicy { // other streams remove what is acked
		return nil
	}
	var position int64
	b := postgres.NewPinnedBatch()
	b.Queue(c.schema().SQL(`
		SELECT coalesce(max(position), $1::bigint) FROM (`+string(eventlog.Logged)+`) gap
		WHERE EXISTS (SELECT FROM settle.erased_streams e WHERE e.stream = gap.stream AND e.version >= gap.version)`),
		c.offset.positionAt(after), c.offset.positionAt(through)).QueryRow(scanInto(&position))
	if err := send(ctx, c.db, "look for erased events", b); err != nil {
		return err
	}
	c.trusted = c.offset.sequence + position - c.offset.position
	return nil
}

func (c *streamCheck) get(ctx context.Context, sequence int64) (broker.Stored, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	got, err := broker.GetStored(ctx, c.js, c.info, uint64(sequence))
	return got, broker.Classify("read stream "+c.info.Config.Name, err)
}

// strayAt returns the message at a sequence if it is not the event that belongs there.
// The message is empty if someone has deleted it and it cannot be taken for that event.
func (c *streamCheck) strayAt(ctx context.Context, sequence int64) (*broker.Stored, error) {
	if _, inPlace := slices.BinarySearch(c.skimmed, uint64(sequence)); inPlace {
		return nil, nil
	}
	position := c.offset.positionAt(sequence)
	got, err := c.get(ctx, sequence)
	switch deleted := errors.Is(err, jetstream.ErrMsgNotFound); {
	case deleted && (position > c.logEnd || sequence > c.trusted):
		return &broker.Stored{}, nil
	case deleted:
		return nil, nil
	case err != nil:
		return nil, err
	}
	claimed, isEvent := c.claimedEvent(got)
	if !isEvent {
		return &got, nil
	}
	if position <= c.logEnd {
		want, err := readEvents(ctx, &eventlog.Reader{DB: c.db, Schema: c.schema()}, position-1, position, nil)
		if err != nil || want[0].ID.String() == claimed.id {
			return nil, err
		}
	}
	return &got, c.checkPublished(ctx, sequence, claimed)
}

// A claimedEvent is the event that a message says it is.
type claimedEvent struct {
	id      string
	stream  event.StreamID
	version int64
}

// claimedEvent reports whether a message has every mark of one that a relay has published.
func (c *streamCheck) claimedEvent(m broker.Stored) (_ claimedEvent, isEvent bool) {
	header, _ := m.Header() // unreadable headers have no marks
	e := claimedEvent{id: header.Get(wire.HeaderCEID)}
	e.version, _ = strconv.ParseInt(header.Get(wire.HeaderAggregateVersion), 10, 64)
	aggregate, kind, _ := strings.Cut(header.Get(wire.HeaderCEType), ".")
	e.stream = event.StreamID{Aggregate: aggregate, ID: wire.UnescapeID(header.Get(wire.HeaderCESubject))}
	msgID, _, _ := strings.Cut(header.Get(wire.HeaderMsgID), "#")
	return e, e.version > 0 && e.stream.Validate() == nil && header.Get(wire.HeaderCESource) == c.namespace.Source() &&
		m.Subject == c.namespace.EventSubject(aggregate, kind, e.stream.ID) &&
		wire.CheckID("", e.id) == nil && slices.Equal([]string{msgID, header.Get(wire.HeaderWatermillUUID)}, []string{e.id, e.id})
}

// checkPublished tells a copy of a published event, which is only a stray, from an
// event that PostgreSQL has lost or does not know to be published.
func (c *streamCheck) checkPublished(ctx context.Context, sequence int64, e claimedEvent) error {
	var published bool
	b := &pgx.Batch{}
	b.Queue(c.schema().SQL(`
		SELECT EXISTS (SELECT FROM settle.events WHERE stream = $1::text AND version = $2::bigint AND id::text = $3::text)
		   AND NOT EXISTS (SELECT FROM settle.event_outbox, unnest(streams, versions) AS e (stream, version) WHERE stream = $1::text AND version = $2::bigint)`),
		e.stream.String(), e.version, e.id).QueryRow(scanInto(&published))
	if err := send(ctx, c.db, "look for an event", b); err != nil || published {
		return err
	}
	return halt("stream %s is ahead of PostgreSQL: sequence %d is event %s, which PostgreSQL has not published. "+reconcileAdvice,
		c.info.Config.Name, sequence, wire.Printable(e.id, maxHeaderValue))
}

func lastSequence(stream jetstream.Stream) int64 {
	return int64(stream.CachedInfo().State.LastSeq)
}
