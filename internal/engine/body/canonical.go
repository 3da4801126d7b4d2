package body

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// Canonical gives every spelling of a JSON value the same bytes, whatever its
// byte-order mark, white space, key order, escapes and notation of numbers. A
// blank body is {}. Numbers stay exact. It reports false for anything else than
// one value within [MaxDepth] with no repeated key.
func Canonical(data []byte) ([]byte, bool) {
	s := scan(data)
	tree, err := s.tree()
	if err != nil || !s.atEnd() {
		return nil, false
	}
	return appendCanonical(make([]byte, 0, len(data)), tree), true
}

// Equal reports whether two bodies are the same JSON value. A body that has no
// [Canonical] form equals only its own bytes.
func Equal(a, b []byte) bool {
	if bytes.Equal(a, b) {
		return true
	}
	a, okA := Canonical(a)
	b, okB := Canonical(b)
	return okA && okB && bytes.Equal(a, b)
}

func appendCanonical(out []byte, tree any) []byte {
	switch v := tree.(type) {
	case map[string]any:
		out = append(out, '{')
		for i, key := range slices.Sorted(maps.Keys(v)) {
			if i > 0 {
				out = append(out, ',')
			}
			out = append(appendString(out, []byte(key)), ':')
			out = appendCanonical(out, v[key])
		}
		return append(out, '}')
	case []any:
		out = append(out, '[')
		for i, item := range v {
			if i > 0 {
				out = append(out, ',')
			}
			out = appendCanonical(out, item)
		}
		return append(out, ']')
	case string:
		return appendString(out, []byte(v))
	case json.Number:
		return appendNumber(out, string(v))
	case bool:
		return strconv.AppendBool(out, v)
	default:
		return append(out, "null"...)
	}
}

func appendNumber(out []byte, literal string) []byte {
	n := parseDecimal(literal)
	if n.inexact {
		return append(out, literal...) // equal only to itself, which errs on the safe side
	}
	if text, ok := n.integer(); ok {
		return append(out, text...)
	}
	return fmt.Appendf(out, "%s%se%d", n.sign, n.digits, n.exponent)
}

func appendString(out, text []byte) []byte {
	out = append(out, '"')
	for _, c := range text {
		switch {
		case c == '"', c == '\\':
			out = append(out, '\\', c)
		case c < ' ':
			out = fmt.Appendf(out, `\u%04x`, c)
		default:
			out = append(out, c)
		}
	}
	return append(out, '"')
}
