package releases

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

// Start is [Store.Admit] for a build that is about to consume commands. It records
// what the build declares, which no later build is refused for.
func (s Store) Start(ctx context.Context) error {
	found, err := s.admit(ctx)
	if err != nil {
		return err
	}
	b := &pgx.Batch{} // one transaction
	b.Queue(s.Schema.SQL(`SELECT pg_advisory_xact_lock('settle.releases'::regclass::oid::integer, 0)`))
	for _, e := range found.inferred {
		queueShape(b, s.Schema, e, true)
	}
	b.Queue(s.Schema.SQL(`
		INSERT INTO settle.releases (declared, digest, build) VALUES ($1::text::json, sha256(convert_to($1::text, 'UTF8')), $2::text)
		ON CONFLICT (digest) DO UPDATE SET build = excluded.build, last_started_at = now()`), text(s.Registry.Release()), s.Registry.Build())
	return postgres.Classify("record the release", s.DB.SendBatch(ctx, b).Close())
}

// Previous returns the release that this build would replace, or has replaced. It is nil if none is known.
func (found Inspection) Previous(own *shape.Release) *shape.Release {
	for i, release := range found.Releases {
		if i > 0 || release.Build != own.Build || text(&release) != text(own) {
			return &release
		}
	}
	return nil
}

func queueShape(b *pgx.Batch, schema postgres.Schema, e example, inferred bool) {
	b.Queue(schema.SQL(`
		INSERT INTO settle.event_shapes (aggregate, type, schema_version, shape, digest, stream, version, since)
		VALUES ($1::text, $2::text, $3::integer, $4::text::json, sha256(convert_to($4::text, 'UTF8')), $5::text, $6::bigint,
		        CASE WHEN NOT $7::boolean THEN clock_timestamp() END)
		ON CONFLICT DO NOTHING`), e.Stream.Aggregate, e.Type, e.SchemaVersion, text(e.shape), e.Stream.String(), e.Version, inferred)
}

func text[T *shape.Shape | *shape.Release | map[string]shape.Command](value T) string {
	data, _ := json.Marshal(value) // all hold only strings, numbers and booleans
	return string(data)
}

// A Recorder stores a shape with the first event that a process writes in it. Goroutines may share it.
type Recorder struct {
	registry *engine.Registry
	recorded map[shape.Event]*atomic.Bool
}

// NewRecorder returns the recorder for a build's events.
func NewRecorder(registry *engine.Registry) *Recorder {
	r := &Recorder{registry, map[shape.Event]*atomic.Bool{}}
	for _, reader := range registry.Release().Readers {
		r.recorded[reader.Event] = new(atomic.Bool)
	}
	return r
}

// Queue adds the shapes of those events that may be the first of their kind. Call committed once the transaction has.
func (r *Recorder) Queue(b *pgx.Batch, schema postgres.Schema, events []event.Record) (committed func()) {
	first := map[shape.Event]*event.Record{}
	for i := range events {
		if e := shape.EventOf(&events[i]); !r.recorded[e].Load() {
			first[e] = &events[i]
		}
	}
	for _, e := range slices.SortedFunc(maps.Keys(first), byName) { // in one order, so that two commits cannot deadlock
		queueShape(b, schema, example{first[e], r.registry.Written(e)}, false)
	}
	return func() {
		for e := range first {
			r.recorded[e].Store(true)
		}
	}
}
