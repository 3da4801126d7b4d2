package journal

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// Wrote reports whether the decision appended an event.
func (e *Entry) Wrote(record *event.Record) bool {
	return slices.ContainsFunc(e.Reads(), func(read Read) bool {
		return read.Stream == record.Stream && read.Version < record.Version && record.Version <= read.Version+int64(read.Appended)
	})
}

// FindWriters returns the decisions that appended events of one stream, and perhaps others: see [Entry.Wrote].
// Most are the stream's own. An event does not name the stream of its command, so a decision
// of another stream is found by the event's time.
func FindWriters(ctx context.Context, db postgres.Querier, schema postgres.Schema, stream event.StreamID, events []event.Record) ([]Entry, error) {
	scan := func(row pgx.CollectableRow) (Entry, error) { return Scan(row) }
	commandID := func(e *event.Record) string { return e.CommandID }
	found, err := postgres.Select(ctx, db, "read the journal", scan, schema.SQL(`
		SELECT `+Columns+`
		FROM (SELECT DISTINCT unnest($2::text[])) AS want (command_id)
		CROSS JOIN LATERAL (
			SELECT * FROM settle.journal WHERE stream = $1::text AND command_id = want.command_id AND appended > 0 OFFSET 0) j`),
		stream.String(), postgres.Column(events, commandID))
	if err != nil {
		return nil, err
	}
	foreign := slices.DeleteFunc(slices.Clone(events), func(record event.Record) bool {
		return record.CommandID == "" || slices.ContainsFunc(found, func(e Entry) bool { return e.Wrote(&record) })
	})
	if len(foreign) == 0 {
		return found, nil
	}
	others, err := postgres.Select(ctx, db, "read the journal", scan, schema.SQL(`
		SELECT `+Columns+`
		FROM (SELECT DISTINCT * FROM unnest($1::timestamptz[], $2::text[])) AS want (decided_at, command_id)
		CROSS JOIN LATERAL (SELECT * FROM settle.journal WHERE decided_at = want.decided_at OFFSET 0) j
		WHERE j.command_id = want.command_id AND j.outcome = 'applied' AND j.detail IS NOT NULL`),
		postgres.Column(foreign, func(e *event.Record) time.Time { return e.Time }), postgres.Column(foreign, commandID))
	return append(found, others...), err
}
