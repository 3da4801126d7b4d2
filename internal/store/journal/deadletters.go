package journal

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/store/postgres"
)

// A DeadLetter is a message as it arrived, with the entry that gave up on it.
type DeadLetter struct {
	*Entry
	Subject string // as the producer wrote it
	Headers []byte // see wire.EncodeHeaders
	GivenID string // the producer's command id, which the Entry's may not be

	// CloudEvent is the structured-mode event whose data is the Entry's body, or nil.
	// The letter keeps the event as its body, and the data as its edited body.
	CloudEvent []byte
}

// QueueLockActions makes redrives, discards, skips, swaps of read models and pruning take turns, until the transaction ends.
func QueueLockActions(b *pgx.Batch, schema postgres.Schema) {
	b.Queue(schema.SQL(`SELECT pg_advisory_xact_lock('settle.dead_letter_actions'::regclass::oid::integer, 0)`))
}

// QueueDeadLetters opens new dead letters. Their ids follow the order given.
func QueueDeadLetters(b *pgx.Batch, schema postgres.Schema, letters []DeadLetter) {
	if len(letters) == 0 {
		return
	}
	b.Queue(schema.SQL(`
		INSERT INTO settle.dead_letters (stream, journal_id, n, command, code, class, stage, message, attempts, failed_at,
		                                 cause, subject, headers, command_id, body, edited_body)
		SELECT stream, journal_id, n, command, code, class, stage, message, attempts, failed_at, cause, subject, headers, command_id,
		       coalesce(nullif(cloud_event, ''), body), CASE WHEN cloud_event <> '' THEN body END
		FROM unnest(`+failureArrays+`, $13::bytea[], $14::bytea[], $15::text[], $16::bytea[])
		     AS l (stream, journal_id, n, command, body, code, class, stage, message, attempts, failed_at, cause, subject, headers, command_id, cloud_event)`),
		append(failureColumns(postgres.Column(letters, func(l *DeadLetter) *Entry { return l.Entry })),
			postgres.Column(letters, func(l *DeadLetter) []byte { return []byte(l.Subject) }),
			postgres.Column(letters, func(l *DeadLetter) []byte { return append([]byte{}, l.Headers...) }),
			postgres.Column(letters, func(l *DeadLetter) string { return l.GivenID }),
			postgres.Column(letters, func(l *DeadLetter) []byte { return l.CloudEvent }),
		)...)
}

// QueueReopen opens again the dead letters whose redrives ended in these entries.
func QueueReopen(b *pgx.Batch, schema postgres.Schema, failures []*Entry) {
	if len(failures) == 0 {
		return
	}
	b.Queue(schema.SQL(`
		UPDATE settle.dead_letters d
		SET status = 'open', redrive = NULL, stream = f.stream, journal_id = f.journal_id, n = f.n, command = f.command,
		    edited_body = nullif(f.body, d.body), code = f.code, class = f.class, stage = f.stage, message = f.message,
		    attempts = f.attempts, failed_at = f.failed_at, cause = f.cause
		FROM unnest(`+failureArrays+`, $13::uuid[])
		     AS f (stream, journal_id, n, command, body, code, class, stage, message, attempts, failed_at, cause, token)
		JOIN settle.dead_letter_actions a USING (token)
		WHERE d.id = a.dead_letter AND d.redrive = f.token`),
		append(failureColumns(failures), postgres.UUIDColumn(failures, func(e **Entry) [16]byte { return (*e).Redrive }))...)
}

const failureArrays = `$1::text[], $2::text[], $3::integer[], $4::text[], $5::bytea[],
	$6::text[], $7::text[], $8::text[], $9::text[], $10::integer[], $11::timestamptz[], $12::bigint[]`

func failureColumns(entries []*Entry) []any {
	return []any{
		column(entries, func(e *Entry) string { return e.Stream.String() }),
		column(entries, func(e *Entry) string { return e.CommandID }),
		column(entries, func(e *Entry) int64 { return int64(e.N) }),
		column(entries, func(e *Entry) string { return e.Command }),
		column(entries, func(e *Entry) []byte { return e.Body }),
		column(entries, func(e *Entry) string { return string(e.Failure.Code) }),
		column(entries, func(e *Entry) string { return string(e.Failure.Class) }),
		column(entries, func(e *Entry) string { return string(e.Failure.Stage) }),
		column(entries, func(e *Entry) string { return e.Failure.Message }),
		column(entries, func(e *Entry) int64 { return int64(e.Attempt) }),
		column(entries, func(e *Entry) time.Time { return e.Time }),
		column(entries, (*Entry).cause),
	}
}

// QueueResolve closes the dead letters whose redrives have these tokens.
func QueueResolve(b *pgx.Batch, schema postgres.Schema, tokens []uuid.UUID) {
	if len(tokens) == 0 {
		return
	}
	b.Queue(schema.SQL(`
		UPDATE settle.dead_letters d SET status = 'resolved', redrive = NULL, closed_at = now()
		FROM settle.dead_letter_actions a
		WHERE a.token = ANY ($1::uuid[]) AND d.id = a.dead_letter AND d.redrive = a.token`), tokenColumn(tokens))
}

