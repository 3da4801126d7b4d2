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

// A Range names the events of a stream with After < version <= Through.
type Range struct {
	Stream  event.StreamID
	After   int64
	Through int64

	// Shape, unless empty, lets a snapshot of that shape stand in for the
	// events that it covers.
	Shape string
}

// A Limit bounds what one read returns of each range.
type Limit struct {
	Events int
	Bytes  int // of the events' data, and of a snapshot

	// Strict keeps to Bytes even if the first event or the snapshot is larger,
	// and the page is then empty. Without it, every read makes progress.
	Strict bool
}

// FullPage is the Limit for reading one stream at a time.
var FullPage = Limit{Events: 2000, Bytes: 1 << 20}

// A Page is the start of a Range.
type Page struct {
	Snapshot *Snapshot // where Events begin, if not nil
	Events   []event.Record
	More     bool // the limit was reached, so more events may follow
}

// Empty reports whether the page has neither a snapshot nor an event.
func (p Page) Empty() bool { return p.Snapshot == nil && len(p.Events) == 0 }

// selectPages sees each snapshot and its events at one instant.
//
// "cut" is the first event that does not fit. Finding it stops at that event, so
// a long run of large events is not unpacked again for each page. A row with no
// type carries the snapshot, and says with schema version 1 that the page was cut.
const selectPages = `
	SELECT want.i, found.*
	FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::text[]) WITH ORDINALITY AS want (stream, after, through, shape, i)
	LEFT JOIN LATERAL (
		SELECT version, state, $7::boolean AND octet_length(state) > $6::bigint AS too_large FROM settle.snapshots s
		WHERE want.shape <> '' AND s.stream = want.stream AND s.shape = want.shape
		  AND s.version > want.after AND s.version <= want.through
		LIMIT 1
	) snapshot ON true
	LEFT JOIN LATERAL (
		SELECT version FROM (
			SELECT version, sum(octet_length(data::text)) OVER so_far AS bytes, count(*) OVER so_far AS n
			FROM settle.events e
			WHERE e.stream = want.stream AND e.version > coalesce(snapshot.version, want.after) AND e.version <= want.through
			WINDOW so_far AS (ORDER BY version ROWS UNBOUNDED PRECEDING)
			ORDER BY version LIMIT $5::integer) sizes
		WHERE bytes > $6::bigint AND (n > 1 OR $7::boolean) LIMIT 1
	) cut ON true
	CROSS JOIN LATERAL (
		SELECT coalesce(snapshot.version, 0), '', (cut.version IS NOT NULL OR snapshot.too_large IS TRUE)::integer,
		       CASE WHEN NOT snapshot.too_large THEN snapshot.state END,
		       '00000000-0000-0000-0000-000000000000'::uuid, 'epoch'::timestamptz, '', '', '', '', NULL::text, false
		WHERE snapshot.version IS NOT NULL OR cut.version IS NOT NULL
		UNION ALL (
			SELECT version, type, schema_version, convert_to(data::text, 'UTF8'), id, recorded_at,
			       coalesce(command_id, ''), coalesce(correlation_id, ''), coalesce(causation_id, ''), coalesce(traceparent, ''),
			       headers::text, imported_at IS NOT NULL
			FROM settle.events e
			WHERE e.stream = want.stream AND snapshot.too_large IS NOT TRUE
			  AND e.version > coalesce(snapshot.version, want.after) AND e.version <= coalesce(cut.version - 1, want.through)
			ORDER BY version LIMIT $5::integer)
	) found`

// QueueRead reads the first page of each range into the returned slice, which
// is complete once the batch has run.
func QueueRead(b *pgx.Batch, schema postgres.Schema, ranges []Range, limit Limit) []Page {
	pages := make([]Page, len(ranges))
	if len(ranges) == 0 {
		return pages
	}
	var (
		i int
		e event.Record
	)
	columns := []any{
		&i, &e.Version, &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data), (*[16]byte)(&e.ID), &e.Time,
		&e.CommandID, &e.CorrelationID, &e.CausationID, &e.Traceparent, &e.Headers, &e.Imported,
	}
	b.Queue(schema.SQL(selectPages),
		postgres.Column(ranges, func(r *Range) string { return r.Stream.String() }),
		postgres.Column(ranges, func(r *Range) int64 { return r.After }),
		postgres.Column(ranges, func(r *Range) int64 { return r.Through }),
		postgres.Column(ranges, func(r *Range) string { return r.Shape }),
		limit.Events, limit.Bytes, limit.Strict,
	).Query(postgres.ForEach(columns, func() error {
		r, page := &ranges[i-1], &pages[i-1]
		if e.Type != "" {
			e.Stream, e.Time = r.Stream, e.Time.UTC()
			page.Events = append(page.Events, e)
			page.More = page.More || len(page.Events) == limit.Events
			return nil
		}
		page.More = page.More || e.SchemaVersion == 1
		if e.Data != nil {
			page.Snapshot = &Snapshot{Stream: r.Stream, Version: e.Version, Shape: r.Shape, State: e.Data}
		}
		return nil
	}))
	return pages
}

// Read returns the first page of a range.
func Read(ctx context.Context, db postgres.Querier, schema postgres.Schema, r Range, limit Limit) (Page, error) {
	b := &pgx.Batch{}
	if _, inTx := db.(pgx.Tx); !inTx { // a caller's transaction keeps its settings
		b.Queue(postgres.PinPlans)
	}
	pages := QueueRead(b, schema, []Range{r}, limit)
	if err := db.SendBatch(ctx, b).Close(); err != nil {
		return Page{}, postgres.Classify("load events", err)
	}
	return pages[0], nil
}

// Events reads the events of a range of any length in bounded memory, a page at
// a time. It uses no snapshot. An error ends the sequence.
func Events(ctx context.Context, db postgres.Querier, schema postgres.Schema, r Range) iter.Seq2[[]event.Record, error] {
	return func(yield func([]event.Record, error) bool) {
		rest := Range{Stream: r.Stream, After: r.After, Through: r.Through}
		for {
			page, err := Read(ctx, db, schema, rest, FullPage)
			if err == nil && page.Empty() || !yield(page.Events, err) || !page.More {
				return
			}
			rest.After = page.Events[len(page.Events)-1].Version
		}
	}
}
