package repair

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/body"
)

// An edit replaces text[from:to].
type edit struct {
	reason
	from, to int
	with     string
}

// applyEdits makes the edits of the chosen kinds. The edits are in order and do not overlap.
func applyEdits(text string, edits []edit, kinds map[kind]bool) string {
	var out strings.Builder
	at := 0
	for _, e := range edits {
		if kinds[e.kind()] {
			out.WriteString(text[at:e.from])
			out.WriteString(e.with)
			at = e.to
		}
	}
	return out.String() + text[at:]
}

var (
	errCut        = errors.New("the body ends before a value")
	errUnreadable = errors.New("no strategy reads this")

	cutShort = guessed(Truncation, "the body was cut short, so its last value may be incomplete and further fields may be lost")
)

// A looseReader reads JSON as people and careless programs write it, and notes
// the edits that would make it strict.
type looseReader struct {
	text  string
	pos   int
	edits []edit

	escapes   bool // some string has a backslash
	oddQuotes bool // some string is not in straight double quotes
}

func readLoosely(text string) ([]edit, error) {
	r := looseReader{text: text}
	if err := r.document(); err != nil {
		return nil, err
	}
	for i, e := range r.edits {
		if e.strategy == RawNewline && r.escapes {
			r.edits[i].reason = guessed(RawNewline, "the sender did not escape a line break or tab, so the backslashes in its strings may be plain text too")
		}
	}
	slices.SortStableFunc(r.edits, func(a, b edit) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to)) })
	return r.edits, nil
}

func (r *looseReader) rest() string { return r.text[r.pos:] }
func (r *looseReader) atEnd() bool  { return r.pos == len(r.text) }

func (r *looseReader) at(prefix string) bool { return strings.HasPrefix(r.rest(), prefix) }

// replace consumes n bytes and notes what should stand in their place.
func (r *looseReader) replace(n int, with string, why reason) {
	r.edits = append(r.edits, edit{why, r.pos, r.pos + n, with})
	r.pos += n
}

func (r *looseReader) document() error {
	r.space()
	if !r.at("{") && !r.at("[") && !r.at(`"`) {
		start := strings.Index(r.rest(), "{")
		if start < 0 {
			return errUnreadable
		}
		if err := r.dropText(start); err != nil {
			return err
		}
	}
	if err := r.value(1, false); err != nil {
		return err
	}
	r.space()
	if r.atEnd() {
		return nil
	}
	return r.dropText(len(r.rest()))
}

func (r *looseReader) dropText(n int) error {
	text := r.rest()[:n]
	if strings.Contains(text, "{") || strings.Contains(text, `":`) || strings.Contains(text, `':`) {
		return &refusedError{SurroundingText, "outside the object is what may be another command or more fields: " + quoted(text)}
	}
	r.replace(n, "", guessed(SurroundingText, "the text %s outside the object is dropped, though it may qualify it", quoted(text)))
	return nil
}

// space consumes white space and comments.
func (r *looseReader) space() {
	for {
		r.pos = len(r.text) - len(strings.TrimLeft(r.rest(), jsonSpace))
		length, why := len(r.rest()), certain(Comment, "JSON has no comments")
		switch {
		case r.at("//"), r.at("#"):
			if end := strings.IndexAny(r.rest(), "\r\n"); end >= 0 {
				length = end
			}
		case r.at("/*"):
			if end := strings.Index(r.rest()[2:], "*/"); end >= 0 {
				length = end + len("/**/")
			} else {
				why = cutShort
			}
		default:
			return
		}
		switch comment := r.rest()[:length]; {
		case why.guess:
		case r.pos > 0 && isDigit(r.text[r.pos-1]) && !r.at("/*"):
			why = guessed(Comment, "%s touches a number, so it may be part of the value and no comment", quoted(comment))
		case r.oddQuotes && strings.ContainsAny(comment, "'‘’“”"):
			why = guessed(Comment, "%s holds a quote, so it may be the end of a string and no comment", quoted(comment))
		}
		r.replace(length, "", why)
	}
}

func (r *looseReader) value(depth int, inObject bool) error {
	switch {
	case r.atEnd():
		return errCut
	case r.at("{"):
		return r.container(depth, "}")
	case r.at("["):
		return r.container(depth, "]")
	case r.atQuote():
		return r.quotedText()
	default:
		return r.bareValue(inObject)
	}
}

func (r *looseReader) container(depth int, closing string) error {
	if depth > body.MaxDepth {
		return errUnreadable
	}
	r.pos++
	for first := true; ; first = false {
		valueEnd := r.pos
		r.space()
		start, known := r.pos, len(r.edits)
		switch {
		case r.at(closing):
			r.pos++
			return nil
		case first, r.atEnd():
		case r.at(","):
			r.pos++
			r.space()
			if r.at(closing) {
				r.edits = append(r.edits, edit{certain(TrailingComma, "JSON allows no comma before a closing bracket"), start, start + 1, ""})
				continue
			}
		case closing == "}" && r.atQuote() && r.pos > valueEnd:
			r.edits = append(r.edits, edit{guessed(MissingComma, "a comma is missing between two fields, and more may be missing with it"), valueEnd, valueEnd, ","})
		default:
			return errUnreadable
		}
		err := r.member(depth, closing == "}")
		if errors.Is(err, errCut) {
			r.pos, r.edits = start, r.edits[:known]
			r.replace(len(r.rest()), closing, cutShort)
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (r *looseReader) member(depth int, inObject bool) error {
	if inObject {
		if err := r.key(); err != nil {
			return err
		}
		r.space()
		switch {
		case r.atEnd():
			return errCut
		case !r.at(":"):
			return errUnreadable
		}
		r.pos++
		r.space()
	}
	return r.value(depth+1, inObject)
}

func (r *looseReader) key() error {
	if r.atQuote() {
		return r.quotedText()
	}
	word := bareKey.FindString(r.rest())
	switch {
	case r.atEnd():
		return errCut
	case word == "":
		return errUnreadable
	case isDigit(word[0]):
		return &refusedError{UnquotedKey, fmt.Sprintf("%s stands where a key should, and may be part of a number", quoted(word))}
	}
	r.replace(len(word), quote(word), certain(UnquotedKey, "JSON keys need double quotes"))
	return nil
}
