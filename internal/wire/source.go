package wire

import (
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

// SourceCommand names the command that brings a source a message. It is addressed
// to the source's name as the aggregate, and to the stream's as the id.
const SourceCommand = "message"

// Headers of that command, which say where the message was stored.
const (
	HeaderSourceSubject  = "Settle-Source-Subject"
	HeaderSourceSequence = "Settle-Source-Sequence"
	HeaderSourceTime     = "Settle-Source-Time"

	// HeaderSourceProblem says why a header of the message had to be left out.
	HeaderSourceProblem = "Settle-Source-Problem"
)

// SourceHeaders are the headers of a message that every source sees.
var SourceHeaders = []string{
	HeaderContentType, HeaderCESpecVersion, HeaderCEID, HeaderCESource, HeaderCEType, HeaderCESubject,
	"ce-time", "ce-datacontenttype", "ce-dataschema",
}

// sourceCommandHeaders are what a source's command carries beside any other command's.
var sourceCommandHeaders = slices.Concat(SourceHeaders, []string{HeaderSourceSubject, HeaderSourceSequence, HeaderSourceTime})

// A SourceDeclaration is what the relay needs to know of a source. A consumer's
// catalog has it as JSON, under the key "source NAME".
type SourceDeclaration struct {
	Stream        string   `json:"stream"`
	Filter        string   `json:"filter"`
	FromBeginning bool     `json:"from_beginning"`
	Headers       []string `json:"headers"` // that the application allows
}

// SetOrigin adds the headers that say where a source's message was stored.
func SetOrigin(headers map[string]string, subject string, sequence uint64, stored time.Time) {
	valid := utf8.ValidString(subject)
	headers[HeaderSourceSubject] = percentEncode(subject, func(c byte) bool { return c <= ' ' || c == 0x7f || c == '%' || c >= utf8.RuneSelf && !valid })
	headers[HeaderSourceSequence] = strconv.FormatUint(sequence, 10)
	headers[HeaderSourceTime] = stored.UTC().Format(time.RFC3339Nano)
}

// Origin is the inverse of [SetOrigin]. What the headers lack is zero.
func Origin(headers map[string]string) (subject string, sequence uint64, stored time.Time) {
	sequence, _ = strconv.ParseUint(headers[HeaderSourceSequence], 10, 64)
	stored, _ = time.Parse(time.RFC3339Nano, headers[HeaderSourceTime])
	return UnescapeID(headers[HeaderSourceSubject]), sequence, stored
}

// carrySource adds what the command to a source carries beside any other's.
func (e *Envelope) carrySource(h fields) {
	for _, name := range sourceCommandHeaders {
		e.carry(h, name, "", maxCarriedBytes)
	}
	if problem, _ := h.get(HeaderSourceProblem); problem != "" {
		e.Problem = errors.Invalid("%s", Printable(problem, maxReplyBytes))
	}
}
