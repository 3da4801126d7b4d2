package releases

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

// sampledPages is how many pages of the events table a sample looks at: 64 MiB. It also
// looks at an eighth as many at the table's end, where the newest types are.
const sampledPages = 8192

// selectSample keeps up to 200 events of each type and version. It prefers those that differ in
// size, as they are likelier to differ in shape, and keeps few large ones. A stream that no
// command has touched, of an aggregate outside $2, belongs to a user of package eventstore.
// Sorting is the main cost, so a size that many events share is first thinned to about 400 of them.
const selectSample = `
	WITH size AS (SELECT greatest(pg_relation_size('settle.events') / current_setting('block_size')::integer, 1) AS pages),
	seen AS (
		SELECT ctid, split_part(stream, '/', 1) AS aggregate, type COLLATE "C", schema_version, pg_column_size(data) AS bytes
		FROM settle.events TABLESAMPLE SYSTEM ((SELECT least(100, 100.0 * $1::integer / pages)::real FROM size)) REPEATABLE (0)
		UNION ALL
		SELECT ctid, split_part(stream, '/', 1), type, schema_version, pg_column_size(data) FROM settle.events
		WHERE ctid >= (SELECT format('(%s,0)', CASE WHEN pages > $1::integer THEN pages - $1::integer / 8 ELSE pages END)::tid FROM size)
		  AND ctid < (SELECT format('(%s,0)', pages)::tid FROM size)),
	crowds AS (SELECT aggregate, type, schema_version, bytes, 400.0::float8 / count(*) AS share FROM seen GROUP BY 1, 2, 3, 4 HAVING count(*) > 400),
	by_size AS (
		SELECT seen.*, row_number() OVER (PARTITION BY aggregate, type, schema_version, bytes ORDER BY hashtid(ctid)) AS turn
		FROM seen LEFT JOIN crowds USING (aggregate, type, schema_version, bytes)
		WHERE share IS NULL OR hashtid(ctid) / 2^32 + 0.5 < share),
	ranked AS (
		SELECT ctid, bytes, row_number() OVER (PARTITION BY aggregate, type, schema_version ORDER BY turn, hashtid(ctid)) AS place
		FROM by_size WHERE turn <= 200 AND type <> '` + event.ErasedType + `')
	SELECT stream, version, type, schema_version, data::text FROM settle.events e
	WHERE ctid = ANY (ARRAY(SELECT ctid FROM ranked WHERE place <= CASE WHEN bytes < 8192 THEN 200 ELSE 5 END))
	  AND (split_part(stream, '/', 1) = ANY ($2::text[])
	       OR (SELECT true FROM settle.journal j WHERE j.stream = e.stream AND appended > 0 LIMIT 1))`

// selectExamples adds the event that each known shape points at, which a sample could miss.
const selectExamples = `
	UNION ALL SELECT e.stream, e.version, e.type, e.schema_version, e.data::text
	FROM settle.event_shapes s CROSS JOIN LATERAL (SELECT * FROM settle.events WHERE stream = s.stream AND version = s.version LIMIT 1) e`

// sample reads some events of each type and version, in a time that does not grow with the table.
func (s Store) sample(ctx context.Context, remembers bool) (map[shape.Event][]event.Record, error) {
	statement := selectSample
	if remembers {
		statement += selectExamples
	}
	var e event.Record
	samples, columns := map[shape.Event][]event.Record{}, []any{postgres.Stream(&e.Stream), &e.Version, &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data)}
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)`)
	b.Queue(s.Schema.SQL(statement), sampledPages, s.Registry.AggregateNames()).Query(postgres.ForEach(columns, func() error {
		samples[shape.EventOf(&e)] = append(samples[shape.EventOf(&e)], e)
		return nil
	}))
	return samples, s.DB.SendBatch(ctx, b).Close()
}

// infer adds the shapes of the events that have none: those from before
// Settle remembered any, and those that only package eventstore has appended.
func (found *Inspection) infer(registry *engine.Registry, samples map[shape.Event][]event.Record) {
	for _, e := range slices.SortedFunc(maps.Keys(samples), byName) {
		if slices.ContainsFunc(found.Stored, func(stored shape.Stored) bool { return stored.Event == e }) {
			continue
		}
		first := len(found.inferred)
		for _, record := range samples[e] {
			inferred := registry.Infer(&record)
			if !slices.ContainsFunc(found.inferred[first:], func(known example) bool { return reflect.DeepEqual(known.shape, inferred) }) {
				found.inferred = append(found.inferred, example{&record, inferred})
				found.Stored = append(found.Stored, shape.Stored{Event: e, Shape: inferred})
			}
		}
	}
}

func byName(a, b shape.Event) int { return cmp.Compare(a.String(), b.String()) }
