package commandfile

import (
	"bytes"
	"errors"
	"io"
	"unicode/utf8"
)

const (
	byteOrderMark = "\uFEFF"

	// maxRowBytes is the least that a cursor sees of a text that it does not hold whole.
	maxRowBytes = 8 << 20
)

// A cursor moves forward through a text, and knows its line.
type cursor struct {
	rest []byte
	line int

	more   io.Reader // what follows rest; nil if nothing does
	window []byte    // where rest is, if it came from more
	err    error     // why more has ended early
}

// fill reads on, if less than the largest row is left.
func (c *cursor) fill() {
	if c.more == nil || len(c.rest) >= maxRowBytes {
		return
	}
	if c.window == nil {
		c.window = make([]byte, 2*maxRowBytes)
	}
	kept := copy(c.window, c.rest)
	n, err := io.ReadFull(c.more, c.window[kept:])
	c.rest = c.window[:kept+n]
	if err != nil {
		c.more = nil
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		c.err = err
	}
}

func (c *cursor) advance(n int) {
	c.line += lineBreaks(c.rest, n)
	c.rest = c.rest[n:]
}

// lineBreaks counts the lines that end in text[:n], with LF, CRLF or CR.
func lineBreaks(text []byte, n int) int {
	count := 0
	for i, b := range text[:n] {
		if b == '\n' || b == '\r' && (i+1 == len(text) || text[i+1] != '\n') {
			count++
		}
	}
	return count
}

// skipBlanks passes what may stand between rows: white space, the byte-order
// marks of files that were joined, and the end-of-file mark that DOS tools add.
func (c *cursor) skipBlanks() {
	for {
		c.fill()
		blanks := len(c.rest) - len(bytes.TrimLeft(c.rest, " \t\r\n\x1a\u00a0"+byteOrderMark))
		if c.more != nil {
			blanks = min(blanks, len(c.rest)-1) // a CR needs the byte after it
			for blanks > 0 && !utf8.RuneStart(c.rest[blanks]) {
				blanks--
			}
		}
		c.advance(blanks)
		if c.more == nil || len(c.rest) >= maxRowBytes {
			return
		}
	}
}

// take passes the next character that is not blank, if it is b.
func (c *cursor) take(b byte) bool {
	c.skipBlanks()
	if len(c.rest) == 0 || c.rest[0] != b {
		return false
	}
	c.advance(1)
	return true
}
