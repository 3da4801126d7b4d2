package commandfile

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

const byteOrderMark = "\uFEFF"

// UTF8 returns JSON that was saved as UTF-16 or UTF-32 as UTF-8. Anything else
// is returned as it is.
func UTF8(data []byte) ([]byte, error) {
	wide := sniff(data)
	if wide == nil {
		return data, nil
	}
	// The decoder replaces what it cannot read, which only the way back shows.
	text, err := wide.NewDecoder().Bytes(data)
	if err == nil {
		var again []byte
		if again, err = wide.NewEncoder().Bytes(text); err == nil && !bytes.Equal(again, data) {
			err = errors.New("it is cut short or damaged")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the text starts like %s, but %w", wide, err)
	}
	return bytes.TrimPrefix(text, []byte(byteOrderMark)), nil
}

// sniff goes by the byte-order mark, or else by the zero bytes of the first
// character, which in JSON is ASCII.
func sniff(data []byte) encoding.Encoding {
	starts := func(prefix string) bool { return bytes.HasPrefix(data, []byte(prefix)) }
	switch {
	case len(data) < 2:
		return nil
	case starts("\x00\x00"):
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)
	case starts("\xff\xfe\x00\x00"), bytes.HasPrefix(data[1:], []byte("\x00\x00\x00")):
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)
	case starts("\xfe\xff"), data[0] == 0:
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case starts("\xff\xfe"), data[1] == 0:
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	return nil
}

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
