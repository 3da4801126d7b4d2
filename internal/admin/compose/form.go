// Package compose helps an operator to write a command: as a form made from its
// schema, and as the shell lines and headers that would send it.
package compose

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
)

// maxNesting is how deep objects are spread into fields. A deeper one is typed as JSON.
const maxNesting = 3

// A Field is one input of a form.
type Field struct {
	Name     string // of the input
	Label    string // its path in the body, such as total.cents
	Hint     string // its type, bounds and default
	Doc      string
	Required bool     // wherever the objects above it are given
	Choices  []string // if it has only these values
	Lines    bool     // it takes JSON that may be long
	Example  string

	Value   string // as it was typed
	Problem string

	key      string
	schema   *body.Schema
	children []*Field // of an object that is spread
}

// A Form is the fields of one command's body.
type Form struct {
	schema *body.Schema
	top    []*Field
}

// NewForm makes a form with the values that were typed, by the names of its inputs.
func NewForm(schema *body.Schema, typed url.Values) *Form {
	return &Form{schema: schema, top: fieldsOf(schema, &Field{Name: "body", Required: true}, typed, 1)}
}

func fieldsOf(schema *body.Schema, parent *Field, typed url.Values, depth int) []*Field {
	fields := make([]*Field, len(schema.Fields))
	for i, declared := range schema.Fields {
		s := declared.Schema
		f := &Field{
			Name: parent.Name + "/" + url.PathEscape(declared.Name), Label: strings.TrimPrefix(parent.Label+"."+declared.Name, "."),
			Hint: hint(&declared), Doc: declared.Doc, Required: declared.Required, Choices: s.Enum, key: declared.Name, schema: s,
		}
		f.Value = typed.Get(f.Name)
		switch {
		case s.Kind == body.Boolean:
			f.Choices = []string{"true", "false"}
		case s.Kind == body.Object && len(s.Fields) > 0 && depth < maxNesting:
			f.children = fieldsOf(s, f, typed, depth+1)
		case s.Kind == body.Object || s.Kind == body.Map || s.Kind == body.Array:
			f.Lines, f.Choices, f.Example = true, nil, example(s, 0)
		case s.Format == body.DateTime:
			f.Example = exampleTime
		}
		fields[i] = f
	}
	return fields
}

// Fields lists the inputs in the order of their declaration.
func (f *Form) Fields() []*Field { return leaves(f.top) }

func leaves(fields []*Field) (all []*Field) {
	for _, f := range fields {
		if f.children == nil {
			all = append(all, f)
		}
		all = append(all, leaves(f.children)...)
	}
	return all
}

// Body returns the JSON that the form holds. An empty field is left out, unless it is
// required text. What is not of its field's type is kept as a string, for [Form.Check] to name.
func (f *Form) Body() []byte { return object(f.top) }

func object(fields []*Field) []byte {
	var members [][]byte
	for _, f := range fields {
		if value := f.encode(); value != nil {
			members = append(members, slices.Concat(quote(f.key), []byte(":"), value))
		}
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}

func (f *Field) encode() []byte {
	text := strings.TrimSpace(f.Value)
	var compact bytes.Buffer
	switch {
	case f.children != nil && (f.Required || slices.ContainsFunc(leaves(f.children), func(leaf *Field) bool { return leaf.Value != "" })):
		return object(f.children)
	case f.schema.Kind == body.String && (f.Value != "" || f.Required && f.Choices == nil):
		return quote(f.Value)
	case text == "":
		return nil
	case json.Compact(&compact, []byte(text)) == nil:
		return compact.Bytes()
	}
	return quote(f.Value)
}

func quote(text string) []byte {
	data, _ := lossless.Marshal(text) // a string always encodes
	return data
}

// Check returns the first thing in the form that the schema refuses, and notes it as its field's Problem.
func (f *Form) Check() error {
	for _, field := range f.Fields() {
		var value json.RawMessage
		switch {
		case !utf8.ValidString(field.Value):
			field.Problem = "is not valid UTF-8"
		case field.Lines && strings.TrimSpace(field.Value) != "":
			if err := json.Unmarshal([]byte(field.Value), &value); err != nil {
				field.Problem = "is not JSON: " + err.Error()
			}
		}
		if field.Problem != "" {
			return errors.Invalid("field %q %s", field.Label, field.Problem)
		}
	}
	err := f.schema.Check(f.Body())
	if cause, ok := errors.AsType[*body.Error](err); ok {
		for _, field := range f.Fields() {
			switch rest, under := strings.CutPrefix(cause.Path, field.Label); {
			case under && rest == "":
				field.Problem = cause.Reason
			case under && (rest[0] == '.' || rest[0] == '['):
				field.Problem = cause.Error()
			}
		}
	}
	return err
}

// Example returns a body that has the required fields, with values to be replaced.
func (f *Form) Example() []byte { return []byte(example(f.schema, 0)) }

const exampleTime = "2030-01-31T12:00:00Z"

func example(s *body.Schema, depth int) string {
	switch {
	case depth > 2*maxNesting:
		return "null"
	case s.Kind == body.Object:
		var members []string
		for _, f := range s.Fields {
			if f.Required {
				members = append(members, string(quote(f.Name))+":"+example(f.Schema, depth+1))
			}
		}
		return "{" + strings.Join(members, ",") + "}"
	case s.Kind == body.Map:
		return `{"key":` + example(s.Elem, depth+1) + "}"
	case s.Kind == body.Array:
		return "[" + example(s.Elem, depth+1) + "]"
	case s.Kind == body.String && len(s.Enum) > 0:
		return string(quote(s.Enum[0]))
	case len(s.Enum) > 0:
		return s.Enum[0]
	case s.Format == body.DateTime:
		return string(quote(exampleTime))
	case s.Kind == body.Integer || s.Kind == body.Number:
		return string(cmp.Or(s.Min, "0"))
	case s.Kind == body.Boolean:
		return "false"
	}
	return `"text"`
}

func hint(f *body.Field) string {
	s := f.Schema
	parts := []string{map[body.Kind]string{
		body.String: "text", body.Integer: "whole number", body.Number: "number", body.Boolean: "true or false",
		body.Array: "JSON list", body.Map: "JSON object", body.Object: "JSON object", body.Any: "JSON, or text",
	}[s.Kind]}
	if s.Format == body.DateTime || s.Format == body.Base64 {
		parts[0] = string(s.Format)
	}
	bound := func(format string, value any, declared bool) {
		if declared {
			parts = append(parts, fmt.Sprintf(format, value))
		}
	}
	bound("from %s", s.Min, s.Min != "")
	bound("up to %s", s.Max, s.Max != "")
	bound("length from %d", s.MinLength, s.MinLength > 0)
	bound("length up to %d", s.MaxLength, s.MaxLength > 0)
	bound("%s if empty", f.Default, f.Default != nil)
	bound("%s", "optional", !f.Required && f.Default == nil)
	return strings.Join(parts, ", ")
}
