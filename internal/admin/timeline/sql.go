package timeline

import (
	"context"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

func (r Reader) queueEventless(b *pgx.Batch, stream event.StreamID, through int64, limit int, into *[]*Decision) {
	b.Queue(r.Schema.SQL(`
		SELECT `+journal.Columns+`, CASE WHEN j.outcome IN ('rejected', 'dead_lettered') THEN (
			SELECT min(d.id) FROM settle.dead_letters d
			WHERE d.stream = j.stream AND d.status IN ('open', 'redriving') AND d.journal_id = j.command_id AND d.n = j.n) END
		FROM (
			SELECT * FROM settle.journal WHERE stream = $1::text AND appended = 0 AND seq <= $2::bigint
			ORDER BY seq DESC LIMIT $3::integer) j
		ORDER BY j.seq DESC`), stream.String(), through, limit).Query(postgres.CollectInto(into, scanDecision))
}

// causes finds the decisions that appended events. Most are the stream's own.
// An event does not name the stream of its command, so a decision of another
// stream is found by the event's time.
func (r Reader) causes(ctx context.Context, stream event.StreamID, events []event.Record) ([]*Decision, error) {
	commandID := func(e *event.Record) string { return e.CommandID }
	found, err := postgres.Select(ctx, r.DB, "read the journal", scanDecision, r.Schema.SQL(`
		SELECT `+journal.Columns+`, NULL::bigint
		FROM (SELECT DISTINCT unnest($2::text[])) AS want (command_id)
		CROSS JOIN LATERAL (
			SELECT * FROM settle.journal WHERE stream = $1::text AND command_id = want.command_id AND appended > 0 OFFSET 0) j`),
		stream.String(), postgres.Column(events, commandID))
	if err != nil {
		return nil, err
	}
	foreign := slices.DeleteFunc(slices.Clone(events), func(e event.Record) bool { return e.CommandID == "" || causeOf(e, found) != nil })
	if len(foreign) == 0 {
		return found, nil
	}
	others, err := postgres.Select(ctx, r.DB, "read the journal", scanDecision, r.Schema.SQL(`
		SELECT `+journal.Columns+`, NULL::bigint
		FROM (SELECT DISTINCT * FROM unnest($1::timestamptz[], $2::text[])) AS want (decided_at, command_id)
		CROSS JOIN LATERAL (SELECT * FROM settle.journal WHERE decided_at = want.decided_at OFFSET 0) j
		WHERE j.command_id = want.command_id AND j.outcome = 'applied' AND j.detail IS NOT NULL`),
		postgres.Column(foreign, func(e *event.Record) time.Time { return e.Time }), postgres.Column(foreign, commandID))
	return append(found, others...), err
}

// scanDecision reads [journal.Columns], and then the id of a dead letter or NULL.
func scanDecision(row pgx.CollectableRow) (*Decision, error) {
	var letter pgtype.Int8
	e, err := journal.Scan(row, &letter)
	return &Decision{
		Key: e.Key, N: e.N, Command: e.Command, Outcome: e.Outcome, Attempt: e.Attempt, Build: e.Build,
		Redriven: e.Redrive != uuid.Nil, Handled: e.Handled, Body: e.Body, Failure: e.Failure, DeadLetter: letter.Int64, entry: e,
	}, err
}

// A Head is an aggregate that has events.
type Head struct {
	Aggregate   string `json:"aggregate"`
	AggregateID string `json:"aggregate_id"`
	Version     int64  `json:"version"`
}

// Find lists up to limit aggregates of one kind whose ids start with prefix, in
// byte order, beginning after an id.
func (r Reader) Find(ctx context.Context, aggregate, prefix, after string, limit int) ([]Head, error) {
	err := wire.CheckName("aggregate name", aggregate)
	for _, id := range []string{prefix, after} {
		if id != "" {
			err = errors.Join(err, wire.CheckID("aggregate id", id))
		}
	}
	if err != nil {
		return nil, err
	}
	// The prefix is tested after the LIMIT, so that the scan does not go on to the end of the index.
	return postgres.Select(ctx, r.DB, "find aggregates", pgx.RowToStructByPos[Head], r.Schema.SQL(`
		SELECT $1::text, substr(stream, length($1::text) + 2), version FROM (
			SELECT stream, version FROM settle.streams
			WHERE stream >= $2::text AND stream > $3::text AND version > 0 ORDER BY stream LIMIT $4::integer) page
		WHERE starts_with(stream, $2::text) ORDER BY stream`),
		aggregate, aggregate+"/"+prefix, aggregate+"/"+after, limit)
}
