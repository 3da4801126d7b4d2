// Package commandfile reads a file of commands: JSON Lines, or a JSON array.
//
// A row that names no command id gets one from its content and the name of its
// batch, so the file can be sent again after an interruption. The id is the same however the file was
// saved or indented, and whatever other rows are added, fixed or removed.
package commandfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"unicode/utf8"

	"github.com/settle/settle/client"
)

// A Row is one command, or the reason why a line holds none.
type Row struct {
	Line    int // where the row starts, or where its error is
	Command client.Command
	Derived bool // the row has no command_id, so Command.ID comes from its content
	Err     error
}

// Rows returns the rows of a UTF-8 text. It goes on after a bad row, unless the
// JSON is broken so that the next row cannot be found. Batch is part of each
// derived id, so another batch makes the same rows new commands.
func Rows(text []byte, batch string) iter.Seq[Row] {
	return func(yield func(Row) bool) {
		c := &cursor{rest: text, line: 1}
		ids := newIDs(batch)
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
			if len(c.rest) == 0 {
				if arrayLine != 0 {
					yield(Row{Line: c.line, Err: fmt.Errorf("the array that starts on line %d is not closed: is the file cut short?", arrayLine)})
				}
				return
			}
			row, size := next(c, ids)
			if !yield(row) || size == 0 {
				return
			}
			c.advance(size)
			c.take(',')
		}
	}
}

// next reads the row at the cursor, and returns its size, or 0 if it has no end.
func next(c *cursor, ids *ids) (Row, int) {
	var raw json.RawMessage
	if err := json.NewDecoder(bytes.NewReader(c.rest)).Decode(&raw); err != nil {
		return brokenJSON(c, err), 0
	}
	if at := invalidUTF8(raw); at >= 0 {
		return Row{Line: c.line + lineBreaks(raw, at), Err: fmt.Errorf("the byte 0x%02X is not UTF-8: save the file as UTF-8", raw[at])}, len(raw)
	}
	command, err := parseRow(raw)
	derived := err == nil && command.ID == ""
	if derived {
		command.ID = ids.derive(command)
	}
	return Row{Line: c.line, Command: command, Derived: derived, Err: err}, len(raw)
}

func brokenJSON(c *cursor, err error) Row {
	syntax, ok := errors.AsType[*json.SyntaxError](err)
	if !ok {
		return Row{Line: c.line, Err: errors.New("the file ends before this row does: is it cut short?")}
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
		return Row{Line: c.line, Err: fmt.Errorf("the row that starts here is not JSON: on line %d, %s", c.line+further, problem)}
	}
	return Row{Line: c.line, Err: fmt.Errorf("not JSON: %s", problem)}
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
