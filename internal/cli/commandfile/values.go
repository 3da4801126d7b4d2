package commandfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"unicode/utf8"
)

// A value is the JSON of one row, or the reason why a line holds none.
type value struct {
	line int
	raw  json.RawMessage
	err  error
}

// values returns the rows at a cursor, whether they stand alone or in arrays.
func values(c *cursor) iter.Seq[value] {
	return func(yield func(value) bool) {
		arrayLine := 0 // where the open array began
		for {
			switch {
			case arrayLine == 0 && c.take('['):
				arrayLine = c.line
				continue
			case arrayLine != 0 && c.take(']'):
				arrayLine = 0
				continue
			}
			c.skipBlanks()
			switch {
			case c.err != nil:
				yield(value{line: c.line, err: fmt.Errorf("the file cannot be read on: %w", c.err)})
				return
			case len(c.rest) == 0 && arrayLine != 0:
				yield(value{line: c.line, err: fmt.Errorf("the array that starts on line %d is not closed: is the file cut short?", arrayLine)})
				return
			case len(c.rest) == 0:
				return
			}
			v := next(c)
			if !yield(v) || v.raw == nil {
				return
			}
			c.advance(len(v.raw))
			c.take(',')
		}
	}
}

// next reads the row at the cursor. The value has no JSON if the row has no end.
func next(c *cursor) value {
	var raw json.RawMessage
	if err := json.NewDecoder(bytes.NewReader(c.rest)).Decode(&raw); err != nil {
		return value{line: c.line, err: brokenJSON(c, err)}
	}
	if !utf8.Valid(raw) {
		at := invalidUTF8(raw)
		return value{c.line + lineBreaks(raw, at), raw, fmt.Errorf("the byte 0x%02X is not UTF-8: save the file as UTF-8", raw[at])}
	}
	return value{line: c.line, raw: raw}
}

func brokenJSON(c *cursor, err error) error {
	syntax, ok := errors.AsType[*json.SyntaxError](err)
	switch {
	case !ok && c.more != nil:
		return fmt.Errorf("the row that starts here is over the limit of %d bytes", maxRowBytes)
	case !ok:
		return errors.New("the file ends before this row does: is it cut short?")
	}
	at := min(max(int(syntax.Offset)-1, 0), len(c.rest)-1)
	problem := syntax.Error()
	if r, size := utf8.DecodeRune(c.rest[at:]); size > 1 {
		problem = fmt.Sprintf("unexpected character %q", r) // encoding/json would name its first byte
	}
	switch c.rest[at] {
	case '`':
		problem = "remove the Markdown fence"
	case '/', '#':
		problem = "JSON has no comments"
	}
	if further := lineBreaks(c.rest, at); further > 0 {
		return fmt.Errorf("the row that starts here is not JSON: on line %d, %s", c.line+further, problem)
	}
	return fmt.Errorf("not JSON: %s", problem)
}

// invalidUTF8 returns the offset of the first byte that is not UTF-8, or -1.
func invalidUTF8(text []byte) int {
	for at := 0; at < len(text); {
		r, size := utf8.DecodeRune(text[at:])
		if r == utf8.RuneError && size == 1 {
			return at
		}
		at += size
	}
	return -1
}
