package eventsql

import (
	"context"
	"iter"
	"math"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// Latest is the upper bound of a Range that goes to the end of its stream.
const Latest = math.MaxInt64

// pageSize is how many events [Pages] reads at a time.
const pageSize = 2000

// A Range names the events of a stream with After < version <= Through.
type Range struct {
	Stream  event.StreamID
	After   int64
	Through int64

	// Shape, unless empty, lets a snapshot of that shape stand in for the
	// events that it covers.
	Shape string
}

// A History is the content of a Range.
type History struct {
	Snapshot *Snapshot // where Events begin, if not nil
	Events   []event.Record
	More     bool // the limit was reached, so more events may follow
}

// QueueRead reads up to limit events of each range into the returned slice,
// which is complete once the batch has run.
func QueueRead(b *pgx.Batch, schema postgres.Schema, ranges []Range, limit int) []History {
	histories := make([]History, len(ranges))
	if len(ranges) == 0 {
		return histories
	}
	// One statement sees the snapshot and the events at one instant. The
	// snapshot comes as a row with no type.
	b.Queue(schema.SQL(`
		SELECT want.i, found.*
		FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::text[]) WITH ORDINALITY AS want (stream, after, through, shape, i)
		LEFT JOIN LATERAL (
			SELECT version, state FROM settle.snapshots s
			WHERE want.shape <> '' AND s.stream = want.stream AND s.shape = want.shape
			  AND s.version > want.after AND s.version <= want.through
			LIMIT 1
		) snapshot ON true
		CROSS JOIN LATERAL (
			SELECT snapshot.version, '', 0, snapshot.state, '00000000-0000-0000-0000-000000000000'::uuid, 'epoch'::timestamptz, '', '', '', ''
			WHERE snapshot.version IS NOT NULL
			UNION ALL (
				SELECT version, type, schema_version, convert_to(data::text, 'UTF8'), id, recorded_at,
				       coalesce(command_id, ''), coalesce(correlation_id, ''), coalesce(causation_id, ''), coalesce(traceparent, '')
				FROM settle.events e
				WHERE e.stream = want.stream AND e.version > coalesce(snapshot.version, want.after) AND e.version <= want.through
				ORDER BY version LIMIT $5::integer)
		) found`),
		postgres.Column(ranges, func(r *Range) string { return r.Stream.String() }),
		postgres.Column(ranges, func(r *Range) int64 { return r.After }),
		postgres.Column(ranges, func(r *Range) int64 { return r.Through }),
		postgres.Column(ranges, func(r *Range) string { return r.Shape }),
		limit,
	).Query(func(rows pgx.Rows) error {
		var (
			i int
			e event.Record
		)
		columns := []any{
			&i, &e.Version, &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data), (*[16]byte)(&e.ID), &e.Time,
			&e.CommandID, &e.CorrelationID, &e.CausationID, &e.Traceparent,
		}
		_, err := pgx.ForEachRow(rows, columns, func() error {
			r, h := &ranges[i-1], &histories[i-1]
			if e.Type == "" {
				h.Snapshot = &Snapshot{Stream: r.Stream, Version: e.Version, Shape: r.Shape, State: e.Data}
				return nil
			}
			e.Stream, e.Time = r.Stream, e.Time.UTC()
			h.Events = append(h.Events, e)
			h.More = len(h.Events) == limit
			return nil
		})
		return err
	})
	return histories
}

// Pages reads a range of any length in bounded memory. Only the first page can
// have a snapshot. An error ends the sequence.
func Pages(ctx context.Context, db postgres.Querier, schema postgres.Schema, r Range) iter.Seq2[History, error] {
	return func(yield func(History, error) bool) {
		for r := r; ; {
			b := &pgx.Batch{}
			if _, inTx := db.(pgx.Tx); !inTx { // a caller's transaction keeps its settings
				b.Queue(postgres.PinPlans)
			}
			read := QueueRead(b, schema, []Range{r}, pageSize)
			if err := db.SendBatch(ctx, b).Close(); err != nil {
				yield(History{}, postgres.Classify("load events", err))
				return
			}
			page := read[0]
			if !yield(page, nil) || !page.More {
				return
			}
			r.After, r.Shape = page.Events[len(page.Events)-1].Version, ""
		}
	}
}
