// Package eventlog reads events in the order of their positions, which is their
// order in the event stream.
//
// To follow the log, ask for its [End], and have a [Reader] read up to there.
// To read only some events, list their [Positions], and [Load] those wanted.
package eventlog

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

// SelectEnd is the SQL for the last position that has been given out. It takes one step into
// the index, whereas a max or a min that was planned for an empty table may read all of it.
const SelectEnd = `SELECT coalesce((SELECT last_position FROM settle.event_log ORDER BY last_position DESC LIMIT 1), 0)`

// SelectCommitted is the SQL for the number of events, with those that await the relay.
const SelectCommitted = `SELECT (` + SelectEnd + `) + (SELECT coalesce(sum(cardinality(versions)), 0) FROM settle.event_outbox)`

// A Source is SQL for the position, stream and version of the events with $1 < position <= $2.
type Source string

const (
	// Logged has the events that have their positions. Without OFFSET 0 the
	// server would unpack an array again for each of its elements.
	Logged Source = `
	SELECT base + skipped + i AS position, stream, version
	FROM settle.event_log
	CROSS JOIN LATERAL (SELECT last_position - cardinality(versions) OFFSET 0) b (base)
	CROSS JOIN LATERAL (SELECT greatest($1::bigint - base, 0)::integer, (least($2::bigint, last_position) - base)::integer OFFSET 0) s (skipped, through)
	CROSS JOIN LATERAL unnest(streams[skipped + 1:through], versions[skipped + 1:through]) WITH ORDINALITY AS e (stream, version, i)
	WHERE last_position > $1::bigint
	  AND last_position <= coalesce((SELECT last_position FROM settle.event_log WHERE last_position >= $2::bigint ORDER BY 1 LIMIT 1), $2::bigint)`

	// LoggedAndQueued goes on with the events that await the relay. It is one
	// statement, so it sees each event once while the relay moves them. Their
	// positions are certain only if they were committed before the gate was last closed.
	// Otherwise they hold only within one snapshot.
	LoggedAndQueued = Logged + `
	UNION ALL
	SELECT (base + i)::bigint, stream, version
	FROM (SELECT streams, versions, (` + SelectEnd + `) + sum(cardinality(versions)) OVER (ORDER BY id) - cardinality(versions) AS base
	      FROM settle.event_outbox ORDER BY id LIMIT greatest($2::bigint - (` + SelectEnd + `), 0)) o,
	     unnest(streams, versions) WITH ORDINALITY AS e (stream, version, i)
	WHERE base < $2::bigint AND base + cardinality(versions) > $1::bigint AND base + i BETWEEN $1::bigint + 1 AND $2::bigint`
)

// An Entry is an event with its position.
type Entry struct {
	Position int64
	event.Record
}

// End returns the log's last position, or 0 if the log is empty.
func End(ctx context.Context, db postgres.Querier, schema postgres.Schema) (end int64, err error) {
	err = db.QueryRow(ctx, schema.SQL(SelectEnd)).Scan(&end)
	return end, postgres.Classify("read the event log", err)
}

// Positions lists the events with after < position <= through, in order. Each
// has only its position, stream and version.
func Positions(ctx context.Context, db postgres.Querier, schema postgres.Schema, source Source, after, through int64) ([]Entry, error) {
	var (
		e       Entry
		entries = make([]Entry, 0, min(max(through-after, 0), 4*MaxBatch))
		b       = postgres.NewPinnedBatch()
	)
	b.Queue(schema.SQL(string(source)+` ORDER BY position`), after, through).
		Query(postgres.ForEach([]any{&e.Position, postgres.Stream(&e.Stream), &e.Version}, func() error {
			entries = append(entries, e)
			return nil
		}))
	err := db.SendBatch(ctx, b).Close()
	return entries, postgres.Classify("read the event log", err)
}

// Every event is read by the statement selectColumns + DATA + " FROM (SOURCE)" + joinEvents,
// and scanned by scanEvents. The LIMIT leaves the planner no way to join but by the primary key.
const (
	selectColumns = `
	SELECT l.position, l.stream, l.version, e.id, e.type, e.schema_version, e.recorded_at,
	       coalesce(e.command_id, ''), coalesce(e.correlation_id, ''), coalesce(e.causation_id, ''), coalesce(e.traceparent, ''),
	       e.headers::text, e.imported_at IS NOT NULL, `
	joinEvents = ` l (position, stream, version)
	CROSS JOIN LATERAL (SELECT * FROM settle.events WHERE stream = l.stream AND version = l.version LIMIT 1) e
	ORDER BY l.position`
)

// scanEvents passes rows to each until that returns false.
func scanEvents(each func(position int64, e *event.Record) bool) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		var e Entry
		targets := []any{
			&e.Position, postgres.Stream(&e.Stream), &e.Version, (*[16]byte)(&e.ID), &e.Type, &e.SchemaVersion, &e.Time,
			&e.CommandID, &e.CorrelationID, &e.CausationID, &e.Traceparent, &e.Headers, &e.Imported, (*[]byte)(&e.Data),
		}
		for rows.Next() {
			if err := rows.Scan(targets...); err != nil {
				return err
			}
			e.Time = e.Time.UTC()
			if !each(e.Position, &e.Record) {
				break
			}
		}
		return nil // the batch reports rows.Err
	}
}

// QueueLoad completes records that have only a stream and a version. Data is left
// nil if it is over maxData bytes, and Type empty if there is no such event.
func QueueLoad(b *pgx.Batch, schema postgres.Schema, records []*event.Record, maxData int) {
	b.Queue(schema.SQL(selectColumns+`CASE WHEN $3::integer = 0 THEN NULL WHEN octet_length(e.data::text) <= $3::integer THEN e.data::text END
		FROM (SELECT i, stream, version FROM unnest($1::text[], $2::bigint[]) WITH ORDINALITY AS want (stream, version, i))`+joinEvents),
		postgres.Column(records, func(e **event.Record) string { return (*e).Stream.String() }),
		postgres.Column(records, func(e **event.Record) int64 { return (*e).Version }),
		maxData,
	).Query(scanEvents(func(i int64, e *event.Record) bool {
		*records[i-1] = *e
		return true
	}))
}

// Load is [QueueLoad] in a round trip of its own.
func Load(ctx context.Context, db postgres.Querier, schema postgres.Schema, records []*event.Record, maxData int) error {
	b := postgres.NewPinnedBatch()
	QueueLoad(b, schema, records, maxData)
	return postgres.Classify("load events", db.SendBatch(ctx, b).Close())
}

// Deleted returns the error for an event that the log names and the table events lacks.
func Deleted(which string) error {
	return newerr.Repository(errors.CodeUnreadableHistory, "", fmt.Errorf("%s has been deleted from PostgreSQL: restore it", which))
}
