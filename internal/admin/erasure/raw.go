package erasure

import (
	"bytes"
	"slices"
	"strings"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// A raw body is addressed to no aggregate, as a source's message is. It has no tags, so it goes whole if it
// is the person's. Text alone cannot show that of one which is still to be acted on: others share strings and numbers.

// mayBeRaw is SQL that is true of a row whose body is raw, if $3 is the declared aggregates.
const mayBeRaw = `split_part(stream, '/', 1) <> ALL ($3::text[]) AND octet_length(body) > 2`

func (x *erasure) isRaw(stream event.StreamID) bool {
	return !slices.Contains(x.declared, stream.Aggregate)
}

// quotes reports whether a body has one of the person's strings, which others may share.
func (x *erasure) quotes(data []byte) bool { return !bytes.Equal(x.person.Message(data), data) }

// resembles reports whether a body has one of the person's strings, or the id of an aggregate of theirs as a word.
// That is reason to wait for it or to report it, and not to change it.
func (x *erasure) resembles(data []byte, found *findings) bool {
	return x.quotes(data) || slices.ContainsFunc(x.streams(found), func(s event.StreamID) bool { return x.owns(s, found) && engine.HasWord(data, s.ID) })
}

// isTheirRaw reports whether a decision was on a raw body with one of the person's strings, which is an event
// of theirs, or has been dealt with and has the id of an aggregate of theirs as a whole JSON string.
func (x *erasure) isTheirRaw(e *journal.Entry, found *findings) bool {
	if !x.quotes(e.Body) {
		return false
	}
	if subject, _, _ := wire.Origin(e.Headers); strings.HasPrefix(subject, string(x.Namespace)+".evt.") {
		return x.owns(eventOn(subject).Stream, found)
	}
	values := map[string]bool{}
	eachString(e.Body, func(text string) { values[text] = true })
	return e.Outcome == journal.Applied && slices.ContainsFunc(x.streams(found), func(s event.StreamID) bool { return values[s.ID] && x.owns(s, found) })
}

// eachString visits the strings of a JSON document, other than its keys.
func eachString(data []byte, visit func(string)) {
	body.MapStrings(data, func(text string) string {
		visit(text)
		return text
	})
}
