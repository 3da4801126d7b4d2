package wire

import (
	"cmp"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

const (
	// maxCarriedBytes limits the value of a header that the application allows.
	maxCarriedBytes = 8 << 10
	maxReplyBytes   = 1 << 10
)

// An Envelope is what Settle takes from a command's headers.
type Envelope struct {
	CommandID string            // as given, perhaps unusable; empty if no header gives one
	ReplyTo   string            // unchecked: see [MayReplyTo]
	Redrive   string            // unchecked
	Subject   string            // unchecked: the original subject of a forwarded command
	Carried   map[string]string // for the handler, under canonical names; nil if none

	IDProblem error // why CommandID cannot be used
	Problem   error // why a header is missing from Carried
}

var traceparentPattern = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

// ReadEnvelope reads headers in any letter case. Allowed names those that the
// handler may see besides Settle's own. An empty value counts as none.
func ReadEnvelope(headers map[string][]string, allowed []string) Envelope {
	var e Envelope
	if len(headers) == 0 {
		return e
	}
	var room [8]field
	h := appendFields(room[:0], headers)
	e.CommandID, e.IDProblem = h.commandID()
	e.ReplyTo, _ = h.get(HeaderReplyTo)
	e.Redrive, _ = h.get(HeaderRedrive)
	e.Subject, _ = h.get(HeaderSubject)
	// The W3C's rule for a broken traceparent is to start a new trace.
	if value, err := h.getOrAttribute(HeaderTraceparent, HeaderCETraceparent); err == nil && value != "" && traceparentPattern.MatchString(value) {
		e.Carried = map[string]string{HeaderTraceparent: value}
	}
	e.carry(h, HeaderExpectedVersion, HeaderCEExpectedVersion, MaxIDBytes)
	e.carry(h, HeaderCorrelationID, HeaderCECorrelationID, MaxIDBytes)
	e.carry(h, HeaderCausationID, HeaderCECausationID, MaxIDBytes)
	for _, name := range allowed {
		e.carry(h, name, "", maxCarriedBytes)
	}
	if h.has(HeaderSourceSubject) {
		e.carrySource(h)
	}
	return e
}

// carry adds a header to Carried, or notes why it cannot. The CloudEvents
// extension, if one is named, stands in for a missing header.
func (e *Envelope) carry(h fields, name, extension string, limit int) {
	value, err := h.getOrAttribute(name, extension)
	switch {
	case value == "":
		return
	case err != nil:
	case len(value) > limit:
		err = errors.Invalid("header %s is %d bytes, and the limit is %d", name, len(value), limit)
	case !utf8.ValidString(value) || strings.IndexByte(value, 0) >= 0:
		err = errors.Invalid("header %s must be UTF-8 without NUL", name)
	}
	if err != nil {
		e.Problem = cmp.Or(e.Problem, err)
		return
	}
	if e.Carried == nil {
		e.Carried = map[string]string{}
	}
	e.Carried[name] = value
}

type (
	field  struct{ name, value string }
	fields []field
)

// appendFields lists the headers that have a value. A command has few, so
// searching a slice is faster than ranging over the map.
func appendFields(h fields, headers map[string][]string) fields {
	for name, values := range headers {
		for _, value := range values {
			if value != "" {
				h = append(h, field{name, value})
			}
		}
	}
	return h
}

func (h fields) has(name string) bool {
	value, _ := h.get(name)
	return value != ""
}

func (h fields) getOrAttribute(name, extension string) (string, error) {
	if value, err := h.get(name); value != "" || extension == "" {
		return value, err
	}
	return h.attribute(extension)
}

// get returns a header's value. If it has several that differ, get returns an
// error with the one that sorts first, so that every reading gives the same value.
func (h fields) get(name string) (value string, err error) {
	for _, f := range h {
		switch {
		case len(f.name) != len(name) || !strings.EqualFold(f.name, name):
		case value == "":
			value = f.value
		case value != f.value:
			value, err = min(value, f.value), errors.Invalid("header %s has more than one value", name)
		}
	}
	return value, err
}

func (h fields) commandID() (string, error) {
	id, err := h.get(HeaderCommandID)
	if id == "" {
		id, err = h.get(HeaderMsgID)
	}
	if id == "" {
		id, err = h.cloudEventID()
	}
	if id == "" {
		id, err = h.get(HeaderWatermillUUID)
	}
	if id == "" || err != nil {
		return id, err
	}
	return id, CheckID("command id", id)
}

// MayReplyTo reports whether subject is a plain subject under the inbox prefix.
// Any other would let a producer publish with the consumer's permissions.
func MayReplyTo(subject, inboxPrefix string) bool {
	if !strings.HasPrefix(subject, inboxPrefix) || len(subject) > maxReplyBytes {
		return false
	}
	for token := range strings.SplitSeq(subject, ".") {
		if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r == 0x7f || r == '*' || r == '>' }) {
			return false
		}
	}
	return true
}
