package erasure

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// blankMessages blanks what is still to be sent, which is then sent as it is. It takes
// the tables in the order in which a message moves through them.
func (x *erasure) blankMessages(ctx context.Context, found *findings) error {
	streams := x.streams(found)
	own := slices.DeleteFunc(slices.Clone(streams), func(s event.StreamID) bool { return !x.owns(s, found) })
	lanes := func(streams []event.StreamID) []string { return postgres.Column(streams, laneOf) }
	for _, table := range []struct {
		name, key, body string
		keysOf          func([]event.StreamID) []string
	}{{"outbox_schedule", "key", "body", names}, {"outbox", "key", "body", names}, {"obligations", "lane", "coalesce(withheld, body)", lanes}} {
		err := x.scan(ctx, "the outbox", `
			SELECT id, message_id, topic, headers, whole, linked
			FROM settle.`+table.name+`,
			LATERAL (SELECT `+table.body+`, (`+table.key+` = ANY ($2::text[]) OR message_id = ANY ($3::text[])) IS TRUE) r (whole, linked)
			WHERE linked OR `+table.key+` = ANY ($5::text[]) OR `+mayMention("whole")+`
			   OR split_part(topic, '.', 2) = 'cmd' AND split_part(topic, '.', 3) <> ALL ($4::text[]) AND whole <> ''`,
			[]any{x.person.ID.ID, table.keysOf(own), found.messages, x.declared, table.keysOf(streams)},
			func(row pgx.Rows) error { return x.blankMessage(ctx, table.name, row, found) })
		if err != nil {
			return err
		}
	}
	return nil
}

func (x *erasure) blankMessage(ctx context.Context, table string, row pgx.Row, found *findings) error {
	var (
		id               int64
		messageID, topic string
		headers          map[string]string
		body             []byte
		about            bool
	)
	if err := row.Scan(&id, &messageID, &topic, &headers, &body, &about); err != nil {
		return err
	}
	blanked := body
	switch {
	case strings.HasPrefix(topic, string(x.Namespace)+".cmd."):
		stream, command := x.addressed(topic)
		if x.isRaw(stream) { // to blank it would lose what it says
			if table == "obligations" && command == wire.SourceCommand && id <= x.horizon && x.resembles(body, found) {
				found.raw = append(found.raw, id)
			}
			return nil
		}
		var named bool
		blanked, named = x.person.Command(stream, command, body, false)
		about = about || named
	case about:
		blanked = x.person.Message(body)
	case x.quotes(body):
		x.report.Suspected.Messages = append(x.report.Suspected.Messages, messageID)
	}
	blankedHeaders := x.blankHeaders(headers)
	if !about || !found.note(body, blanked) && maps.Equal(blankedHeaders, headers) {
		return nil
	}
	x.report.Messages++
	return x.exec(ctx, "a message", `UPDATE settle.`+table+` SET body = $2::bytea, headers = $3::json WHERE id = $1::bigint`, id, blanked, blankedHeaders)
}

// addressed returns what a command's subject names, as far as it names anything.
func (x *erasure) addressed(subject string) (stream event.StreamID, command string) {
	address := x.Namespace.ParseAddress(subject)
	return event.StreamID{Aggregate: address.Aggregate, ID: wire.UnescapeID(address.Spelling)}, address.Command
}

// freeTexts are the columns of operators' notes and of errors that can quote anyone. A bulk change leaves
// its note on other people's rows, and an error can name a person who has no other link to its row.
// The errors of dead letters and decisions are blanked with their bodies.
var freeTexts = []struct{ table, column string }{
	{"operator_actions", "note"},
	{"dead_letter_actions", "note"},
	{"skipped_events", "note"},
	{"outbox_holds", "error"},
	{"obligations", "reason"},
	{"waits", "error"},
	{"held_events", "reason"},
	{"model_copies", "problem"},
	{"bulk_jobs", "problem"},
}

// blankNotes removes the texts that say why something of the person's waits, or was left out.
// In all other [freeTexts] it replaces the person's strings.
func (x *erasure) blankNotes(ctx context.Context, found *findings) error {
	streams := x.streams(found)
	addressed := slices.Clone(streams)
	for key := range found.commands {
		addressed = append(addressed, key.Stream)
	}
	lanes := postgres.Column(addressed, laneOf)
	err := x.write(ctx, "error texts", func(tx pgx.Tx) error {
		b := &pgx.Batch{}
		b.Queue(x.sql(`UPDATE settle.outbox_holds SET error = $2::text WHERE key = ANY ($1::text[]) AND error NOT IN ('', $2::text)`), names(addressed), engine.Erased)
		b.Queue(x.sql(`UPDATE settle.obligations SET reason = $2::text WHERE lane = ANY ($1::text[]) AND reason <> $2::text`), lanes, engine.Erased)
		b.Queue(x.sql(`UPDATE settle.waits SET error = $2::text WHERE about && $1::text[] AND error <> $2::text`), names(addressed), engine.Erased)
		b.Queue(x.sql(`UPDATE settle.held_events SET reason = $2::text WHERE stream = ANY ($1::text[]) AND reason <> $2::text`), names(streams), engine.Erased)
		b.Queue(x.sql(`UPDATE settle.skipped_events SET note = $2::text WHERE stream = ANY ($1::text[]) AND note NOT IN ('', $2::text)`), names(streams), engine.Erased)
		b.Queue(x.sql(`UPDATE settle.model_copies SET problem = $2::text WHERE problem <> $2::text AND events && $1::text[]`), x.person.Events(), engine.Erased)
		return tx.SendBatch(ctx, b).Close()
	})
	if err != nil {
		return err
	}
	for _, free := range freeTexts {
		if err := x.replaceStrings(ctx, free.table, free.column); err != nil {
			return err
		}
	}
	return nil
}

// replaceStrings puts placeholders for the person's strings in every row of a column.
func (x *erasure) replaceStrings(ctx context.Context, table, column string) error {
	var (
		text           string
		texts, blanked []string
	)
	what := "the texts in " + table
	err := x.scan(ctx, what, `SELECT DISTINCT `+column+` FROM settle.`+table+` WHERE `+column+` <> ''`, nil, into([]any{&text}, func() error {
		if changed := x.person.Text(text); changed != text {
			texts, blanked = append(texts, text), append(blanked, changed)
		}
		return nil
	}))
	if err != nil || len(texts) == 0 {
		return err
	}
	return x.exec(ctx, what, `
		UPDATE settle.`+table+` SET `+column+` = t.blanked FROM unnest($1::text[], $2::text[]) AS t (original, blanked) WHERE `+column+` = t.original`, texts, blanked)
}
