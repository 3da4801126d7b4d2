package journal

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
)

// maxPatternBytes is how much of a message tells one cause from another.
const maxPatternBytes = 240

// namingWords come before a quoted text that is the mistake itself, such as a
// misspelt field, and not an instance of it, such as an id.
var namingWords = []string{"field ", "command ", "aggregate ", "found ", "character "}

// Pattern returns a failure's message without what differs between failures of
// one kind: numbers become N, and quoted values and words with digits become "…".
func Pattern(message string) string {
	var out strings.Builder
	for rest := message; rest != "" && out.Len() < maxPatternBytes; {
		size := 1
		switch c := rest[0]; {
		case c == '"':
			size = quotedSize(rest)
			out.WriteString(quotedPattern(out.String(), rest[:size]))
		case isWordByte(c):
			for size < len(rest) && isWordByte(rest[size]) {
				size++
			}
			size = max(len(strings.TrimRight(rest[:size], ".")), 1) // a full stop is not part of the word
			out.WriteString(wordPattern(rest[:size]))
		default:
			out.WriteByte(c)
		}
		rest = rest[size:]
	}
	pattern := out.String()
	return strings.ToValidUTF8(pattern[:min(len(pattern), maxPatternBytes)], "")
}

// quotedSize measures the quoted text that s starts with. With no closing quote, that is all of s.
func quotedSize(s string) int {
	for i := 1; i < len(s); i++ {
		switch s[i] {
		case '\\':
			i++
		case '"':
			return i + 1
		}
	}
	return len(s)
}

func quotedPattern(before, quoted string) string {
	if !slices.ContainsFunc(namingWords, func(word string) bool { return strings.HasSuffix(before, word) }) {
		return `"…"`
	}
	var out []byte
	for i := range len(quoted) {
		switch c := quoted[i]; {
		case !isDigit(c):
			out = append(out, c)
		case !isDigit(quoted[i-1]): // the first byte is the quotation mark
			out = append(out, 'N')
		}
	}
	return string(out)
}

func wordPattern(word string) string {
	if !strings.ContainsAny(word, "0123456789") || word == "UTF-8" {
		return word
	}
	if _, err := strconv.ParseFloat(word, 64); err == nil {
		return "N"
	}
	return "…"
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isWordByte(c byte) bool {
	return isDigit(c) || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || strings.IndexByte("_-+.@", c) >= 0
}

// cause returns a hash that groups the failures which an operator would deal with together.
func (e *Entry) cause() int64 { return causeHash(e.Failure, e.Stream.Aggregate, e.Command) }

// CauseOf names the cause of a command's failure, as its dead letter would.
func CauseOf(f *engine.Failure, aggregate, command string) string {
	return CauseName(f.Code, causeHash(f, aggregate, command))
}

// CauseName returns what operators call a cause.
func CauseName(code errors.Code, hash int64) string { return fmt.Sprintf("%s-%012x", code, hash) }

func causeHash(f *engine.Failure, aggregate, command string) int64 {
	sum := fnv.New64a()
	sum.Write(appendTexts(nil, string(f.Code), string(f.Stage), aggregate, command, Pattern(f.Message)))
	return int64(sum.Sum64() >> 16) // 48 bits are short enough to type
}
