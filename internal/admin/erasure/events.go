package erasure

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// eventsPerCommit bounds how long an aggregate's commands wait for an erasure.
const eventsPerCommit = 100

// eventColumns are those of the table events that targetsOf scans.
const eventColumns = `stream, version, type, schema_version, data::text`

func targetsOf(e *event.Record) []any {
	return []any{postgres.Stream(&e.Stream), &e.Version, &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data)}
}

func (x *erasure) searchEvents(ctx context.Context, found *findings) error {
	var e event.Record
	return x.scan(ctx, "the events", `
		SELECT `+eventColumns+` FROM settle.events
		WHERE stream = $2::text
		   OR split_part(stream, '/', 1) || '.' || type = ANY ($3::text[]) AND `+mayMention(`convert_to(data::text, 'UTF8')`),
		[]any{x.person.ID.ID, x.person.ID.String(), x.person.Events()},
		into(targetsOf(&e), func() error {
			found.exists = found.exists || e.Stream == x.person.ID
			blanked, err := x.person.Event(&e)
			if err == nil && found.note(e.Data, blanked) {
				found.events[e.Stream] = append(found.events[e.Stream], e.Version)
				x.events[engine.NameOf(&e).String()] = true
			}
			if err == nil && e.Stream == x.person.ID && e.Type != event.ErasedType {
				eachString(blanked, func(text string) { found.untagged[text] = true })
			}
			return err
		}))
}

// searchShared finds which of the streams that have the person's data are other people's too.
func (x *erasure) searchShared(ctx context.Context, found *findings) error {
	var e event.Record
	return x.scan(ctx, "the events", `
		SELECT `+eventColumns+` FROM settle.events
		WHERE stream = ANY ($1::text[]) AND stream <> $2::text AND split_part(stream, '/', 1) || '.' || type = ANY ($3::text[])`,
		[]any{names(x.streams(found)), x.person.ID.String(), x.person.Events()},
		into(targetsOf(&e), func() error {
			found.shared[e.Stream] = found.shared[e.Stream] || x.person.IsAnothers(&e)
			return nil
		}))
}

func (x *erasure) blankEvents(ctx context.Context, found *findings) error {
	own := x.person.ID
	if found.exists && found.events[own] == nil && x.erased[own] == 0 { // subscribers are told even so
		if err := x.blankStream(ctx, own, []int64{}); err != nil {
			return err
		}
	}
	others := slices.DeleteFunc(slices.Collect(maps.Keys(found.events)), func(stream event.StreamID) bool { return stream == own })
	for _, stream := range append([]event.StreamID{own}, others...) { // the person's own first, since the others copy from it
		versions := found.events[stream]
		slices.Sort(versions)
		for some := range slices.Chunk(versions, eventsPerCommit) {
			if err := x.blankStream(ctx, stream, some); err != nil {
				return err
			}
			x.report.Events += len(some)
		}
	}
	return nil
}

// blankStream changes events as a command would add one: under the gate and the stream's head. The event
// that it adds makes every earlier state stale, so none can be decided on or snapshotted afterwards.
func (x *erasure) blankStream(ctx context.Context, stream event.StreamID, versions []int64) error {
	data, err := json.Marshal(event.Erased{Subject: x.person.ID, Versions: versions})
	if err != nil {
		return err
	}
	notice := event.Record{
		Stream: stream, ID: uuid.New(), Type: event.ErasedType, SchemaVersion: 1, Data: data, Time: time.Now().UTC().Truncate(time.Microsecond),
	}
	err = x.write(ctx, "events", func(tx pgx.Tx) error {
		b := postgres.NewPinnedBatch()
		gate := subscription.QueueGate(b, x.schema(), x.Registry)
		notice.Version = 1
		eventsql.QueueMoves(b, x.schema(), []eventsql.Move{{Stream: stream, By: 1}}, func(_ event.StreamID, head int64) { notice.Version = head + 1 })
		// The notice carries on the stream's headers, so that subscribers know the tenant.
		b.Queue(x.sql(`SELECT headers FROM settle.events WHERE stream = $1::text ORDER BY version DESC LIMIT 1`), stream.String()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&notice.Headers) })
		if err := tx.SendBatch(ctx, b).Close(); err != nil {
			return err
		}
		b = &pgx.Batch{}
		types, err := x.queueBlanks(ctx, tx, b, stream, versions)
		if err != nil {
			return err
		}
		if err := gate.QueueWrites(b, []event.Record{notice}); err != nil {
			return err
		}
		eventsql.QueueEvents(b, x.schema(), []event.Record{notice})
		b.Queue(x.sql(`DELETE FROM settle.snapshots WHERE stream = $1::text`), stream.String())
		b.Queue(x.sql(`INSERT INTO settle.erased_streams (erasure, stream, version, events) VALUES ($1::bigint, $2::text, $3::bigint, $4::text[])`),
			x.record.id, stream.String(), notice.Version, types)
		return tx.SendBatch(ctx, b).Close()
	})
	if err == nil {
		x.erased[stream] = notice.Version
	}
	return err
}

// queueBlanks queues the changes to some of a stream's events, and returns their types.
func (x *erasure) queueBlanks(ctx context.Context, tx pgx.Tx, b *pgx.Batch, stream event.StreamID, versions []int64) ([]string, error) {
	e, types := event.Record{}, []string{}
	rows, _ := tx.Query(ctx, x.sql(`SELECT `+eventColumns+` FROM settle.events WHERE stream = $1::text AND version = ANY ($2::bigint[])`),
		stream.String(), versions)
	_, err := pgx.ForEachRow(rows, targetsOf(&e), func() error {
		blanked, err := x.person.Event(&e)
		b.Queue(x.sql(`UPDATE settle.events SET data = $3::text::json WHERE stream = $1::text AND version = $2::bigint`), stream.String(), e.Version, string(blanked))
		types = append(types, engine.NameOf(&e).String())
		return err
	})
	slices.Sort(types)
	return slices.Compact(types), err
}
