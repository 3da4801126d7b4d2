// Package body checks and decodes the JSON bodies of commands, against a
// [Schema] derived from a Go type.
//
// Fields are named as in encoding/json. A field is required unless it is a
// pointer, has a default, or is tagged omitempty or omitzero. Further tags:
//
//	default:"USD"    the value of an absent field: text for a string, else JSON
//	enum:"USD,EUR"   the allowed strings or integers, also for a list of them
//	min:"1" max:"9"  bounds of a number, or of the length of a string, list or map
//	doc:"…"          a description for the JSON Schema
//	personal:"true"  a [Blanker] may blank it; see [Subject]
package body

import (
	"encoding/json"
	"reflect"
	"strings"
)

// MaxDepth is the deepest nesting of objects and arrays in a body.
const MaxDepth = 64

// A Kind is the sort of JSON value that a [Schema] takes.
type Kind string

// The kinds.
const (
	Object  Kind = "object" // has Fields
	Map     Kind = "map"    // an object with any keys; has Elem
	Array   Kind = "array"  // has Elem
	String  Kind = "string"
	Integer Kind = "integer"
	Number  Kind = "number"
	Boolean Kind = "boolean"
	Any     Kind = "any" // an interface, or a type with its own UnmarshalJSON
)

// A Format says what a [String] must hold.
type Format string

// The formats. Plain text has none.
const (
	DateTime Format = "date-time" // RFC 3339
	Base64   Format = "base64"
	Text     Format = "text"   // whatever the type's UnmarshalText takes
	Quoted   Format = "quoted" // a JSON value inside a string: the tag option ",string"
)

// A Schema describes the JSON that fits a Go type. It is read-only. The schema
// of a recursive type is cyclic, so walk it along a value, or keep track of Type.
type Schema struct {
	Kind     Kind
	Type     reflect.Type // with pointers removed
	Format   Format
	Nullable bool // null is a value here, even where one is required

	Fields []Field // of an Object, in the order of declaration
	Elem   *Schema // of an Array or a Map

	Enum     []string    // of a String, or of an Integer in decimal; empty allows all
	Min, Max json.Number // of an Integer or Number, inclusive; empty if not declared

	// Bounds on the characters of a String or the entries of an Array or Map.
	// A MaxLength of 0 is no bound.
	MinLength, MaxLength int

	min, max  reflect.Value // Min and Max as values of Type
	holdsTime bool          // set only where decoding starts
}

// A Field is one key of an [Object].
type Field struct {
	Name     string
	Schema   *Schema
	Required bool
	Default  json.RawMessage // nil if none
	Doc      string
	Personal *Subject // nil unless the field is tagged personal

	index []int
}

// Field returns the field that a key names, in any letter case, or nil.
func (s *Schema) Field(key string) *Field {
	if i := s.fieldIndex(key); i >= 0 {
		return &s.Fields[i]
	}
	return nil
}

func (s *Schema) fieldIndex(key string) int {
	for i := range s.Fields {
		if s.Fields[i].Name == key {
			return i
		}
	}
	for i := range s.Fields {
		if strings.EqualFold(s.Fields[i].Name, key) {
			return i
		}
	}
	return -1
}

// FieldNames lists the keys of an [Object].
func (s *Schema) FieldNames() []string {
	names := make([]string, len(s.Fields))
	for i, f := range s.Fields {
		names[i] = f.Name
	}
	return names
}
