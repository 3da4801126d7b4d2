package relay

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/wire"
)

// An eventPublisher publishes each event of the log at its position in the stream,
// plus the sequences that strays have taken.
// It keeps no cursor in PostgreSQL: the stream's last sequence is the cursor.
type eventPublisher struct {
	*term
	name     string // of the stream
	reader   eventlog.Reader
	appender appender

	offset   offset // holds at the stream's end
	strayLog rate.Sometimes
	mendAt   time.Time // when to try removeEarly again; zero unless it has failed
	mends    *backoff.ExponentialBackOff

	created     time.Time // when the stream was created, to tell it from a recreated one
	confirmed   time.Time // when the stream last agreed with appender.last; zero after a failure
	duplicateAt int64     // a sequence that the stream refused for its Nats-Msg-Id

	ahead []event.Record // read while the previous batch was published
	spare []event.Record // the previous batch's buffer, for reuse
}

func newEventPublisher(t *term) *eventPublisher {
	return &eventPublisher{
		term: t, name: t.config.Namespace.EventStream(),
		reader: eventlog.Reader{DB: t.pool, Schema: t.schema}, appender: appender{conn: t.conn},
		strayLog: rate.Sometimes{Interval: reminderInterval}, mends: wait.Backoff(t.config.CheckInterval, lastRecountGap),
	}
}

// published returns the position up to which the stream is believed to have the events.
func (e *eventPublisher) published() int64 { return e.offset.positionAt(e.appender.last) }

func (e *eventPublisher) step(ctx context.Context) (progress, error) {
	if e.confirmed.IsZero() || e.published() >= e.logEnd.Load() && time.Since(e.confirmed) >= e.config.CheckInterval {
		if err := e.locate(ctx); err != nil {
			e.confirmed = time.Time{}
			return idle, err
		}
	}
	end := e.logEnd.Load()
	if e.published() >= end {
		return idle, nil
	}
	if err := e.publishNext(ctx, end); err != nil {
		return idle, err
	}
	return progressAfter(1, e.published() < end), nil
}

// publishNext publishes one batch, and reads the next meanwhile.
func (e *eventPublisher) publishNext(ctx context.Context, end int64) (err error) {
	batch := e.ahead
	if len(batch) == 0 {
		batch = e.takeSequenced(end)
	}
	if len(batch) == 0 {
		batch, err = readEvents(ctx, &e.reader, e.published(), end, batch)
		if err != nil {
			return err
		}
	}
	before := e.published()
	through := before + int64(len(batch))
	var reading sync.WaitGroup
	e.ahead = e.spare[:0]
	if through < end {
		// If this fails, the next step reads again and reports it.
		reading.Go(func() { e.ahead, _ = readEvents(ctx, &e.reader, through, end, e.spare) })
	}
	err = e.publish(ctx, batch)
	reading.Wait()

	e.metrics.events.Add(float64(e.published() - before))
	clear(batch)
	e.spare, e.confirmed = batch, time.Now()
	if err != nil {
		e.ahead, e.confirmed = nil, time.Time{}
		if errors.Is(err, errDuplicate) {
			e.duplicateAt = e.appender.last + 1
		}
	}
	return err
}

// takeSequenced returns the next events up to end if they have just been read with their positions, and
// otherwise nil. It takes none that have waited, since a person may have been forgotten meanwhile.
func (e *eventPublisher) takeSequenced(end int64) []event.Record {
	for len(e.sequenced) > 0 {
		s := <-e.sequenced
		if s.after == e.published() && time.Since(s.readAt) < time.Second {
			return s.events[:min(int64(len(s.events)), end-s.after)]
		}
	}
	return nil
}

func (e *eventPublisher) publish(ctx context.Context, batch []event.Record) error {
	// If the stream called the first event a duplicate and yet does not end with it,
	// the stream remembers its Nats-Msg-Id from another event or from a failed
	// publish. A suffix gets past that. The expected sequence still keeps duplicates out.
	var suffix string
	if e.duplicateAt == e.appender.last+1 {
		suffix = "#" + strconv.FormatInt(time.Now().UnixNano(), 36)
	}
	namespace, source, set := e.config.Namespace, e.config.Namespace.Source(), headerSetter(e.appender.set)
	message := func(i int) Message {
		record := &batch[i]
		m := eventMessage(record, source, namespace.EventSubject(record.Stream.Aggregate, record.Type, record.Stream.ID), set)
		set.text(wire.HeaderTraceparent, e.tracer.Publish(record))
		set(wire.HeaderMsgID, m.ID+suffix)
		return m
	}
	// The first event goes alone, so that a stray which came since the last batch
	// is met before any event can be stored behind it.
	if err := e.appender.publish(ctx, e.name, 1, message); err != nil {
		return err
	}
	return e.appender.publish(ctx, e.name, len(batch)-1, func(i int) Message { return message(i + 1) })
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
	mend := !e.mendAt.IsZero() && time.Now().After(e.mendAt)
	if !e.confirmed.IsZero() && info.Created.Equal(e.created) && last == e.appender.last && !mend {
		e.confirmed = time.Now()
		return nil
	}
	check, err := newStreamCheck(ctx, e.pool, e.js, e.config.Namespace, info)
	if err != nil {
		return err
	}
	inPlace, err := check.lastInPlace(ctx)
	if err != nil {
		return err
	}
	// A stream's end looks right even if a stray is inside its last batch. So check all that
	// this term has not seen stored, as far back as one batch can reach.
	checked := inPlace - maxAppend
	if info.Created.Equal(e.created) && e.appender.last <= last {
		checked = max(checked, min(e.appender.last, inPlace))
	}
	checked = max(checked, check.start())
	check.skimmed, err = check.skim(ctx, checked, inPlace)
	if err != nil {
		return err
	}
	if err := check.doubtLastGaps(ctx, checked, inPlace); err != nil {
		return err
	}
	next, err := e.passStrays(ctx, check, checked)
	if err != nil {
		return err
	}
	if from, through := next.positionAt(last)+1, e.published(); from <= through {
		e.doubt.Store(true)
		e.metrics.repairs.WithLabelValues(kindEvent).Inc()
		if err := e.reportLoss(ctx, e.name, fmt.Sprintf("the events at positions %d to %d are gone from it", from, through)); err != nil {
			return err
		}
	}
	e.mendAt = time.Time{}
	if err := e.removeEarly(ctx, check, stream); err != nil {
		e.mendAt = time.Now().Add(e.mends.NextBackOff())
		e.log.Warn("cannot delete the events that were stored ahead of their turn, so the stream has them twice for now", "stream", e.name, "error", err)
	} else {
		e.mends.Reset()
	}
	e.offset, e.appender.last, e.ahead = next, last, nil
	e.created, e.confirmed = info.Created, time.Now()
	e.markReconciled(check.logEnd)
	return nil
}

// withoutStream returns missing, unless the service has no events and so needs no stream.
func (e *eventPublisher) withoutStream(ctx context.Context, missing error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	end, err := eventlog.End(ctx, e.pool, e.schema)
	if err == nil && end > e.logEnd.Load() {
		err = e.confirm(ctx)
	}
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
		e.placed.wake()
		e.deadLetters.wake()
	}
}
