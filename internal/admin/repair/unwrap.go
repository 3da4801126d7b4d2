package repair

import (
	"encoding/binary"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"
)

// Each function here returns what is inside one wrapping, or "" if the text
// does not have that wrapping.

func fromUTF16(text string) (string, reason) {
	var order binary.ByteOrder
	switch {
	case len(text) < 2:
		return "", reason{}
	case text[:2] == "\xff\xfe", text[0] != 0 && text[1] == 0:
		order = binary.LittleEndian
	case text[:2] == "\xfe\xff", text[0] == 0 && text[1] != 0:
		order = binary.BigEndian
	default:
		return "", reason{}
	}
	data, units := []byte(text), make([]uint16, len(text)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	r := certain(UTF16, "the body is UTF-16, and must be UTF-8")
	const highSurrogates = 0xD800 >> 10
	if halfPair := units[len(units)-1]>>10 == highSurrogates; halfPair || len(text)%2 == 1 {
		r = guessed(UTF16, "the body is UTF-16 that ends in the middle of a character, so more may be lost")
		if halfPair {
			units = units[:len(units)-1]
		}
	}
	runes := utf16.Decode(units)
	if !slices.Equal(utf16.Encode(runes), units) {
		return "", reason{} // decoding replaced a lone surrogate
	}
	return strings.TrimPrefix(string(runes), byteOrderMark), r
}

// openingFence matches the start of a Markdown code block or span.
var openingFence = regexp.MustCompile("^(`+|~{3,})(?i:json[c5]?|javascript|js|text)?")

func fromFence(text string) (string, reason) {
	text = strings.Trim(text, jsonSpace)
	opening := openingFence.FindStringSubmatch(text)
	if opening == nil {
		return "", reason{}
	}
	inner, closed := strings.CutSuffix(text[len(opening[0]):], opening[1])
	if !closed {
		return "", reason{}
	}
	return strings.Trim(inner, jsonSpace), certain(MarkdownFence, "the body is inside a Markdown code fence")
}

// fromQuotes undoes the ways in which a body gets encoded as a string.
func fromQuotes(text string) (string, reason) {
	text = strings.Trim(text, jsonSpace)
	if root := parse(text); root != nil && root.isString() {
		return unquote(root.raw), certain(DoubleEncoded, "the body is JSON inside a JSON string")
	}
	if parse(text) == nil && strings.HasPrefix(text, `{\"`) && parse(`"`+text+`"`) != nil {
		return unquote(`"` + text + `"`), certain(DoubleEncoded, "the body is escaped as if it were inside a JSON string")
	}
	if len(text) < 2 || text[0] != text[len(text)-1] || text[0] != '"' && text[0] != '\'' {
		return "", reason{}
	}
	switch inner := text[1 : len(text)-1]; {
	case parse(inner) == nil:
		return "", reason{}
	case strings.Contains(inner, `\`):
		return inner, guessed(DoubleEncoded, "the body is inside quotes, and its backslashes may or may not have been doubled")
	default:
		return inner, certain(DoubleEncoded, "the body is inside quotes")
	}
}