// A Redrive is an operator's request to run a dead letter again.
type Redrive struct {
	Key
	Token      uuid.UUID
	DeadLetter int64
	Current    bool // the redrive has not run yet
	Overtakes  bool // the redrive may run while an earlier letter of its aggregate is open
	Command    string
	Body       []byte
	Headers    []byte // of the original message
}

// QueueFindRedrives reads the redrives that have these tokens into the returned
// map, which is complete once the batch has run.
func QueueFindRedrives(b *pgx.Batch, schema postgres.Schema, tokens []uuid.UUID) map[uuid.UUID]*Redrive {
	found := map[uuid.UUID]*Redrive{}
	b.Queue(schema.SQL(`
		SELECT a.token, d.id, d.redrive IS NOT DISTINCT FROM a.token, a.overtakes, a.stream, a.journal_id, a.command, a.body, d.headers
		FROM settle.dead_letter_actions a JOIN settle.dead_letters d ON d.id = a.dead_letter
		WHERE a.token = ANY ($1::uuid[]) AND a.action = 'redrive'`), tokenColumn(tokens),
	).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			var (
				r      Redrive
				stream string
			)
			if err := rows.Scan(&r.Token, &r.DeadLetter, &r.Current, &r.Overtakes, &stream, &r.CommandID, &r.Command, &r.Body, &r.Headers); err != nil {
				return err
			}
			r.Stream = event.ParseStreamID(stream)
			found[r.Token] = &r
		}
		return rows.Err()
	})
	return found
}

func tokenColumn(tokens []uuid.UUID) any {
	return postgres.UUIDColumn(tokens, func(t *uuid.UUID) [16]byte { return *t })
}

// QueueFindStops reads, for each stream that has one, the id of its oldest
// unresolved dead letter other than a business rejection. The returned map is
// complete once the batch has run.
func QueueFindStops(b *pgx.Batch, schema postgres.Schema, streams []event.StreamID) map[event.StreamID]int64 {
	// With "stream = want", any index on id would give the order, and the planner
	// takes one if most letters are of a few streams. It then reads every letter.
	return queueFindOldest(b, schema, streams, `
		SELECT want, oldest.id FROM unnest($1::text[]) AS want
		CROSS JOIN LATERAL (
			SELECT id FROM settle.dead_letters
			WHERE stream BETWEEN want AND want AND status IN ('open', 'redriving') AND code <> 'rejected'
			ORDER BY stream, id LIMIT 1) oldest`)
}

// QueueFindOpenBefore reads, for each stream in before, the id of its oldest open dead
// letter other than a business rejection, if that id is lower than the one given. The
// returned map is complete once the batch has run.
func QueueFindOpenBefore(b *pgx.Batch, schema postgres.Schema, before map[event.StreamID]int64) map[event.StreamID]int64 {
	streams := slices.Collect(maps.Keys(before))
	return queueFindOldest(b, schema, streams, `
		SELECT want.stream, oldest.id FROM unnest($1::text[], $2::bigint[]) AS want (stream, before)
		CROSS JOIN LATERAL (
			SELECT id FROM settle.dead_letters
			WHERE stream >= want.stream AND (stream, id) < (want.stream, want.before) AND status = 'open' AND code <> 'rejected'
			ORDER BY stream, id LIMIT 1) oldest`,
		postgres.Column(streams, func(stream *event.StreamID) int64 { return before[*stream] }))
}

// queueFindOldest runs a query whose first argument is the streams, and whose rows are a stream and a letter's id.
func queueFindOldest(b *pgx.Batch, schema postgres.Schema, streams []event.StreamID, sql string, more ...any) map[event.StreamID]int64 {
	oldest := map[event.StreamID]int64{}
	if len(streams) == 0 {
		return oldest
	}
	b.Queue(schema.SQL(sql), append([]any{postgres.Column(streams, (*event.StreamID).String)}, more...)...).Query(func(rows pgx.Rows) error {
		var (
			stream string
			id     int64
		)
		_, err := pgx.ForEachRow(rows, []any{&stream, &id}, func() error {
			oldest[event.ParseStreamID(stream)] = id
			return nil
		})
		return err
	})
	return oldest
}

// BehindError is why a redrive does not run while an earlier letter of its aggregate is open.
func BehindError(earlier int64) error {
	return newerr.Lock(errors.CodeLockPoisoned, "", fmt.Errorf("it would run ahead of dead letter %d, which has failed again: redrive or discard that first", earlier))
}

// ConflictPrefix starts every [ConflictID].
const ConflictPrefix = "conflict-"

// ConflictID returns the id that a command is given when another command has its id.
// The same command with the same JSON value always gets the same ConflictID.
func ConflictID(commandID, command string, data []byte) string {
	value, ok := body.Canonical(data)
	if !ok {
		value = data
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %s", commandID, command, value))
	return ConflictPrefix + hex.EncodeToString(sum[:12])
}
