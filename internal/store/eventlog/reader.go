package eventlog

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	// MaxBatch is the most events that one [Reader.Read] returns.
	MaxBatch = 1000

	// Few is the most events that [QueueReadFew] reads.
	Few = 32

	firstBatch    = 64      // before anything is known about the events' sizes
	maxBatchBytes = 4 << 20 // of data, not counting a batch's last event
)

// SelectEvents is the SQL for the whole events with $1 < position <= $2, in order.
const SelectEvents = selectColumns + `e.data FROM (` + string(Logged) + ` ORDER BY position)` + joinEvents

// A Reader reads whole events in batches of bounded count and size. The server
// cannot tell sizes without unpacking the events, so the Reader drops what does
// not fit, and asks for fewer next time. It is not safe for concurrent use.
type Reader struct {
	DB     postgres.Querier
	Schema postgres.Schema

	limit int // of the next batch's count
}

// Read returns one or more events, at the positions after+1, after+2 and so on,
// up to through, which must be above after and at most the log's [End]. It reuses buffer.
func (r *Reader) Read(ctx context.Context, after, through int64, buffer []event.Record) ([]event.Record, error) {
	r.limit = cmp.Or(r.limit, firstBatch)
	next := batch{after: after, events: buffer[:0]}
	b := postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(SelectEvents), after, min(through, after+int64(r.limit))).Query(scanEvents(next.add))
	if err := r.DB.SendBatch(ctx, b).Close(); err != nil {
		return nil, postgres.Classify("read events", err)
	}
	events, size := next.events, next.size
	switch {
	case len(events) == 0:
		return nil, Deleted(fmt.Sprint("the event at position ", after+1))
	case size >= maxBatchBytes:
		r.limit = len(events)
	case len(events) == r.limit && size < maxBatchBytes/2:
		r.limit = min(2*r.limit, MaxBatch)
	}
	return events, nil
}

// QueueReadFew reads the events after a position at which a commit ends, as far as whole commits of a few
// events go. Its statement is cheaper to start than a [Reader]'s, and finds nothing if the next commit is large.
func QueueReadFew(b *pgx.Batch, schema postgres.Schema, after int64, into *[]event.Record) {
	next := batch{after: after}
	b.Queue(schema.SQL(selectColumns+`e.data FROM (
		SELECT last_position - cardinality(versions) + generate_subscripts(versions, 1), unnest(streams), unnest(versions)
		FROM settle.event_log WHERE last_position > $1::bigint AND last_position <= $2::bigint)`+joinEvents), after, after+Few,
	).Query(func(rows pgx.Rows) error {
		defer func() { *into = next.events }()
		return scanEvents(next.add)(rows)
	})
}

// A batch collects the events that follow a position without a gap.
type batch struct {
	after  int64
	events []event.Record
	size   int
}

// add reports whether the batch could take a further event.
func (b *batch) add(position int64, e *event.Record) bool {
	if position != b.after+int64(len(b.events))+1 {
		return false
	}
	b.events, b.size = append(b.events, *e), b.size+len(e.Data)
	return b.size < maxBatchBytes
}
