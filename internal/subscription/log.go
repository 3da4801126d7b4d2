package subscription

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// maxBulkData is the most data that an event may have to be read along with
// others. A larger one is read alone, when its turn comes.
const maxBulkData = 16 << 10

const selectLogEnd = `SELECT coalesce(max(last_position), 0) FROM settle.event_log`

// selectLog gives the events with $1 < position <= $2.
const selectLog = `
	SELECT last_position - cardinality(versions) + i AS position, stream, version
	FROM settle.event_log, unnest(streams, versions) WITH ORDINALITY AS e (stream, version, i)
	WHERE last_position > $1::bigint
	  AND last_position <= coalesce((SELECT min(last_position) FROM settle.event_log WHERE last_position >= $2::bigint), $2::bigint)
	  AND last_position - cardinality(versions) + i BETWEEN $1::bigint + 1 AND $2::bigint`

// selectLogAndOutbox goes on with the events that await the relay. It is one
// statement, so it sees each event once while the relay moves them.
const selectLogAndOutbox = selectLog + `
	UNION ALL (
		SELECT (` + selectLogEnd + `) + row_number() OVER (ORDER BY id, i), stream, version
		FROM (SELECT * FROM settle.event_outbox ORDER BY id LIMIT $2::bigint - $1::bigint) o,
		     unnest(streams, versions) WITH ORDINALITY AS e (stream, version, i)
		ORDER BY 1 LIMIT $2::bigint - $1::bigint)`

// A Logged is an event with its position.
type Logged struct {
	Position int64
	event.Record
}

// readLog returns the position, stream and version of the events that one of
// the statements above selects, in order.
func readLog(ctx context.Context, db postgres.Querier, schema postgres.Schema, statement string, after, through int64) ([]Logged, error) {
	var events []Logged
	b := postgres.NewPinnedBatch()
	b.Queue(schema.SQL(statement+` ORDER BY position`), after, through).Query(func(rows pgx.Rows) error {
		var (
			e      Logged
			stream string
		)
		_, err := pgx.ForEachRow(rows, []any{&e.Position, &stream, &e.Version}, func() error {
			e.Stream = event.ParseStreamID(stream)
			events = append(events, e)
			return nil
		})
		return err
	})
	return events, postgres.Classify("read the event log", db.SendBatch(ctx, b).Close())
}

// queueLoad completes records that have only a stream and a version. Data is left
// nil if it is over maxData bytes, and Type empty if there is no such event.
func queueLoad(b *pgx.Batch, schema postgres.Schema, records []*event.Record, maxData int) {
	// The LIMIT leaves the planner no way to join but by the primary key.
	b.Queue(schema.SQL(`
		SELECT want.i, e.id, e.type, e.schema_version, e.recorded_at,
		       CASE WHEN $3::integer = 0 THEN NULL WHEN octet_length(e.data::text) <= $3::integer THEN e.data::text END,
		       coalesce(e.command_id, ''), coalesce(e.correlation_id, ''), coalesce(e.causation_id, ''), coalesce(e.traceparent, '')
		FROM unnest($1::text[], $2::bigint[]) WITH ORDINALITY AS want (stream, version, i)
		CROSS JOIN LATERAL (SELECT * FROM settle.events WHERE stream = want.stream AND version = want.version LIMIT 1) e`),
		postgres.Column(records, func(e **event.Record) string { return (*e).Stream.String() }),
		postgres.Column(records, func(e **event.Record) int64 { return (*e).Version }),
		maxData,
	).Query(func(rows pgx.Rows) error {
		var (
			i int
			e event.Record
		)
		columns := []any{
			&i, (*[16]byte)(&e.ID), &e.Type, &e.SchemaVersion, &e.Time, (*[]byte)(&e.Data),
			&e.CommandID, &e.CorrelationID, &e.CausationID, &e.Traceparent,
		}
		_, err := pgx.ForEachRow(rows, columns, func() error {
			record := records[i-1]
			e.Stream, e.Version, e.Time = record.Stream, record.Version, e.Time.UTC()
			*record = e
			return nil
		})
		return err
	})
}

func load(ctx context.Context, db postgres.Querier, schema postgres.Schema, records []*event.Record, maxData int) error {
	b := postgres.NewPinnedBatch()
	queueLoad(b, schema, records, maxData)
	return postgres.Classify("load events", db.SendBatch(ctx, b).Close())
}

// whole returns a loaded event with its data, however large.
func whole(ctx context.Context, db postgres.Querier, schema postgres.Schema, e event.Record) (event.Record, error) {
	const maxFieldBytes = 1 << 30 // PostgreSQL's
	if e.Data != nil {
		return e, nil
	}
	err := load(ctx, db, schema, []*event.Record{&e}, maxFieldBytes)
	return e, err
}

// pick loads those of the logged events that have one of the names.
func pick(ctx context.Context, db postgres.Querier, schema postgres.Schema, logged []Logged, names []engine.EventName, maxData int) ([]Logged, error) {
	wanted, sources := map[engine.EventName]bool{}, map[string]bool{}
	for _, name := range names {
		wanted[name], sources[name.Aggregate] = true, true
	}
	var records []*event.Record
	for i := range logged {
		if sources[logged[i].Stream.Aggregate] {
			records = append(records, &logged[i].Record)
		}
	}
	if len(records) == 0 {
		return nil, nil
	}
	if err := load(ctx, db, schema, records, maxData); err != nil {
		return nil, err
	}
	var picked []Logged
	for i := range logged {
		switch e := &logged[i]; {
		case wanted[engine.NameOf(&e.Record)]:
			picked = append(picked, *e)
		case e.Type == "" && sources[e.Stream.Aggregate]:
			return nil, missingEvent(&e.Record)
		}
	}
	return picked, nil
}

func missingEvent(e *event.Record) error {
	return newerr.Repository(errors.CodeUnreadableHistory, "", fmt.Errorf("event %d of %q has been deleted from PostgreSQL: restore it", e.Version, e.Stream))
}
