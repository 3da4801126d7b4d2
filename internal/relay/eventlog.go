package relay

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	maxEventsPerBatch   = 1000
	firstEventsPerBatch = 64 // before anything is known about their sizes
)

// logRange gives the position, stream and version of the events with
// $1 < position <= $2, in order. Without OFFSET 0 the server would unpack an
// array again for each of its elements.
const logRange = `
	SELECT base + skipped + i AS position, stream, version
	FROM settle.event_log
	CROSS JOIN LATERAL (SELECT last_position - cardinality(versions) OFFSET 0) b (base)
	CROSS JOIN LATERAL (SELECT greatest($1::bigint - base, 0)::integer, (least($2::bigint, last_position) - base)::integer OFFSET 0) s (skipped, through)
	CROSS JOIN LATERAL unnest(streams[skipped + 1:through], versions[skipped + 1:through]) WITH ORDINALITY AS e (stream, version, i)
	WHERE last_position > $1::bigint
	  AND last_position <= coalesce((SELECT min(last_position) FROM settle.event_log WHERE last_position >= $2::bigint), $2::bigint)
	ORDER BY position`

// The LIMIT leaves the planner no way to join but by the primary key.
const selectEvents = `
	SELECT l.position, l.stream, l.version, e.id, e.type, e.schema_version, e.data, e.recorded_at,
	       coalesce(e.command_id, ''), coalesce(e.correlation_id, ''), coalesce(e.causation_id, ''), coalesce(e.traceparent, '')
	FROM (` + logRange + `) l
	CROSS JOIN LATERAL (SELECT * FROM settle.events WHERE stream = l.stream AND version = l.version LIMIT 1) e
	ORDER BY l.position`

// A logReader reads events by position, in batches of bounded count and size.
// The server cannot tell sizes without unpacking the events, so the reader drops
// what does not fit, and asks for fewer next time.
type logReader struct {
	db     postgres.Querier
	schema postgres.Schema
	limit  int
}

// read returns at least one of the events with after < position <= through,
// from the first on. It reuses buffer.
func (r *logReader) read(ctx context.Context, after, through int64, buffer []event.Record) ([]event.Record, error) {
	if r.limit == 0 {
		r.limit = firstEventsPerBatch
	}
	events, size := buffer[:0], 0
	b := postgres.NewPinnedBatch()
	b.Queue(r.schema.SQL(selectEvents), after, min(through, after+int64(r.limit))).Query(func(rows pgx.Rows) error {
		var (
			position int64
			stream   string
			e        event.Record
		)
		targets := []any{
			&position, &stream, &e.Version, (*[16]byte)(&e.ID), &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data), &e.Time,
			&e.CommandID, &e.CorrelationID, &e.CausationID, &e.Traceparent,
		}
		for size < maxBatchBytes && rows.Next() {
			if err := rows.Scan(targets...); err != nil {
				return err
			}
			if position != after+int64(len(events))+1 {
				break
			}
			e.Stream = event.ParseStreamID(stream)
			events, size = append(events, e), size+len(e.Data)
		}
		return nil
	})
	if err := send(ctx, r.db, "read events", b); err != nil {
		return nil, err
	}
	switch {
	case len(events) == 0:
		return nil, newerr.Repository(errors.CodeUnreadableHistory, "read events",
			fmt.Errorf("the event at position %d has been deleted from PostgreSQL: restore it", after+1))
	case size >= maxBatchBytes:
		r.limit = len(events)
	case len(events) == r.limit && size < maxBatchBytes/2:
		r.limit = min(2*r.limit, maxEventsPerBatch)
	}
	return events, nil
}
