package commandfile

import "bytes"

const byteOrderMark = "\uFEFF"

// A cursor moves forward through a text, and knows its line.
type cursor struct {
	rest []byte
	line int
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
	c.advance(len(c.rest) - len(bytes.TrimLeft(c.rest, " \t\r\n\x1a\u00a0"+byteOrderMark)))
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
