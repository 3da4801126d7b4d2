package erasure

import (
	"bytes"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A raw body is addressed to no aggregate, as a source's message is. It has no tags, so only
// its text can show that it is the person's, and it then goes whole.

// mayBeRaw is SQL that is true of a row whose body is raw, if $3 is the declared aggregates.
const mayBeRaw = `split_part(stream, '/', 1) <> ALL ($3::text[]) AND octet_length(body) > 2`

func (x *erasure) isRaw(stream event.StreamID) bool {
	return !slices.Contains(x.declared, stream.Aggregate)
}

// quotes reports whether a body has one of the person's strings, which others may share.
func (x *erasure) quotes(body []byte) bool { return !bytes.Equal(x.person.Message(body), body) }

// identifies reports whether a body also has the id of an aggregate that has the person's data.
func (x *erasure) identifies(body []byte, found *findings) bool {
	return x.quotes(body) && slices.ContainsFunc(x.streams(found), func(s event.StreamID) bool { return engine.HasWord(body, s.ID) })
}
