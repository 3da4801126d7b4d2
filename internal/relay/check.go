package relay

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const reconcileAdvice = "Check that DATABASE_URL, NATS_URL and the namespace belong together. If PostgreSQL was restored from a backup, " +
	"recover it to a later point if you can. To go on from PostgreSQL as it is: save the stream (`nats stream backup %[1]s DIR`), " +
	"delete it (`nats stream rm %[1]s`) and run `consumer migrate`; the relay then publishes every event again. See docs/outbox.md"

// CheckNotAhead returns a permanent invalid_state error, which says how to
// reconcile the two, if the event stream holds anything that PostgreSQL does
// not. A stream that is behind or missing passes. Any other code means that the
// check could not be made. It is safe to call while a relay is publishing.
func CheckNotAhead(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) error {
	lookUp, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := js.Stream(lookUp, namespace.EventStream())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return broker.Classify("look up stream "+namespace.EventStream(), err)
	}
	_, err = streamCheck{db: db, schema: postgres.Schema(namespace), conn: js.Conn(), stream: stream}.checkEnd(ctx)
	return err
}

// A streamCheck compares the event stream, as it was when it was looked up, with
// the log as it is afterwards. Read in that order, a sound log is at least as long as the stream.
type streamCheck struct {
	db     postgres.Querier
	schema postgres.Schema
	conn   *nats.Conn
	stream jetstream.Stream
}

// checkEnd checks the stream's length and its last message, and returns the log's end.
func (c streamCheck) checkEnd(ctx context.Context) (end int64, err error) {
	var displaced int64
	b := &pgx.Batch{}
	b.Queue(c.schema.SQL(`SELECT (` + eventlog.SelectEnd + `), displaced FROM settle.relay_state`)).QueryRow(scanInto(&end, &displaced))
	if err := send(ctx, c.db, "read the event log", b); err != nil {
		return 0, err
	}
	last := lastSequence(c.stream)
	if last > end {
		return 0, halt("stream %s is ahead of PostgreSQL: it ends at sequence %d, and PostgreSQL has published %d events. "+reconcileAdvice,
			c.stream.CachedInfo().Config.Name, last, end)
	}
	for _, position := range []int64{last, displaced} {
		if 0 < position && position <= last {
			if _, err := c.checkRange(ctx, position-1, position); err != nil {
				return 0, err
			}
		}
	}
	return end, nil
}

// checkRange checks those messages with after < sequence <= through that the stream
// still has. If a message is not the log's event, displaced is its position.
func (c streamCheck) checkRange(ctx context.Context, after, through int64) (displaced int64, err error) {
	reader := eventlog.Reader{DB: c.db, Schema: c.schema}
	for after < through {
		events, err := readEvents(ctx, &reader, after, through, nil)
		if err != nil {
			return 0, err
		}
		for i := range events {
			after++
			switch err := c.compare(ctx, after, &events[i]); {
			case isHalt(err):
				return after, err
			case err != nil:
				return 0, err
			}
		}
	}
	return 0, nil
}

func (c streamCheck) compare(ctx context.Context, position int64, want *event.Record) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	name := c.stream.CachedInfo().Config.Name
	got, err := broker.GetStored(ctx, c.conn, name, uint64(position))
	switch {
	case errors.Is(err, jetstream.ErrMsgNotFound): // past the stream's age limit
		return nil
	case err != nil:
		return broker.Classify("read stream "+name, err)
	}
	if header, err := got.Header(); err != nil || header.Get(wire.HeaderCEID) != want.ID.String() {
		return halt("stream %s differs from PostgreSQL: sequence %d should be event %s, and is another message, on subject %s. "+
			"Only the relay may publish there. "+reconcileAdvice, name, position, want.ID, wire.Printable(got.Subject, maxHeaderValue))
	}
	return nil
}

func lastSequence(stream jetstream.Stream) int64 {
	return int64(stream.CachedInfo().State.LastSeq)
}
