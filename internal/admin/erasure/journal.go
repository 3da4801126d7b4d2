package erasure

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// sharesID is SQL that is true if a stream has one of the ids in $2. It ignores the kind of aggregate,
// so it also matches the streams in which reactions and read models get an aggregate's events.
func sharesID(column string) string {
	return `substr(` + column + `, strpos(` + column + `, '/') + 1) = ANY ($2::text[])`
}

func idsOf(streams []event.StreamID) []string {
	return postgres.Column(streams, func(s *event.StreamID) string { return s.ID })
}

func (x *erasure) searchJournal(ctx context.Context, found *findings) error {
	streams := x.streams(found)
	kinds := postgres.Column(streams, func(s *event.StreamID) string { return s.Aggregate })
	for _, command := range x.person.Commands() {
		aggregate, _, _ := strings.Cut(command, ".")
		kinds = append(kinds, aggregate)
	}
	slices.Sort(kinds)
	return x.scan(ctx, "the journal", `
		SELECT `+journal.Columns+` FROM settle.journal j
		WHERE `+sharesID("j.stream")+` OR `+mayMention("j.body")+` OR `+mayBeRaw+` OR j.detail::text ~ $4::text`,
		[]any{x.person.ID.ID, idsOf(streams), x.declared, `"stream":"(` + strings.Join(slices.Compact(kinds), "|") + `)/`},
		func(row pgx.Rows) error {
			e, err := journal.Scan(row)
			if err != nil {
				return err
			}
			blanked, linked := x.blankEntry(e, found)
			if linked {
				found.link(&e)
			} else if x.isRaw(e.Stream) && e.Outcome == journal.Applied && x.quotes(blanked.Body) {
				found.suspects++
			}
			if !reflect.DeepEqual(blanked, e) {
				found.commands[e.Key] = found.commands[e.Key] || x.isRaw(e.Stream) && !bytes.Equal(blanked.Body, e.Body)
			}
			return nil
		})
}

// link notes what a decision of the person's has sent and claimed.
func (f *findings) link(e *journal.Entry) {
	for _, m := range e.Messages {
		f.messages = append(f.messages, m.ID)
	}
	for _, l := range e.Lookups {
		if _, scope, isClaim := engine.ClaimOf(l.Name); isClaim {
			f.scopes[scope] = true
		}
	}
}

// concerns reports whether a decision was the person's own, or was made on a state or an event that had their data.
// A stream that other people share counts only if evenShared is set.
func (x *erasure) concerns(e *journal.Entry, found *findings, evenShared bool) bool {
	had := func(stream event.StreamID, version int64) bool {
		return (evenShared || !found.shared[stream]) && (found.events[stream] != nil || version < x.erased[stream])
	}
	if e.Stream == x.person.ID || slices.ContainsFunc(e.Reads(), func(r journal.Read) bool { return had(r.Stream, r.Version) }) {
		return true
	}
	// The subscriber may be one that this build no longer has, and its name may have "-on-" in it.
	for name := e.Stream.Aggregate; !x.Registry.Knows(e.Stream.Aggregate, e.Command); {
		_, source, isInbox := strings.Cut(name, "-on-")
		if !isInbox || had(event.StreamID{Aggregate: source, ID: e.Stream.ID}, 0) {
			return isInbox
		}
		name = source
	}
	return false
}

// blankEntry returns a decision without the person's data, and reports whether it is linked to them by more than
// a shared aggregate. What has no tags goes whole: lookups, error texts, and the messages that are not commands.
func (x *erasure) blankEntry(e journal.Entry, found *findings) (_ journal.Entry, linked bool) {
	raw := x.isRaw(e.Stream)
	theirs := found.commands[e.Key] || raw && x.isTheirRaw(&e, found)
	about := x.concerns(&e, found, true)
	messages := slices.Clone(e.Messages)
	for i, m := range e.Messages {
		if m.Command == "" {
			continue
		}
		blanked, sentAbout := x.person.Command(m.Stream, m.Command, m.Body, false)
		messages[i].Body, about = blanked, found.note(m.Body, blanked) || about
		theirs = theirs || raw && (sentAbout || x.owns(m.Stream, found))
	}
	body, named := e.Body, false
	if body != nil {
		body, named = x.person.Command(e.Stream, e.Command, e.Body, theirs)
		if found.adopted[e.Key] {
			body = x.person.Adopt(e.Stream, e.Command, body)
		}
		about = found.note(e.Body, body) || about || named
	}
	if !about && !theirs {
		return e, false
	}
	linked = theirs || named || x.concerns(&e, found, false)
	if named && e.Outcome == journal.DeadLettered {
		found.named[e.Key] = true
	}

	for i := range messages {
		m := &messages[i]
		if m.Headers = x.blankHeaders(m.Headers); m.Topic != "" {
			m.Body = nil
		}
	}
	e.Erased, e.Body, e.Messages, e.Headers, e.Lookups = true, body, messages, x.blankHeaders(e.Headers), scopesOnly(e.Lookups)
	if e.BodyDigest != nil {
		e.BodyDigest = make([]byte, sha256.Size) // a guess could be tested against the true one
	}
	if f := e.Failure; f != nil {
		e.Failure = &engine.Failure{Code: f.Code, Class: f.Class, Stage: f.Stage, RetryAfter: f.RetryAfter, Message: engine.Erased}
	}
	e.Digest = e.InputDigest()
	return e, linked
}

func (x *erasure) blankHeaders(headers map[string]string) map[string]string {
	headers = maps.Clone(headers)
	for name, value := range headers {
		headers[name] = x.person.Header(name, value)
	}
	return headers
}

func (x *erasure) blankRawJournal(ctx context.Context, found *findings) error {
	return x.blankCommands(ctx, found, true)
}

func (x *erasure) blankJournal(ctx context.Context, found *findings) error {
	return x.blankCommands(ctx, found, false)
}

// blankCommands blanks the decisions on raw bodies, or all the others.
func (x *erasure) blankCommands(ctx context.Context, found *findings, raw bool) error {
	const commandsPerCommit = 32
	all := slices.DeleteFunc(slices.Collect(maps.Keys(found.commands)), func(key journal.Key) bool { return x.isRaw(key.Stream) != raw })
	for keys := range slices.Chunk(all, commandsPerCommit) {
		reads, writes := postgres.NewPinnedBatch(), [][]any{}
		histories := journal.QueueFind(reads, x.schema(), keys)
		if err := x.Pool.SendBatch(ctx, reads).Close(); err != nil {
			return postgres.Classify("read the journal", err)
		}
		for _, e := range slices.Concat(slices.Collect(maps.Values(histories))...) {
			blanked, _ := x.blankEntry(e, found)
			if reflect.DeepEqual(blanked, e) {
				continue
			}
			detail, err := json.Marshal(&blanked.Detail)
			if err != nil {
				return err
			}
			writes = append(writes, []any{e.Stream.String(), e.CommandID, e.N, blanked.Body, blanked.BodyDigest, blanked.Digest, string(detail)})
		}
		err := x.write(ctx, "the journal", func(tx pgx.Tx) error {
			b := postgres.NewPinnedBatch()
			for _, args := range writes {
				b.Queue(x.sql(`
					UPDATE settle.journal SET body = $4::bytea, body_digest = $5::bytea, digest = $6::bytea, detail = $7::text::json
					WHERE stream = $1::text AND command_id = $2::text AND n = $3::integer`), args...)
			}
			return tx.SendBatch(ctx, b).Close()
		})
		if err != nil {
			return err
		}
		x.report.Decisions += len(writes)
	}
	return nil
}
