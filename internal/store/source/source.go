// Package source is the table of how far each source has read its stream.
package source

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Declared is a source that a running consumer has.
type Declared struct {
	Name string
	wire.SourceDeclaration
}

// QueueDeclared lists the sources that are to be read.
func QueueDeclared(b *pgx.Batch, schema postgres.Schema, into *[]Declared) {
	b.Queue(schema.SQL(`SELECT name, declaration::json FROM settle.declared_sources`)).
		Query(postgres.CollectInto(into, func(row pgx.CollectableRow) (d Declared, err error) {
			err = row.Scan(&d.Name, &d.SourceDeclaration)
			return d, err
		}))
}

// A Place is how far a source has read.
type Place struct {
	Sequence uint64 // of the last message taken; 0 if none has been
	Stored   int64  // that message's time, in Unix nanoseconds

	Stream string // the name and creation time of the stream that was seen last
	Passed uint64 // no message of Stream up to this sequence is still to be taken
	Unread uint64
}

// QueueFind reads a source's place, and how long ago the source was first declared.
func QueueFind(b *pgx.Batch, schema postgres.Schema, name string, p *Place, age *time.Duration) {
	b.Queue(schema.SQL(`
		SELECT sequence, stored, stream, passed, coalesce(unread, 0), (extract(epoch FROM clock_timestamp() - declared_at) * 1e9)::bigint
		FROM settle.sources WHERE name = $1::text`), name,
	).QueryRow(func(row pgx.Row) error {
		return row.Scan(&p.Sequence, &p.Stored, &p.Stream, &p.Passed, &p.Unread, (*int64)(age))
	})
}

// QueueSave stores a source's place, and that its stream can be read.
func QueueSave(b *pgx.Batch, schema postgres.Schema, name string, p Place) {
	b.Queue(schema.SQL(`
		UPDATE settle.sources SET sequence = $2::bigint, stored = $3::bigint, stream = $4::text, passed = $5::bigint, unread = $6::bigint, problem = NULL
		WHERE name = $1::text`), name, p.Sequence, p.Stored, p.Stream, p.Passed, p.Unread)
}

// QueueProblem records why a source's stream cannot be read.
func QueueProblem(b *pgx.Batch, schema postgres.Schema, name, problem string) {
	const maxProblemBytes = 1024
	b.Queue(schema.SQL(`UPDATE settle.sources SET problem = $2::text, unread = NULL WHERE name = $1::text AND problem IS DISTINCT FROM $2::text`),
		name, wire.Printable(problem, maxProblemBytes))
}

// QueueMissed records that messages have left a source's stream unread.
func QueueMissed(b *pgx.Batch, schema postgres.Schema, name, which string) {
	b.Queue(schema.SQL(`UPDATE settle.sources SET missed = $2::text, missed_at = now() WHERE name = $1::text`), name, which)
}

// A Status is how a source is doing.
type Status struct {
	Name     string `json:"name"`
	Stream   string `json:"stream"`
	Filter   string `json:"filter"`
	Sequence int64  `json:"sequence"` // of the last message taken

	Unread        *int64  `json:"unread"`         // messages that wait in the stream; nil if that is not known
	Taken         int64   `json:"taken"`          // messages that wait for the source's function
	OldestSeconds float64 `json:"oldest_seconds"` // since the first of those was taken

	Problem  string     `json:"problem,omitempty"` // why the stream cannot be read
	Failure  string     `json:"failure,omitempty"` // why the first message is being retried
	Missed   string     `json:"missed,omitempty"`  // the latest messages that left the stream unread, within a week
	MissedAt *time.Time `json:"missed_at,omitempty"`
}

// Waiting counts the messages that the source is known not to have dealt with.
func (s Status) Waiting() int64 {
	if s.Unread == nil {
		return s.Taken
	}
	return s.Taken + *s.Unread
}

// List reports on the sources that the running consumers have, by name.
func List(ctx context.Context, db postgres.Querier, schema postgres.Schema) ([]Status, error) {
	rows, _ := db.Query(ctx, schema.SQL(`
		SELECT s.name, declaration::json ->> 'stream', declaration::json ->> 'filter', s.sequence, s.unread,
		       o.taken, coalesce(greatest(extract(epoch FROM now() - o.since), 0), 0)::float8,
		       coalesce(s.problem, ''), coalesce(o.reason, ''), coalesce(recent.missed, ''), recent.missed_at AT TIME ZONE 'UTC'
		FROM settle.sources s JOIN settle.declared_sources USING (name)
		LEFT JOIN LATERAL (SELECT s.missed, s.missed_at WHERE s.missed_at > now() - interval '7 days') recent ON true
		CROSS JOIN LATERAL (SELECT count(*), min(created_at), min(reason) FROM settle.obligations WHERE `+lanesOf(`s.name`)+`) o (taken, since, reason)
		ORDER BY s.name`))
	statuses, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Status])
	return statuses, postgres.Classify("read the sources", err)
}

// QueueTaken measures the messages that wait for a source's function.
func QueueTaken(b *pgx.Batch, schema postgres.Schema, name string, messages, bytes *int) {
	b.Queue(schema.SQL(`
		SELECT count(*), coalesce(sum(octet_length(body) + coalesce(octet_length(withheld), 0) + octet_length(headers::text)), 0)
		FROM settle.obligations WHERE `+lanesOf(`$1::text`)), name,
	).QueryRow(func(row pgx.Row) error { return row.Scan(messages, bytes) })
}

// lanesOf is the condition for the obligations of the source that an expression names.
func lanesOf(name string) string { return `lane > ` + name + ` || '.' AND lane < ` + name + ` || '/'` }
