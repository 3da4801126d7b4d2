package repair

import (
	"regexp"
	"strings"
	"unicode/utf8"
)

var (
	bareKey = regexp.MustCompile(`^[\pL\d_$][\pL\d_$-]*`)

	// literal matches a scalar that needs no quotes, if what follows ends it.
	literal = regexp.MustCompile(`^(true|false|null|True|False|None|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)[ \t]*(?:[,}\]\r\n#"'“]|//|/\*|$)`)

	commaNumber = regexp.MustCompile(`^-?\d+(?:,\d+)+(?:\.\d+)?`)
	validEscape = regexp.MustCompile(`^\\(?:["\\/bfnrt]|u[[:xdigit:]]{4})`)

	// cutEscape matches an escape, or a surrogate pair, that the end of the text cuts.
	cutEscape = regexp.MustCompile(`^(?:\\u[dD][89abAB][[:xdigit:]]{2})?(?:\\(?:u[[:xdigit:]]{0,3})?)?$`)
)

// closers gives the quotes that end a string, by the quote that starts it.
var closers = map[rune]string{'"': `"`, '\'': "'", '“': "”“", '”': "”“", '„': "”“", '‘': "’‘", '’': "’‘"}

// retyped lists the other characters that word processors substitute when they curl quotes.
const retyped = `"‘’“”–—…` + "\u00a0"

func (r *looseReader) atQuote() bool {
	c, _ := utf8.DecodeRuneInString(r.rest())
	return closers[c] != ""
}

// quotedText reads a string in any sort of quotes.
func (r *looseReader) quotedText() error {
	opening, size := utf8.DecodeRuneInString(r.rest())
	requote := certain(CurlyQuotes, "JSON strings need straight double quotes")
	if opening == '\'' {
		requote = certain(SingleQuotes, "JSON strings need double quotes")
	}
	delimit := func(size int) {
		if opening == '"' {
			r.pos += size
			return
		}
		r.oddQuotes = true
		r.replace(size, `"`, requote)
	}
	delimit(size)
	for {
		c, size := utf8.DecodeRuneInString(r.rest())
		if !utf8.FullRuneInString(r.rest()) || c == '\\' && cutEscape.MatchString(r.rest()) {
			r.replace(len(r.rest()), `"`, cutShort)
			return nil
		}
		if opening >= utf8.RuneSelf && strings.ContainsRune(retyped, c) && !strings.ContainsRune(closers[opening], c) {
			requote = guessed(CurlyQuotes, "whatever curled the quotes may also have changed the %c between them", c)
		}
		switch {
		case strings.ContainsRune(closers[opening], c):
			delimit(size)
			return nil
		case c == '\\':
			if opening != '"' {
				requote = guessed(requote.strategy, "a backslash is read as an escape, but between such quotes it is plain text in a shell, SQL or YAML")
			}
			r.escape(opening)
		case c == '"':
			r.replace(size, `\"`, requote)
		case c == '\n', c == '\r', c == '\t':
			r.replace(size, escaped(c), certain(RawNewline, "a line break or tab in a JSON string must be escaped"))
		case c < ' ':
			r.replace(size, escaped(c), guessed(RawNewline, "a string holds the control character %q, which may be damage", c))
		default:
			r.pos += size
		}
	}
}

func escaped(control rune) string { return strings.Trim(quote(string(control)), `"`) }

func (r *looseReader) escape(opening rune) {
	r.escapes = true
	switch valid := validEscape.FindString(r.rest()); {
	case valid != "":
		r.pos += len(valid)
	case r.at(`\'`) && opening == '\'':
		r.replace(2, "'", guessed(SingleQuotes, `\' is read as an apostrophe, but was \" if every double quote was replaced`))
	case r.at(`\'`):
		r.replace(2, "'", guessed(BadEscape, `\' is no JSON escape, and is read as an apostrophe`))
	default:
		r.replace(1, `\\`, guessed(BadEscape, "a backslash starts no JSON escape, and is read as plain text"))
	}
}

// bareValue reads a value with no quotes. What is not a JSON literal becomes a
// string, for the schema stage to make sense of.
func (r *looseReader) bareValue(inObject bool) error {
	if inObject {
		if number := commaNumber.FindString(r.rest()); number != "" {
			r.replace(len(number), quote(number), guessed(UnquotedValue, "%s is read as one value, though a comma ends a JSON number", quoted(number)))
			return nil
		}
	}
	if match := literal.FindStringSubmatch(r.rest()); match != nil {
		switch word := match[1]; word {
		case "True", "False":
			r.replace(len(word), strings.ToLower(word), certain(UnquotedValue, "JSON writes true and false in lower case"))
		case "None":
			r.replace(len(word), "null", guessed(UnquotedValue, "None is read as null, though it may be text"))
		default:
			r.pos += len(word)
		}
		return nil
	}
	end := strings.IndexAny(r.rest(), ",}]\r\n")
	if end < 0 {
		return errCut
	}
	word := strings.TrimRight(r.rest()[:end], jsonSpace)
	switch {
	case word == "", strings.ContainsAny(word, `"{[`), !utf8.ValidString(word):
		return errUnreadable
	case isDigit(word[0]) && !inObject:
		return &refusedError{UnquotedValue, quoted(word) + " may be an item of its own or the end of the number before it"}
	}
	r.replace(len(word), quote(word), guessed(UnquotedValue, "%s is no JSON value, and is read as text", quoted(word)))
	return nil
}
