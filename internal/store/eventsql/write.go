// Package eventsql holds the event store's statements. Each works on many
// streams at once and is queued on a pgx batch, so that a caller can put a
// whole transaction into one or two round trips.
package eventsql

import (
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// A Move changes the head of a stream.
type Move struct {
	Stream event.StreamID
	From   int64 // the version that the head is believed to have
	By     int64 // 0 only locks the head
}

// QueueMoves locks the heads in key order, creating the absent ones, and moves
// each by its amount. It calls stale for each head that was not at From, with
// the version that it had. That head is moved all the same: the caller must
// move it again or roll back. No stream may be named twice.
func QueueMoves(b *pgx.Batch, schema postgres.Schema, moves []Move, stale func(event.StreamID, int64)) {
	streams, by := make([]string, len(moves)), make([]int64, len(moves))
	index := make(map[string]int, len(moves))
	for i, m := range moves {
		streams[i], by[i] = m.Stream.String(), m.By
		index[streams[i]] = i
	}
	var (
		stream  string
		version int64
	)
	b.Queue(schema.SQL(`
		INSERT INTO settle.streams AS head (stream, version)
		SELECT stream, by FROM unnest($1::text[], $2::bigint[]) AS move (stream, by) ORDER BY stream COLLATE "C"
		ON CONFLICT (stream) DO UPDATE SET version = head.version + excluded.version
		RETURNING stream, version`), streams, by,
	).Query(postgres.ForEach([]any{&stream, &version}, func() error {
		if m := moves[index[stream]]; version != m.From+m.By {
			stale(m.Stream, version-m.By)
		}
		return nil
	}))
}

// QueueExactMoves is [QueueMoves] for a transaction that does not wait for the
// answer. The statement fails if any head was not at From.
func QueueExactMoves(b *pgx.Batch, schema postgres.Schema, moves []Move) {
	if len(moves) == 0 {
		return
	}
	type head struct {
		stream string
		by, to int64
	}
	heads := postgres.Column(moves, func(m *Move) head { return head{m.Stream.String(), m.By, m.From + m.By} })
	slices.SortFunc(heads, func(a, b head) int { return strings.Compare(a.stream, b.stream) })
	b.Queue(schema.SQL(`
		WITH moved AS (
			INSERT INTO settle.streams AS head (stream, version) SELECT unnest($1::text[]), unnest($2::bigint[])
			ON CONFLICT (stream) DO UPDATE SET version = head.version + excluded.version
			RETURNING stream, version)
		SELECT settle.fail_as_stale() WHERE ARRAY(SELECT version FROM moved ORDER BY stream) <> $3::bigint[]`),
		postgres.Column(heads, func(h *head) string { return h.stream }),
		postgres.Column(heads, func(h *head) int64 { return h.by }),
		postgres.Column(heads, func(h *head) int64 { return h.to }),
	)
}

const insertEvents = `
	INSERT INTO settle.events (stream, version, id, type, schema_version, data, recorded_at,
	                           command_id, correlation_id, causation_id, traceparent, imported_at, headers)
	SELECT unnest($1::text[]), unnest($2::bigint[]), unnest($3::uuid[]), unnest($4::text[]), unnest($5::integer[]),
	       unnest($6::text[])::json, unnest($7::timestamptz[]),
	       nullif(unnest($8::text[]), ''), nullif(unnest($9::text[]), ''), nullif(unnest($10::text[]), ''), nullif(unnest($11::text[]), ''),
	       nullif(unnest($12::text[]), '')::timestamptz, nullif(unnest($13::text[]), '')::json`

// QueueEvents stores events and puts them in the outbox, in the order given.
// The transaction must already have moved their streams' heads.
func QueueEvents(b *pgx.Batch, schema postgres.Schema, events []event.Record) {
	if len(events) > 0 {
		b.Queue(schema.SQL(`
			WITH queued AS (INSERT INTO settle.event_outbox (streams, versions) VALUES ($1::text[], $2::bigint[]))`+insertEvents), columns(events)...)
	}
}

// QueuePlacedEvents is [QueueEvents] that gives the events their positions if it can do so at once, and then
// sets placed to the last. The transaction must be READ COMMITTED and hold the gate. It locks
// the log, so it must commit or roll back next, in the same round trip.
func QueuePlacedEvents(b *pgx.Batch, schema postgres.Schema, events []event.Record, placed *int64) {
	if len(events) > 0 {
		b.Queue(schema.SQL(`
			WITH stored AS (`+insertEvents+` RETURNING true)
			SELECT settle.place_events($1::text[], $2::bigint[]) FROM stored HAVING count(*) > 0`), columns(events)...,
		).QueryRow(func(row pgx.Row) error { return row.Scan(placed) })
	}
}

// columns returns the arguments of insertEvents.
func columns(events []event.Record) []any {
	return []any{
		postgres.Column(events, func(e *event.Record) string { return e.Stream.String() }),
		postgres.Column(events, func(e *event.Record) int64 { return e.Version }),
		postgres.UUIDColumn(events, func(e *event.Record) [16]byte { return e.ID }),
		postgres.Column(events, func(e *event.Record) string { return e.Type }),
		postgres.Column(events, func(e *event.Record) int64 { return int64(e.SchemaVersion) }),
		postgres.Column(events, func(e *event.Record) string { return string(e.Data) }),
		postgres.Column(events, func(e *event.Record) time.Time { return e.Time }),
		postgres.Column(events, func(e *event.Record) string { return e.CommandID }),
		optional(events, func(e *event.Record) string { return e.CorrelationID }),
		optional(events, func(e *event.Record) string { return e.CausationID }),
		optional(events, func(e *event.Record) string { return e.Traceparent }),
		optional(events, importedAt),
		optional(events, func(e *event.Record) string { return e.Headers.String() }),
	}
}

// optional returns a column that is often empty. If it is empty for every event it is nil, which unnest pads with NULL.
func optional(events []event.Record, value func(*event.Record) string) []string {
	for i := range events {
		if value(&events[i]) != "" {
			return postgres.Column(events, value)
		}
	}
	return nil
}

// importedAt is the text of the column imported_at, which PostgreSQL reads by its own clock.
func importedAt(e *event.Record) string {
	if e.Imported {
		return "now"
	}
	return ""
}

// A Snapshot is a stream's folded state at one version.
type Snapshot struct {
	Stream  event.StreamID
	Version int64
	Shape   string
	State   []byte
}

// QueueSnapshots replaces the streams' snapshots. The transaction must hold
// their heads, and no stream may be named twice.
func QueueSnapshots(b *pgx.Batch, schema postgres.Schema, snapshots []Snapshot) {
	if len(snapshots) == 0 {
		return
	}
	b.Queue(schema.SQL(`
		INSERT INTO settle.snapshots (stream, version, shape, state)
		SELECT * FROM unnest($1::text[], $2::bigint[], $3::text[], $4::bytea[])
		ON CONFLICT (stream) DO UPDATE SET version = excluded.version, shape = excluded.shape, state = excluded.state`),
		postgres.Column(snapshots, func(s *Snapshot) string { return s.Stream.String() }),
		postgres.Column(snapshots, func(s *Snapshot) int64 { return s.Version }),
		postgres.Column(snapshots, func(s *Snapshot) string { return s.Shape }),
		postgres.Column(snapshots, func(s *Snapshot) []byte { return s.State }),
	)
}

// QueueBusy finds which of the streams' heads another transaction has locked.
func QueueBusy(b *pgx.Batch, schema postgres.Schema, streams []event.StreamID, busy func(event.StreamID)) {
	var stream event.StreamID
	b.Queue(schema.SQL(`SELECT settle.busy_streams($1::text[])`), postgres.Column(streams, (*event.StreamID).String)).
		Query(postgres.ForEach([]any{postgres.Stream(&stream)}, func() error {
			busy(stream)
			return nil
		}))
}
