package relay

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
)

// An eventLane publishes each event of the log at its position in the stream.
// It keeps no cursor in PostgreSQL: the stream's last sequence is the cursor.
type eventLane struct {
	*term
	name   string // of the stream
	reader logReader
	chain  chain

	created   time.Time // when the stream was; tells it from a recreated one
	confirmed time.Time // when the stream last agreed with chain.last; zero after a failure
	doubtful  int64     // positions after chain.last, up to this one, were sent and not confirmed
	shadowed  int64     // a position that the stream refused for its Nats-Msg-Id

	ahead    []event.Record // read while the previous batch was published
	spare    []event.Record
	messages []*message.Message
}

func newEventLane(t *term) *eventLane {
	return &eventLane{
		term: t, name: t.config.Namespace.EventStream(),
		reader: logReader{db: t.pool, schema: t.schema}, chain: chain{conn: t.conn},
	}
}

func (e *eventLane) close(context.Context) { _ = e.chain.Close() }

func (e *eventLane) step(ctx context.Context) (pace, error) {
	if e.confirmed.IsZero() || e.chain.last >= e.logEnd.Load() && time.Since(e.confirmed) >= e.config.CheckInterval {
		if err := e.locate(ctx); err != nil {
			e.confirmed = time.Time{}
			return idle, err
		}
	}
	end := e.logEnd.Load()
	if e.chain.last >= end {
		return idle, nil
	}
	if err := e.publishNext(ctx, end); err != nil {
		return idle, err
	}
	return paceAfter(1, e.chain.last < end), nil
}

// publishNext publishes one batch, and reads the next meanwhile.
func (e *eventLane) publishNext(ctx context.Context, end int64) (err error) {
	batch := e.ahead
	if len(batch) == 0 {
		if batch, err = e.reader.read(ctx, e.chain.last, end, batch); err != nil {
			return err
		}
	}
	before := e.chain.last
	through := before + int64(len(batch))
	var reading sync.WaitGroup
	e.ahead = e.spare[:0]
	if through < end {
		// If this fails, the next step reads again and reports it.
		reading.Go(func() { e.ahead, _ = e.reader.read(ctx, through, end, e.spare) })
	}
	messages := e.wrap(ctx, batch)
	err = e.chain.Publish(e.name, messages...)
	reading.Wait()

	e.metrics.events.Add(float64(e.chain.last - before))
	for _, m := range messages {
		m.Payload = nil
	}
	clear(batch)
	e.spare, e.confirmed = batch, time.Now()
	if err != nil {
		e.ahead, e.confirmed, e.doubtful = nil, time.Time{}, through
		if errors.Is(err, errDuplicate) {
			e.shadowed = e.chain.last + 1
		}
	}
	return err
}

// wrap turns events into messages, which last until the next call.
func (e *eventLane) wrap(ctx context.Context, batch []event.Record) []*message.Message {
	for len(e.messages) < len(batch) {
		e.messages = append(e.messages, message.NewMessage("", nil))
	}
	// The stream called this event a duplicate and yet does not end with it, so
	// it remembers the id from another event, or from a publish that failed.
	// Positions keep duplicates out; ids need only get past that memory.
	var suffix string
	if e.shadowed == e.chain.last+1 {
		suffix = "#" + strconv.FormatInt(time.Now().UnixNano(), 36)
	}
	namespace, source := e.config.Namespace, eventSource(e.config.Namespace)
	for i := range batch {
		m, record := e.messages[i], &batch[i]
		clear(m.Metadata)
		describeEvent(m, source, record)
		e.tracer.Publish(record, m.Metadata)
		m.Metadata[wire.HeaderMsgID] = m.UUID + suffix
		m.Metadata[subjectKey] = namespace.EventSubject(record.Stream.Aggregate, record.Type, record.Stream.ID)
	}
	e.messages[0].SetContext(ctx)
	return e.messages[:len(batch)]
}

// locate finds where the stream ends, and makes sure that it is a copy of the log.
func (e *eventLane) locate(ctx context.Context) error {
	stream, err := e.stream(ctx, e.name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return e.withoutStream(ctx, err)
	}
	if err != nil {
		return err
	}
	info, last := stream.CachedInfo(), lastSequence(stream)
	if !e.confirmed.IsZero() && info.Created.Equal(e.created) && last == e.chain.last {
		e.confirmed = time.Now()
		return nil
	}
	check := streamCheck{db: e.pool, schema: e.schema, conn: e.conn, stream: stream}
	end, err := check.whole(ctx)
	if err != nil {
		return err
	}
	// Had a stranger's message taken the place of one of ours, the rest of that
	// batch would have been stored behind it.
	if displaced, err := check.span(ctx, e.chain.last, min(e.doubtful, last)); err != nil {
		return errors.Join(err, e.remember(ctx, displaced))
	}
	if last < e.chain.last {
		e.log.Warn("the event stream has lost events; publishing them again", "stream", e.name, "from", last+1, "through", e.chain.last)
		e.metrics.repairs.WithLabelValues(kindEvent).Inc()
	}
	e.chain.last, e.ahead, e.doubtful = last, nil, 0
	e.created, e.confirmed = info.Created, time.Now()
	e.proceed(end)
	return nil
}

// withoutStream returns missing, unless the service has no events and so needs no stream.
func (e *eventLane) withoutStream(ctx context.Context, missing error) error {
	var end int64
	err := e.read(ctx, "read the event log", func(b *pgx.Batch) { b.Queue(e.schema.SQL(selectLogEnd)).QueryRow(scanInto(&end)) })
	if err != nil {
		return err
	}
	e.proceed(end)
	if end > 0 {
		return missing
	}
	return nil
}

// proceed lets the lanes that waited for the check go on.
func (e *eventLane) proceed(end int64) {
	e.logReached(end)
	if !e.reconciled.Swap(true) {
		e.sequencer.wake()
		e.deadLetters.wake()
	}
}

// remember keeps a restart from hiding a displaced event.
func (e *eventLane) remember(ctx context.Context, displaced int64) error {
	if displaced == 0 {
		return nil
	}
	return e.write(ctx, "record a displaced event", func(b *pgx.Batch) {
		b.Queue(e.schema.SQL(`UPDATE settle.relay_state SET displaced = $1::bigint`), displaced)
	})
}
