package timeline

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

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
		ORDER BY j.seq DESC`), stream.String(), through, limit).Query(collect(into))
}

// causes finds the decisions that appended events. Most are the stream's own.
// An event does not name the stream of any other, so that is found by its time.
func (r Reader) causes(ctx context.Context, stream event.StreamID, events []event.Record) ([]*Decision, error) {
	var found []*Decision
	commandID := func(e *event.Record) string { return e.CommandID }
	b := postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(`
		SELECT `+journal.Columns+`, NULL::bigint
		FROM (SELECT DISTINCT unnest($2::text[])) AS want (command_id)
		CROSS JOIN LATERAL (
			SELECT * FROM settle.journal WHERE stream = $1::text AND command_id = want.command_id AND appended > 0 OFFSET 0) j`),
		stream.String(), postgres.Column(events, commandID)).Query(collect(&found))
	if err := r.DB.SendBatch(ctx, b).Close(); err != nil {
		return nil, postgres.Classify("read the journal", err)
	}
	foreign := slices.DeleteFunc(slices.Clone(events), func(e event.Record) bool { return e.CommandID == "" || causeOf(e, found) != nil })
	if len(foreign) == 0 {
		return found, nil
	}
	b = postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(`
		SELECT `+journal.Columns+`, NULL::bigint
		FROM (SELECT DISTINCT * FROM unnest($1::timestamptz[], $2::text[])) AS want (decided_at, command_id)
		CROSS JOIN LATERAL (SELECT * FROM settle.journal WHERE decided_at = want.decided_at OFFSET 0) j
		WHERE j.command_id = want.command_id AND j.outcome = 'applied' AND j.detail IS NOT NULL`),
		postgres.Column(foreign, func(e *event.Record) time.Time { return e.Time }), postgres.Column(foreign, commandID)).Query(collect(&found))
	err := r.DB.SendBatch(ctx, b).Close()
	return found, postgres.Classify("read the journal", err)
}

func collect(into *[]*Decision) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		for rows.Next() {
			var letter *int64
			e, err := journal.Scan(rows, &letter)
			if err != nil {
				return err
			}
			d := &Decision{
				Key: e.Key, N: e.N, Command: e.Command, Outcome: e.Outcome, Attempt: e.Attempt, Build: e.Build,
				Redriven: e.Redrive != uuid.Nil, Handled: e.Handled, Body: e.Body, Failure: e.Failure, entry: e,
			}
			if letter != nil {
				d.DeadLetter = *letter
			}
			*into = append(*into, d)
		}
		return rows.Err()
	}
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
	heads, start := []Head{}, aggregate+"/"+prefix
	b := postgres.NewPinnedBatch()
	// The range is open above, so the rows past the prefix are dropped here.
	b.Queue(r.Schema.SQL(`
		SELECT stream, version FROM settle.streams
		WHERE stream >= $1::text AND stream > $2::text AND version > 0 ORDER BY stream LIMIT $3::integer`),
		start, aggregate+"/"+after, limit,
	).Query(func(rows pgx.Rows) error {
		var (
			stream  string
			version int64
		)
		_, err := pgx.ForEachRow(rows, []any{&stream, &version}, func() error {
			if strings.HasPrefix(stream, start) {
				heads = append(heads, Head{aggregate, event.ParseStreamID(stream).ID, version})
			}
			return nil
		})
		return err
	})
	err = r.DB.SendBatch(ctx, b).Close()
	return heads, postgres.Classify("find aggregates", err)
}
