package body

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// maxQuoted is how many bytes of a producer's text an error repeats.
const maxQuoted = 64

// A Problem is a way in which a body can be wrong.
type Problem string

// The problems. The first two are of syntax, and the rest of schema.
const (
	Syntax       Problem = "syntax"
	TooDeep      Problem = "too_deep"
	MissingField Problem = "missing_field"
	UnknownField Problem = "unknown_field"
	RepeatedKey  Problem = "repeated_key"
	WrongType    Problem = "wrong_type"
	OutOfRange   Problem = "out_of_range" // of a number or a length
	NotInEnum    Problem = "not_in_enum"
	BadValue     Problem = "bad_value" // not in the string's format, or refused by the type's own decoder
)

// An Error is the first thing wrong with a body. Wrong syntax anywhere comes
// before any problem of schema.
type Error struct {
	Problem Problem
	Path    string // such as "items[2].sku"; empty for a problem of syntax
	Offset  int    // in bytes from the start of the body, counting from 0
	Reason  string
}

func (e *Error) Error() string {
	switch {
	case e.ofSyntax():
		return fmt.Sprintf("byte %d: %s", e.Offset, e.Reason)
	case e.Path == "":
		return "the value " + e.Reason
	default:
		return `field "` + e.Path + `" ` + e.Reason
	}
}

func (e *Error) ofSyntax() bool { return e.Problem == Syntax || e.Problem == TooDeep }

// classified wraps e in the code and stage that its problem has.
func (e *Error) classified() error {
	switch e.Problem {
	case Syntax:
		return newerr.Handler(errors.CodeMalformed, e)
	case TooDeep:
		return newerr.Handler(errors.CodeTooLarge, e)
	default:
		return newerr.HandlerAt(errors.StageSchema, errors.CodeInvalid, e)
	}
}

// inField and inItem build the path as the decoder unwinds, so that a good
// body pays nothing for it.
func (e *Error) inField(key string) *Error { return e.under(wire.Printable(key, maxQuoted)) }

func (e *Error) inItem(i int) *Error { return e.under("[" + strconv.Itoa(i) + "]") }

func (e *Error) under(step string) *Error {
	if e.ofSyntax() {
		return e
	}
	if e.Path != "" && !strings.HasPrefix(e.Path, "[") {
		step += "."
	}
	e.Path = step + e.Path
	return e
}

func problem(p Problem, offset int, format string, args ...any) *Error {
	return &Error{Problem: p, Offset: offset, Reason: fmt.Sprintf(format, args...)}
}

func excerpt(text []byte) string {
	return wire.Printable(string(text[:min(len(text), 2*maxQuoted)]), maxQuoted)
}
