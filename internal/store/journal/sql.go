package journal

import (
	"bytes"
	"encoding/json"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

// Columns is the select list that [Scan] reads, for the journal under the alias j.
const Columns = `j.stream, j.command_id, j.seq, j.n, j.attempt, j.command, j.outcome, j.decided_at, j.build, j.handled,
	coalesce(j.version, -1), j.appended, j.body, j.body_digest, j.digest, j.detail::text`

// Scan reads a row that starts with [Columns]. Any further columns go to more.
func Scan(row pgx.Row, more ...any) (Entry, error) {
	var (
		e      Entry
		stream string
		detail *string
	)
	err := row.Scan(append([]any{
		&stream, &e.CommandID, &e.Seq, &e.N, &e.Attempt, &e.Command, (*string)(&e.Outcome), &e.Time, &e.Build, &e.Handled,
		&e.Version, &e.Appended, &e.Body, &e.BodyDigest, &e.Digest, &detail,
	}, more...)...)
	if err != nil {
		return e, err
	}
	e.Stream, e.Time = event.ParseStreamID(stream), e.Time.UTC()
	if detail != nil {
		if err := json.Unmarshal([]byte(*detail), &e.Detail); err != nil {
			return e, newerr.Repository(errors.CodeEncoding, "read the journal", err)
		}
	}
	return e, nil
}

// QueueFind reads the entries of those keys that have any into the returned
// map, oldest first. The map is complete once the batch has run.
func QueueFind(b *pgx.Batch, schema postgres.Schema, keys []Key) map[Key][]Entry {
	found := map[Key][]Entry{}
	b.Queue(schema.SQL(`
		SELECT `+Columns+`
		FROM unnest($1::text[], $2::text[]) AS want (stream, command_id)
		CROSS JOIN LATERAL (
			SELECT * FROM settle.journal WHERE stream = want.stream AND command_id = want.command_id ORDER BY n OFFSET 0) j`),
		postgres.Column(keys, func(k *Key) string { return k.Stream.String() }),
		postgres.Column(keys, func(k *Key) string { return k.CommandID }),
	).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			e, err := Scan(rows)
			if err != nil {
				return err
			}
			known := found[e.Key]
			if !slices.ContainsFunc(known, func(k Entry) bool { return k.N == e.N }) { // a key may be asked for twice
				found[e.Key] = append(known, e)
			}
		}
		return rows.Err()
	})
	return found
}

// QueueAppend adds entries, in order. See [IsAlreadyDecided] for how it can fail.
func QueueAppend(b *pgx.Batch, schema postgres.Schema, entries []*Entry) error {
	if len(entries) == 0 {
		return nil
	}
	var details []string // as far as the last entry that has any; unnest pads it
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false) // lookups keep the bytes that the digest covers
	for i, e := range entries {
		if e.empty() {
			continue
		}
		buffer.Reset()
		if err := encoder.Encode(&e.Detail); err != nil {
			return newerr.Repository(errors.CodeEncoding, "write the journal", err)
		}
		details = append(append(details, make([]string, i-len(details))...), string(bytes.TrimSpace(buffer.Bytes())))
	}
	b.Queue(schema.SQL(`
		INSERT INTO settle.journal (stream, command_id, n, attempt, command, outcome, decided_at, build, handled,
		                            version, appended, body, digest, detail)
		SELECT stream, command_id, coalesce(n, ($3::integer[])[1]), coalesce(attempt, ($4::integer[])[1]), coalesce(command, ($5::text[])[1]),
		       coalesce(outcome, ($6::text[])[1]), decided_at, coalesce(build, ($8::text[])[1]), coalesce(handled, ($9::boolean[])[1]),
		       nullif(version, -1), coalesce(appended, ($11::integer[])[1]), body, digest, nullif(detail, '')::json
		FROM (SELECT unnest($1::text[]), unnest($2::text[]), unnest($3::integer[]), unnest($4::integer[]), unnest($5::text[]),
		             unnest($6::text[]), unnest($7::timestamptz[]), unnest($8::text[]), unnest($9::boolean[]),
		             unnest($10::bigint[]), unnest($11::integer[]), unnest($12::bytea[]), unnest($13::bytea[]), unnest($14::text[])
		) entry (stream, command_id, n, attempt, command, outcome, decided_at, build, handled, version, appended, body, digest, detail)`),
		column(entries, func(e *Entry) string { return e.Stream.String() }),
		column(entries, func(e *Entry) string { return e.CommandID }),
		repeated(entries, func(e *Entry) int64 { return int64(e.N) }),
		repeated(entries, func(e *Entry) int64 { return int64(e.Attempt) }),
		repeated(entries, func(e *Entry) string { return e.Command }),
		repeated(entries, func(e *Entry) string { return string(e.Outcome) }),
		column(entries, func(e *Entry) time.Time { return e.Time }),
		repeated(entries, func(e *Entry) string { return e.Build }),
		repeated(entries, func(e *Entry) bool { return e.Handled }),
		column(entries, func(e *Entry) int64 { return e.Version }),
		repeated(entries, func(e *Entry) int64 { return int64(e.Appended) }),
		column(entries, func(e *Entry) []byte { return e.Body }),
		column(entries, func(e *Entry) []byte { return e.Digest }),
		details,
	)
	return nil
}

// IsAlreadyDecided reports whether an append failed because another
// transaction added the same decision first. That happens after a commit whose
// answer was lost: read the journal again.
func IsAlreadyDecided(err error) bool { return postgres.IsDuplicateKey(err, "journal_pkey") }

func column[Field any](entries []*Entry, field func(*Entry) Field) []Field {
	return postgres.Column(entries, func(e **Entry) Field { return field(*e) })
}

func repeated[Field comparable](entries []*Entry, field func(*Entry) Field) []Field {
	return postgres.Repeated(entries, func(e **Entry) Field { return field(*e) })
}
