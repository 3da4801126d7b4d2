package body

import (
	"encoding/json"
	"reflect"
	"strconv"
	"strings"
)

const decimalPattern = `^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$`

// describeOpaque says what a type with its own unmarshaler takes, if that is a UUID, a decimal
// or a large integer. It tries samples, so that it need know no library by name.
func describeOpaque(t reflect.Type) (n node, ok bool) {
	switch {
	case keeps(t, `"neither a number nor an id"`):
		return n, false
	case keeps(t, `"f47ac10b-58cc-4372-a567-0e02b2c3d479"`) && !keeps(t, `"f47ac10b"`):
		return node{Type: "string", Format: "uuid"}, true
	case keeps(t, `"-1234.25"`) && !keeps(t, `"1.2.3"`):
		return node{Type: "string", Format: "decimal", Pattern: decimalPattern}, true
	case keeps(t, `-1234.25`):
		return node{Type: "number", Format: "decimal"}, true
	case keeps(t, `-123456789012345678901234567890`):
		return node{Type: "integer"}, true
	}
	return n, false
}

// keeps reports whether a type reads a JSON value and writes it back, perhaps with more decimal places.
func keeps(t reflect.Type, sample string) bool {
	written := rewrite(t, sample)
	if !strings.Contains(sample, ".") {
		return written == sample
	}
	return strings.TrimRight(written, `0"`) == strings.TrimRight(sample, `"`)
}

// rewrite returns the JSON that a type writes for what it has read, or "" if it refuses.
func rewrite(t reflect.Type, sample string) (written string) {
	defer func() { _ = recover() }() // the methods are the application's, and a panic is a refusal
	value := reflect.New(t).Interface()
	if json.Unmarshal([]byte(sample), value) != nil {
		return ""
	}
	data, _ := json.Marshal(value) // nil if it fails
	return string(data)
}

// quoted returns a default that is a JSON number as a string.
func quoted(value json.RawMessage) json.RawMessage {
	if len(value) == 0 || !startsNumber(value[0]) {
		return value
	}
	return json.RawMessage(strconv.Quote(string(value)))
}
