package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Backlog is what awaits the relay.
type Backlog struct {
	Events      Queue `json:"events"`
	DeadLetters Queue `json:"dead_letters"` // changes that their stream does not show yet
	Messages    Queue `json:"messages"`     // held and set-aside ones included, and owed commands that NATS does not have
	Scheduled   int64 `json:"scheduled"`    // messages that have not joined Messages yet
	HeldKeys    int64 `json:"held_keys"`    // keys whose first message was refused, and will be tried again
	SetAside    int64 `json:"set_aside"`    // messages that need an operator; each holds up its key

	// StreamUnknown means that NATS could not be asked, so Events leaves out
	// those that have a position and have not reached the stream.
	StreamUnknown bool `json:"stream_unknown,omitempty"`
}

// A Queue is one part of a [Backlog].
type Queue struct {
	Count         int64   `json:"count"`
	OldestSeconds float64 `json:"oldest_seconds"`
}

// ReadBacklog measures a namespace's backlog. It needs no running relay. Js may
// be nil, and a failure of NATS is no error: see Backlog.StreamUnknown.
func ReadBacklog(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) (Backlog, error) {
	stream, known := eventStreamState(ctx, js, namespace)
	backlog := Backlog{StreamUnknown: !known}
	schema := postgres.Schema(namespace)
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('jit', 'off', true)`)
	measure := func(q *Queue, count, from string) {
		b.Queue(schema.SQL(`SELECT coalesce(` + count + `, 0), ` + secondsSince("min(created_at)") + ` FROM ` + from)).
			QueryRow(scanInto(&q.Count, &q.OldestSeconds))
	}
	measure(&backlog.Events, "sum(cardinality(versions))", "settle.event_outbox")
	measure(&backlog.DeadLetters, "count(*)", "settle.dead_letter_outbox")
	measure(&backlog.Messages, "count(*)", `(
		SELECT created_at FROM settle.outbox UNION ALL SELECT created_at FROM settle.obligations WHERE sequence IS NULL AND reaction IS NULL) unsent`)
	b.Queue(schema.SQL(`
		SELECT (SELECT count(*) FROM settle.outbox_schedule), count(retry_at), count(*) - count(retry_at) FROM settle.outbox_holds WHERE error <> ''`),
	).QueryRow(scanInto(&backlog.Scheduled, &backlog.HeldKeys, &backlog.SetAside))
	var positioned Queue
	if known {
		var at offset
		offsets := &pgx.Batch{}
		offsets.Queue(schema.SQL(selectOffset), int64(stream.State.LastSeq), stream.Created).QueryRow(scanInto(&at.sequence, &at.position))
		if err := send(ctx, db, "measure the outbox", offsets); err != nil {
			return Backlog{}, err
		}
		published := at.positionAt(int64(stream.State.LastSeq))
		b.Queue(schema.SQL(`
			SELECT greatest((`+eventlog.SelectEnd+`) - $1::bigint, 0), `+secondsSince(`(
				SELECT coalesce(imported_at, recorded_at) FROM (`+string(eventlog.Logged)+`) first JOIN settle.events USING (stream, version))`)),
			published, published+1,
		).QueryRow(scanInto(&positioned.Count, &positioned.OldestSeconds))
	}
	if err := send(ctx, db, "measure the outbox", b); err != nil {
		return Backlog{}, err
	}
	backlog.Events.Count += positioned.Count
	backlog.Events.OldestSeconds = max(backlog.Events.OldestSeconds, positioned.OldestSeconds)
	return backlog, nil
}

func secondsSince(instant string) string {
	return `greatest(extract(epoch FROM now() - ` + instant + `), 0)::float8`
}

// eventStreamState describes a missing stream as an empty one.
func eventStreamState(ctx context.Context, js jetstream.JetStream, namespace wire.Namespace) (info jetstream.StreamInfo, known bool) {
	const timeout = 2 * time.Second // leaves time, within a scrape, for PostgreSQL
	if js == nil || !js.Conn().IsConnected() {
		return info, false
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stream, err := js.Stream(ctx, namespace.EventStream())
	if err != nil {
		return info, errors.Is(err, jetstream.ErrStreamNotFound)
	}
	return *stream.CachedInfo(), true
}
