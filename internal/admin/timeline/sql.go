package timeline

import (
	"context"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"golang.org/x/text/unicode/norm"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// eventsAfter returns the version after which a page's events begin. Going back from
// a version, they end with the limit, or with the event that spends maxPageBytes.
func (r Reader) eventsAfter(ctx context.Context, stream event.StreamID, through int64, limit int) (after int64, err error) {
	b := postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(`
		SELECT coalesce((
			SELECT version - 1 FROM (
				SELECT version, sum(octet_length(data::text) + coalesce(octet_length(headers::text), 0))
				                OVER (ORDER BY version DESC ROWS UNBOUNDED PRECEDING) AS bytes
				FROM settle.events WHERE stream = $1::text AND version > $2::bigint AND version <= $3::bigint) sizes
			WHERE bytes >= $4::bigint ORDER BY version DESC LIMIT 1), $2::bigint)`),
		stream.String(), max(through-int64(limit), 0), through, maxPageBytes,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&after) })
	err = r.DB.SendBatch(ctx, b).Close()
	return after, postgres.Classify("read the timeline", err)
}

// queueEventless reads the decisions that left no event, newest first. They end with the
// limit, or with the one that spends maxPageBytes, and more says whether there are older ones.
func (r Reader) queueEventless(b *pgx.Batch, stream event.StreamID, through int64, limit int, into *[]*Decision, more *bool) {
	b.Queue(r.Schema.SQL(`
		SELECT `+journal.Columns+`, CASE WHEN j.outcome IN ('rejected', 'dead_lettered') THEN (
			SELECT min(d.id) FROM settle.dead_letters d
			WHERE d.stream = j.stream AND d.status IN ('open', 'redriving') AND d.journal_id = j.command_id AND d.n = j.n) END, j.more
		FROM (
			SELECT *, lead(seq) OVER newer IS NOT NULL AS more,
			       sum(coalesce(octet_length(body), 0) + coalesce(octet_length(detail::text), 0)) OVER newer AS bytes
			FROM settle.journal WHERE stream = $1::text AND appended = 0 AND seq <= $2::bigint
			WINDOW newer AS (ORDER BY seq DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
			ORDER BY seq DESC LIMIT $3::integer) j
		WHERE coalesce(j.bytes, 0) < $4::bigint ORDER BY j.seq DESC`), stream.String(), through, limit, maxPageBytes,
	).Query(postgres.CollectInto(into, func(row pgx.CollectableRow) (*Decision, error) {
		var letter pgtype.Int8
		e, err := journal.Scan(row, &letter, more)
		return newDecision(e, letter.Int64), err
	}))
}

// causes finds the decisions that appended events.
func (r Reader) causes(ctx context.Context, stream event.StreamID, events []event.Record) ([]*Decision, error) {
	writers, err := journal.FindWriters(ctx, r.DB, r.Schema, stream, events)
	return postgres.Column(writers, func(e *journal.Entry) *Decision { return newDecision(*e, 0) }), err
}

func newDecision(e journal.Entry, letter int64) *Decision {
	return &Decision{
		Key: e.Key, N: e.N, Command: e.Command, Outcome: e.Outcome, Attempt: e.Attempt, Build: e.Build,
		Redriven: e.Redrive != uuid.Nil, Handled: e.Handled, Body: e.Body, Failure: e.Failure, DeadLetter: letter, entry: e,
	}
}

// A Head is an aggregate that has events.
type Head struct {
	Aggregate   string `json:"aggregate"`
	AggregateID string `json:"aggregate_id"`
	Version     int64  `json:"version"`
}

// Find lists up to limit aggregates of one kind whose ids start with prefix, in
// byte order, beginning after an id. An accent matches whether it is composed with its letter or not.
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
	heads := []Head{}
	for _, spelling := range slices.Compact([]string{norm.NFC.String(prefix), prefix, norm.NFD.String(prefix)}) {
		found, err := r.findExactly(ctx, aggregate, spelling, after, limit)
		if err != nil {
			return nil, err
		}
		heads = append(heads, found...)
	}
	slices.SortFunc(heads, func(a, b Head) int { return strings.Compare(a.AggregateID, b.AggregateID) })
	heads = slices.Compact(heads)
	return heads[:min(len(heads), limit)], nil
}

func (r Reader) findExactly(ctx context.Context, aggregate, prefix, after string, limit int) ([]Head, error) {
	// The prefix is tested after the LIMIT, so that the scan does not go on to the end of the index.
	return postgres.Select(ctx, r.DB, "find aggregates", pgx.RowToStructByPos[Head], r.Schema.SQL(`
		SELECT $1::text, substr(stream, length($1::text) + 2), version FROM (
			SELECT stream, version FROM settle.streams
			WHERE stream >= $2::text AND stream > $3::text AND version > 0 ORDER BY stream LIMIT $4::integer) page
		WHERE starts_with(stream, $2::text) ORDER BY stream`),
		aggregate, aggregate+"/"+prefix, aggregate+"/"+after, limit)
}
