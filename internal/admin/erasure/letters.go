package erasure

import (
	"bytes"
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// A letter is a dead letter with every body that it has had.
type letter struct {
	id      int64
	key     journal.Key
	message string
	headers []byte

	original, edited attempt
	actions          []action
}

// An attempt is a body as it was addressed. A nil body is none.
type attempt struct {
	stream  event.StreamID
	command string
	body    []byte
}

type action struct {
	attempt
	token      string
	note       string
	hasChanges bool
	from       journal.Key
}

// checkLetters refuses letters that an operator cannot have meant.
func (e *Eraser) checkLetters(ctx context.Context, request Request) error {
	if len(request.Letters) == 0 {
		return nil
	}
	if len(request.Subjects) != 1 {
		return errors.Invalid("dead letters can be named for one person only")
	}
	missing, err := postgres.SelectValue[*int64](ctx, e.Pool, "read the dead letters",
		e.sql(`SELECT min(named) FROM unnest($1::bigint[]) named WHERE NOT EXISTS (SELECT FROM settle.dead_letters WHERE id = named)`), request.Letters)
	if err == nil && missing != nil {
		return errors.Invalid("there is no dead letter %d", *missing)
	}
	return err
}

func (x *erasure) blankLetters(ctx context.Context, found *findings) error {
	streams := x.streams(found)
	for key := range found.commands {
		streams = append(streams, key.Stream)
	}
	var id int64
	return x.scan(ctx, "the dead letters", `
		SELECT id FROM settle.dead_letters d
		WHERE id = ANY ($4::bigint[]) OR `+sharesID("stream")+` OR `+mayMention("body")+` OR `+mayMention("edited_body")+` OR `+mayBeRaw+`
		OR starts_with(stream, $6::text || '/') AND $6::text || '.' || command = ANY ($5::text[]) OR EXISTS (
			SELECT FROM settle.dead_letter_actions a
			WHERE a.dead_letter = d.id AND (`+sharesID("a.stream")+` OR `+sharesID("a.from_stream")+` OR `+mayMention("a.body")+`))
		ORDER BY id`,
		[]any{x.person.ID.ID, idsOf(streams), x.declared, x.confirmed, x.person.Commands(), x.person.ID.Aggregate},
		into([]any{&id}, func() error { return x.blankLetter(ctx, id, found) }))
}

// blankLetter looks at a letter without a lock, and again with one if it has to change.
func (x *erasure) blankLetter(ctx context.Context, id int64, found *findings) error {
	l, err := x.readLetter(ctx, x.Pool, id, "")
	if err != nil || l == nil {
		return postgres.Classify("read a dead letter", err)
	}
	changed, suspect := x.blankInMemory(l, found)
	if suspect {
		x.report.Suspected.DeadLetters = append(x.report.Suspected.DeadLetters, id)
	}
	if !changed {
		return nil
	}
	x.report.DeadLetters++
	return x.write(ctx, "a dead letter", func(tx pgx.Tx) error {
		l, err := x.readLetter(ctx, tx, id, "FOR UPDATE")
		if err != nil || l == nil {
			return err
		}
		x.blankInMemory(l, found)
		b := &pgx.Batch{}
		b.Queue(x.sql(`UPDATE settle.dead_letters SET body = $2::bytea, edited_body = $3::bytea, headers = $4::bytea, message = $5::text WHERE id = $1::bigint`),
			id, l.original.body, l.edited.body, l.headers, l.message)
		for _, a := range l.actions {
			b.Queue(x.sql(`UPDATE settle.dead_letter_actions SET body = $2::bytea, note = $3::text, changes = NULL WHERE token = $1::text::uuid`), a.token, a.body, a.note)
		}
		// The relay then replaces the letter's copy in the stream.
		b.Queue(x.sql(`INSERT INTO settle.dead_letter_outbox (letter) VALUES ($1::bigint)`), id)
		return tx.SendBatch(ctx, b).Close()
	})
}

// blankInMemory reports whether it has changed the letter, and whether it has left a body that resembles the
// person's. If one of the letter's bodies is the person's, so are the others, and the decisions that were made on them.
func (x *erasure) blankInMemory(l *letter, found *findings) (changed, suspect bool) {
	attempts := []*attempt{&l.original, &l.edited}
	for i := range l.actions {
		attempts = append(attempts, &l.actions[i].attempt)
	}
	attempts = slices.DeleteFunc(attempts, func(a *attempt) bool { return a.body == nil })
	_, concerned := found.commands[l.key]
	confirmed := slices.Contains(x.confirmed, l.id)
	theirs := slices.ContainsFunc(attempts, func(a *attempt) bool {
		_, about := x.person.Command(a.stream, a.command, a.body, false)
		return about
	}) || found.commands[l.key] || found.named[l.key] || confirmed
	suspect = !theirs && slices.ContainsFunc(attempts, func(a *attempt) bool {
		return x.quotes(a.body) || !x.Registry.Readable(a.stream.Aggregate, a.command, a.body) && x.resembles(a.body, found)
	})
	if !theirs && !concerned {
		return false, suspect
	}
	found.letters = append(found.letters, l.id)
	for _, a := range attempts {
		blanked, _ := x.person.Command(a.stream, a.command, a.body, theirs)
		if confirmed {
			blanked, found.adopted[l.key] = x.person.Adopt(a.stream, a.command, blanked), true
		}
		changed, a.body = found.note(a.body, blanked) || changed, blanked
	}
	if changed || confirmed {
		found.commands[l.key] = true
	}
	for _, a := range l.actions {
		if changed && a.from.CommandID != "" {
			found.commands[a.from], found.adopted[a.from] = true, confirmed
		}
	}
	for i := range l.actions {
		a := &l.actions[i]
		note := x.person.Text(a.note)
		changed, a.note = changed || a.hasChanges || note != a.note, note
	}
	headers := x.blankHeaderBlock(l.headers)
	changed = changed || l.message != engine.Erased || !bytes.Equal(headers, l.headers)
	l.message, l.headers = engine.Erased, headers
	return changed, suspect
}

func (x *erasure) blankHeaderBlock(block []byte) []byte {
	blanked := []byte{}
	for line := range strings.Lines(string(block)) {
		name, rest, _ := strings.Cut(line, ": ")
		value := strings.TrimRight(rest, "\r\n")
		blanked = append(blanked, line[:len(line)-len(rest)]+x.person.Header(name, value)+rest[len(value):]...)
	}
	return blanked
}

// readLetter returns nil if the letter has been deleted.
func (x *erasure) readLetter(ctx context.Context, db postgres.Querier, id int64, lock string) (*letter, error) {
	var (
		l       = &letter{id: id}
		subject []byte
	)
	b := &pgx.Batch{}
	b.Queue(x.sql(`SELECT stream, journal_id, command, message, headers, subject, body, edited_body FROM settle.dead_letters WHERE id = $1::bigint `+lock), id).
		QueryRow(func(row pgx.Row) error {
			return row.Scan(postgres.Stream(&l.key.Stream), &l.key.CommandID, &l.edited.command, &l.message, &l.headers, &subject, &l.original.body, &l.edited.body)
		})
	b.Queue(x.sql(`
		SELECT token::text, note, changes IS NOT NULL, stream, coalesce(command, ''), body, from_stream, coalesce(from_journal_id, '')
		FROM settle.dead_letter_actions WHERE dead_letter = $1::bigint`), id,
	).Query(postgres.CollectInto(&l.actions, func(row pgx.CollectableRow) (a action, err error) {
		err = row.Scan(&a.token, &a.note, &a.hasChanges, postgres.Stream(&a.stream), &a.command, &a.body, postgres.Stream(&a.from.Stream), &a.from.CommandID)
		return a, err
	}))
	err := db.SendBatch(ctx, b).Close()
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil
	}
	l.edited.stream = l.key.Stream
	l.original.stream, l.original.command = x.addressed(string(subject))
	return l, err
}
