package wire

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// Limits on what goes into subjects and index keys.
const (
	MaxNameBytes = 64  // aggregate, command and event names
	MaxIDBytes   = 256 // aggregate ids, command ids and correlation ids
)

// CheckName returns an invalid_identity error unless name can be a subject
// token. What says which name it is.
func CheckName(what, name string) error {
	ok := name != "" && len(name) <= MaxNameBytes
	for i := 0; ok && i < len(name); i++ {
		c := name[i]
		ok = 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '-'
	}
	if ok {
		return nil
	}
	return badIdentity("%s %.80q must be 1 to %d ASCII letters, digits, underscores or hyphens", what, name, MaxNameBytes)
}

// CheckID returns an invalid_identity error unless id can be stored as text.
func CheckID(what, id string) error {
	switch {
	case id == "":
		return badIdentity("%s is empty", what)
	case len(id) > MaxIDBytes:
		return badIdentity("%s is %d bytes, and the limit is %d", what, len(id), MaxIDBytes)
	case !utf8.ValidString(id):
		return badIdentity("%s %q is not valid UTF-8", what, id)
	case strings.IndexByte(id, 0) >= 0:
		return badIdentity("%s %q contains NUL", what, id)
	}
	return nil
}

// CheckBodySize returns a too_large error if a command's body is over the limit.
func CheckBodySize(body []byte, limit int) error {
	if len(body) <= limit {
		return nil
	}
	return newerr.Handler(errors.CodeTooLarge, fmt.Errorf("the body is %d bytes, and the limit is %d", len(body), limit))
}

func badIdentity(format string, args ...any) error {
	return newerr.Repository(errors.CodeInvalidIdentity, "", fmt.Errorf(format, args...))
}

// EscapeID gives an aggregate id its one canonical spelling in a subject.
func EscapeID(id string) string {
	return percentEncode(id, func(c byte) bool { return c <= ' ' || c == 0x7f || c == '.' || c == '*' || c == '>' || c == '%' })
}

// percentEncode writes the bytes that need it as %XX. It allocates only if there are any.
func percentEncode(text string, needsEscape func(byte) bool) string {
	const hex = "0123456789ABCDEF"
	var out []byte
	for i := range len(text) {
		c := text[i]
		switch {
		case needsEscape(c):
			if out == nil {
				out = append(make([]byte, 0, len(text)+8), text[:i]...)
			}
			out = append(out, '%', hex[c>>4], hex[c&15])
		case out != nil:
			out = append(out, c)
		}
	}
	if out == nil {
		return text
	}
	return string(out)
}

// UnescapeID decodes any spelling of an id. A percent sign that two hex digits
// do not follow stands for itself.
func UnescapeID(spelling string) string {
	if strings.IndexByte(spelling, '%') < 0 {
		return spelling
	}
	out := make([]byte, 0, len(spelling))
	for i := 0; i < len(spelling); i++ {
		c := spelling[i]
		if c == '%' && i+2 < len(spelling) {
			if n, err := strconv.ParseUint(spelling[i+1:i+3], 16, 8); err == nil {
				c, i = byte(n), i+2
			}
		}
		out = append(out, c)
	}
	return string(out)
}

// Printable makes any bytes safe for a text column, a header, a log or a
// terminal. It writes control characters and invalid UTF-8 as Go escapes, and
// cuts the result to about limit bytes, marking the cut with "…".
func Printable(s string, limit int) string {
	var out strings.Builder
	for i, r := range s {
		switch {
		case out.Len() >= limit:
			return out.String() + "…"
		case r == utf8.RuneError && !strings.HasPrefix(s[i:], "\uFFFD"):
			fmt.Fprintf(&out, `\x%02x`, s[i])
		case strconv.IsGraphic(r):
			out.WriteRune(r)
		default:
			quoted := strconv.QuoteRune(r)
			out.WriteString(quoted[1 : len(quoted)-1])
		}
	}
	return out.String()
}
