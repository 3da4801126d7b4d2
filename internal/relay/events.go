package relay

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/wire"
)

// An eventPublisher publishes each event of the log at its position in the stream.
// It keeps no cursor in PostgreSQL: the stream's last sequence is the cursor.
type eventPublisher struct {
	*term
	name     string // of the stream
	reader   eventlog.Reader
	appender appender

	created     time.Time // when the stream was created, to tell it from a recreated one
	confirmed   time.Time // when the stream last agreed with appender.last; zero after a failure
	unconfirmed int64     // positions after appender.last, up to this one, were sent and not confirmed
	duplicateAt int64     // a position that the stream refused for its Nats-Msg-Id

	ahead []event.Record // read while the previous batch was published
	spare []event.Record // the previous batch's buffer, for reuse
}

func newEventPublisher(t *term) *eventPublisher {
	return &eventPublisher{
		term: t, name: t.config.Namespace.EventStream(),
		reader: eventlog.Reader{DB: t.pool, Schema: t.schema}, appender: appender{conn: t.conn},
	}
}

func (e *eventPublisher) step(ctx context.Context) (progress, error) {
	if e.confirmed.IsZero() || e.appender.last >= e.logEnd.Load() && time.Since(e.confirmed) >= e.config.CheckInterval {
		if err := e.locate(ctx); err != nil {
			e.confirmed = time.Time{}
			return idle, err
		}
	}
	end := e.logEnd.Load()
	if e.appender.last >= end {
		return idle, nil
	}
	if err := e.publishNext(ctx, end); err != nil {
		return idle, err
	}
	return progressAfter(1, e.appender.last < end), nil
}

// publishNext publishes one batch, and reads the next meanwhile.
func (e *eventPublisher) publishNext(ctx context.Context, end int64) (err error) {
	batch := e.ahead
	if len(batch) == 0 {
		batch, err = readEvents(ctx, &e.reader, e.appender.last, end, batch)
		if err != nil {
			return err
		}
	}
	before := e.appender.last
	through := before + int64(len(batch))
	var reading sync.WaitGroup
	e.ahead = e.spare[:0]
	if through < end {
		// If this fails, the next step reads again and reports it.
		reading.Go(func() { e.ahead, _ = readEvents(ctx, &e.reader, through, end, e.spare) })
	}
	err = e.publish(ctx, batch)
	reading.Wait()

	e.metrics.events.Add(float64(e.appender.last - before))
	clear(batch)
	e.spare, e.confirmed = batch, time.Now()
	if err != nil {
		e.ahead, e.confirmed, e.unconfirmed = nil, time.Time{}, through
		if errors.Is(err, errDuplicate) {
			e.duplicateAt = e.appender.last + 1
		}
	}
	return err
}

func (e *eventPublisher) publish(ctx context.Context, batch []event.Record) error {
	// If the stream called the first event a duplicate and yet does not end with it,
	// the stream remembers its Nats-Msg-Id from another event or from a failed
	// publish. A suffix gets past that. The expected sequence still keeps duplicates out.
	var suffix string
	if e.duplicateAt == e.appender.last+1 {
		suffix = "#" + strconv.FormatInt(time.Now().UnixNano(), 36)
	}
	namespace, source, headers := e.config.Namespace, e.config.Namespace.Source(), map[string]string{}
	return e.appender.publish(ctx, e.name, len(batch), func(i int) Message {
		record := &batch[i]
		m := eventMessage(record, source, namespace.EventSubject(record.Stream.Aggregate, record.Type, record.Stream.ID), headers)
		e.tracer.Publish(record, headers)
		headers[wire.HeaderMsgID] = m.ID + suffix
		return m
	})
}

// readEvents reads one batch of the log within statementTimeout.
func readEvents(ctx context.Context, reader *eventlog.Reader, after, through int64, buffer []event.Record) ([]event.Record, error) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return reader.Read(ctx, after, through, buffer)
}

// locate finds where the stream ends, and makes sure that it is a copy of the log.
func (e *eventPublisher) locate(ctx context.Context) error {
	stream, err := e.stream(ctx, e.name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return e.withoutStream(ctx, err)
	}
	if err != nil {
		return err
	}
	info, last := stream.CachedInfo(), lastSequence(stream)
	if !e.confirmed.IsZero() && info.Created.Equal(e.created) && last == e.appender.last {
		e.confirmed = time.Now()
		return nil
	}
	check := streamCheck{db: e.pool, schema: e.schema, conn: e.conn, stream: stream}
	end, err := check.checkEnd(ctx)
	if err != nil {
		return err
	}
	// If another publisher's message took an event's sequence, the rest of that batch
	// was stored behind it, and the stream's end looks right. So check the whole batch.
	if displaced, err := check.checkRange(ctx, e.appender.last, min(e.unconfirmed, last)); err != nil {
		return errors.Join(err, e.recordDisplaced(ctx, displaced))
	}
	if last < e.appender.last {
		e.log.Warn("the event stream has lost events; publishing them again", "stream", e.name, "from", last+1, "through", e.appender.last)
		e.metrics.repairs.WithLabelValues(kindEvent).Inc()
	}
	e.appender.last, e.ahead, e.unconfirmed = last, nil, 0
	e.created, e.confirmed = info.Created, time.Now()
	e.markReconciled(end)
	return nil
}

// withoutStream returns missing, unless the service has no events and so needs no stream.
func (e *eventPublisher) withoutStream(ctx context.Context, missing error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	end, err := eventlog.End(ctx, e.pool, e.schema)
	if err != nil {
		return err
	}
	e.markReconciled(end)
	if end > 0 {
		return missing
	}
	return nil
}

// markReconciled starts the workers that waited for the stream to be checked against the log.
func (e *eventPublisher) markReconciled(end int64) {
	e.logReached(end)
	if !e.reconciled.Swap(true) {
		e.sequencer.wake()
		e.deadLetters.wake()
	}
}

// recordDisplaced stores the position where the stream holds another message than
// its event, so that the relay still halts there after a restart.
func (e *eventPublisher) recordDisplaced(ctx context.Context, displaced int64) error {
	if displaced == 0 {
		return nil
	}
	return e.write(ctx, "record a displaced event", func(b *pgx.Batch) {
		b.Queue(e.schema.SQL(`UPDATE settle.relay_state SET displaced = $1::bigint`), displaced)
	})
}
