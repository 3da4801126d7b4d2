package body

import (
	"bytes"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// A scanner reads the tokens of strict JSON.
type scanner struct {
	data  []byte
	pos   int
	depth int
}

// scan starts after any byte-order mark, and reads a blank body as {}.
func scan(data []byte) scanner {
	s := scanner{data: data}
	if bytes.HasPrefix(data, []byte("\uFEFF")) {
		s.pos = len("\uFEFF")
	}
	if s.atEnd() {
		return scanner{data: []byte("{}")}
	}
	return s
}

// peek skips white space and returns the next byte, or 0 at the end.
func (s *scanner) peek() byte {
	for ; s.pos < len(s.data); s.pos++ {
		if c := s.data[s.pos]; c != ' ' && c != '\n' && c != '\r' && c != '\t' {
			return c
		}
	}
	return 0
}

func (s *scanner) atEnd() bool {
	s.peek()
	return s.pos == len(s.data)
}

func (s *scanner) end() *Error {
	if s.atEnd() {
		return nil
	}
	return s.expected("the end of the body")
}

func (s *scanner) expected(what string) *Error {
	if s.pos >= len(s.data) {
		return problem(Syntax, s.pos, "expected %s, but the body ends", what)
	}
	_, size := utf8.DecodeRune(s.data[s.pos:])
	return problem(Syntax, s.pos, "expected %s, found %q", what, s.data[s.pos:s.pos+size])
}

// enter consumes the bracket that opens an object or array.
func (s *scanner) enter() *Error {
	s.depth++
	if s.depth > MaxDepth {
		return problem(TooDeep, s.pos, "nesting is deeper than the limit of %d", MaxDepth)
	}
	s.pos++
	return nil
}

// more reports whether entry number n follows. It consumes the comma before it,
// or else the closing bracket.
func (s *scanner) more(n int, closing byte) (bool, *Error) {
	switch c := s.peek(); {
	case c == closing:
		s.pos++
		s.depth--
		return false, nil
	case n == 0:
		return true, nil
	case c == ',':
		s.pos++
		return true, nil
	default:
		return false, s.expected(`"," or "` + string(closing) + `"`)
	}
}

// object calls the function each with every key and its offset. That function
// must consume the value.
func (s *scanner) object(each func(key []byte, at int) *Error) *Error {
	if err := s.enter(); err != nil {
		return err
	}
	for n := 0; ; n++ {
		if more, err := s.more(n, '}'); !more {
			return err
		}
		if s.peek() != '"' {
			return s.expected("a key in double quotes")
		}
		at := s.pos
		key, err := s.text()
		if err != nil {
			return err
		}
		if s.peek() != ':' {
			return s.expected(`":"`)
		}
		s.pos++
		if err := each(key, at); err != nil {
			return err.inField(string(key))
		}
	}
}

// array calls the function each for every item. That function must consume the item.
func (s *scanner) array(each func(i int) *Error) *Error {
	if err := s.enter(); err != nil {
		return err
	}
	for i := 0; ; i++ {
		if more, err := s.more(i, ']'); !more {
			return err
		}
		if err := each(i); err != nil {
			return err.inItem(i)
		}
	}
}

// word consumes true, false or null if it comes next.
func (s *scanner) word(w string) bool {
	s.peek()
	end := s.pos + len(w)
	if end > len(s.data) || string(s.data[s.pos:end]) != w {
		return false
	}
	s.pos = end
	return true
}

func (s *scanner) accept(either, or byte) bool {
	ok := s.pos < len(s.data) && (s.data[s.pos] == either || s.data[s.pos] == or)
	if ok {
		s.pos++
	}
	return ok
}

func (s *scanner) digits() bool {
	start := s.pos
	for s.pos < len(s.data) && isDigit(s.data[s.pos]) {
		s.pos++
	}
	return s.pos > start
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func startsNumber(c byte) bool { return c == '-' || isDigit(c) }

// number consumes a number and returns it as written.
func (s *scanner) number() ([]byte, *Error) {
	start := s.pos
	s.accept('-', '-')
	ok := s.accept('0', '0') || s.digits()
	if ok && s.accept('.', '.') {
		ok = s.digits()
	}
	if ok && s.accept('e', 'E') {
		s.accept('+', '-')
		ok = s.digits()
	}
	if !ok {
		return nil, s.expected("a digit")
	}
	return s.data[start:s.pos], nil
}

// text consumes a string and returns its content, which may alias the body.
func (s *scanner) text() ([]byte, *Error) {
	s.pos++
	var unescaped []byte
	for start := s.pos; s.pos < len(s.data); {
		switch c := s.data[s.pos]; {
		case c == '"':
			rest := s.data[start:s.pos]
			s.pos++
			if unescaped == nil {
				return rest, nil
			}
			return append(unescaped, rest...), nil
		case c == '\\':
			unescaped = append(unescaped, s.data[start:s.pos]...)
			r, err := s.escape()
			if err != nil {
				return nil, err
			}
			unescaped, start = utf8.AppendRune(unescaped, r), s.pos
		case c < ' ':
			return nil, problem(Syntax, s.pos, "the control character %q must be escaped in a string", c)
		case c < utf8.RuneSelf:
			s.pos++
		default:
			_, size := utf8.DecodeRune(s.data[s.pos:])
			if size == 1 {
				return nil, problem(Syntax, s.pos, "invalid UTF-8 (0x%02x)", c)
			}
			s.pos += size
		}
	}
	return nil, s.expected("a closing quote")
}

func (s *scanner) escape() (rune, *Error) {
	start := s.pos
	if s.pos+1 < len(s.data) {
		if i := bytes.IndexByte([]byte(`"\/bfnrt`), s.data[s.pos+1]); i >= 0 {
			s.pos += 2
			return rune("\"\\/\b\f\n\r\t"[i]), nil
		}
	}
	r, ok := s.codeUnit()
	if !ok {
		return 0, problem(Syntax, start, "invalid escape in a string")
	}
	if utf16.IsSurrogate(r) {
		low, _ := s.codeUnit()
		r = utf16.DecodeRune(r, low)
		if r == utf8.RuneError {
			return 0, problem(Syntax, start, "%s is half of a surrogate pair", s.data[start:start+6])
		}
	}
	return r, nil
}

// codeUnit consumes \uXXXX if it comes next.
func (s *scanner) codeUnit() (rune, bool) {
	rest := s.data[s.pos:]
	if len(rest) < 6 || rest[0] != '\\' || rest[1] != 'u' {
		return 0, false
	}
	n, err := strconv.ParseUint(string(rest[2:6]), 16, 16)
	if err != nil {
		return 0, false
	}
	s.pos += 6
	return rune(n), true
}

// skip consumes any value, checking only its syntax.
func (s *scanner) skip() (err *Error) {
	switch c := s.peek(); {
	case c == '{':
		err = s.object(func([]byte, int) *Error { return s.skip() })
	case c == '[':
		err = s.array(func(int) *Error { return s.skip() })
	case c == '"':
		_, err = s.text()
	case startsNumber(c):
		_, err = s.number()
	case !s.word("null") && !s.word("true") && !s.word("false"):
		err = s.expected("a value")
	}
	return err
}
