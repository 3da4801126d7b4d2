// Package shape describes the JSON of events, and judges whether a build would
// misread what other builds have stored. It does no I/O.
package shape

import (
	"encoding"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
)

// A Shape is the fields and types of a JSON value. Its own JSON is a stored format.
type Shape struct {
	Type   string            `json:"type"`
	Fields map[string]*Shape `json:"fields,omitempty"` // of an object; a list or a map has only the key "*"

	optional bool // the JSON may leave this field out; known only of this build's shapes
}

const (
	element   = "*"
	anything  = "any"
	recursive = "recursive" // a type inside itself, whose fields are described further out
)

// Of returns the shape of a type.
func Of(schema *body.Schema) *Shape { return of(schema, nil) }

func of(schema *body.Schema, outer []reflect.Type) *Shape {
	if slices.Contains(outer, schema.Type) {
		return &Shape{Type: recursive}
	}
	schema = opened(schema)
	s, outer := &Shape{Type: typeOf(schema), Fields: map[string]*Shape{}}, append(outer, schema.Type)
	if schema.Elem != nil {
		s.Fields[element] = of(schema.Elem, outer)
	}
	for _, f := range schema.Fields {
		s.Fields[f.Name] = of(f.Schema, outer)
		s.Fields[f.Name].optional = !f.Required
	}
	return s
}

// opened gives the schema of a struct with its own UnmarshalJSON the fields that JSON would see.
// Unless the struct also encodes itself, it is stored as an object with just those.
func opened(schema *body.Schema) *body.Schema {
	if schema.Kind != body.Any || schema.Type.Kind() != reflect.Struct {
		return schema
	}
	open := *schema
	for _, f := range lossless.Fields(schema.Type) {
		field, err := body.Of(f.Type)
		if err != nil {
			field = &body.Schema{Kind: body.Any, Type: f.Type}
		}
		_, options, _ := strings.Cut(f.Tag.Get("json"), ",")
		if strings.Contains(options, "string") {
			field.Kind, field.Format = body.String, body.Quoted
		}
		open.Fields = append(open.Fields, body.Field{Name: f.Key, Schema: field, Required: !strings.Contains(options, "omit")})
	}
	p := reflect.PointerTo(schema.Type)
	if len(open.Fields) > 0 && !p.Implements(reflect.TypeFor[json.Marshaler]()) && !p.Implements(reflect.TypeFor[encoding.TextMarshaler]()) {
		open.Kind = body.Object
	}
	return &open
}

// typeOf names a type by how it is read. The name of a Go type counts only if the type decodes itself.
func typeOf(schema *body.Schema) string {
	switch t := schema.Type; {
	case t.Kind() == reflect.Interface, t == reflect.TypeFor[json.RawMessage]():
		return anything
	case schema.Kind == body.Any, schema.Format == body.Text, t == reflect.TypeFor[json.Number]():
		name, _, _ := strings.Cut(t.Name(), "[")
		return "type " + name
	case schema.Format == body.Quoted:
		return "quoted " + t.Kind().String()
	case schema.Format != "":
		return string(schema.Format)
	case t.Kind() == reflect.Int, t.Kind() == reflect.Uint:
		return t.Kind().String() + "64"
	case schema.Kind == body.Map && keyOf(t) != "string":
		return "map by " + keyOf(t)
	case t.Kind() == reflect.Array:
		return "array of " + strconv.Itoa(t.Len())
	case schema.Kind == body.Integer, schema.Kind == body.Number:
		return t.Kind().String()
	}
	return string(schema.Kind)
}

// keyOf names the type of a map's keys by how they are read.
func keyOf(t reflect.Type) string {
	key, err := body.Of(t.Key())
	if err != nil {
		return t.Key().String()
	}
	return typeOf(key)
}

// Infer returns the shape of a stored value whose type is not known. A part that
// fits the reader's schema is taken to be of the reader's type. The schema may be nil.
func Infer(schema *body.Schema, data []byte) *Shape {
	s := new(Shape)
	s.add(schema, data, nil)
	return s
}

// add merges one value into s, which may describe all elements of a list.
func (s *Shape) add(schema *body.Schema, data json.RawMessage, outer []reflect.Type) {
	var (
		entries map[string]json.RawMessage
		items   []json.RawMessage
	)
	if schema == nil {
		s.Type = jsonType(data)
		return
	}
	whole := schema
	if data[0] == '{' {
		schema = opened(schema)
	}
	switch {
	case slices.Contains(outer, schema.Type):
		s.Type = recursive
		return
	case !fits(schema, data, &entries, &items):
		s.Type = "JSON " + jsonType(data)
		return
	case schema.Kind == body.Any: // its JSON says nothing of its fields
		*s = *of(whole, outer)
		return
	case s.Type == "":
		s.Type, s.Fields = typeOf(schema), map[string]*Shape{}
	}
	addField := func(name string, field *body.Schema, value json.RawMessage) {
		if s.Fields == nil { // an earlier element did not fit
			return
		}
		if s.Fields[name] == nil {
			s.Fields[name] = new(Shape)
		}
		s.Fields[name].add(field, value, append(outer, schema.Type))
	}
	for _, item := range items {
		addField(element, schema.Elem, item)
	}
	for key, value := range entries {
		switch f := schema.Field(key); {
		case schema.Kind == body.Map:
			addField(element, schema.Elem, value)
		case f != nil:
			addField(f.Name, f.Schema, value)
		case string(value) != "null":
			addField(key, nil, value)
		}
	}
}

// fits reports whether data can be read as the schema's type. It leaves the parts
// of a container unread, in entries or items.
func fits(schema *body.Schema, data []byte, entries *map[string]json.RawMessage, items *[]json.RawMessage) bool {
	into := reflect.New(schema.Type).Interface()
	switch {
	case schema.Kind == body.Object, schema.Kind == body.Map:
		into = entries
	case schema.Kind == body.Array:
		into = items
	case schema.Format == body.Quoted:
		into = new(string)
	}
	return json.Unmarshal(data, into) == nil
}

func jsonType(data []byte) string {
	switch data[0] {
	case '{':
		return string(body.Object)
	case '[':
		return string(body.Array)
	case '"':
		return string(body.String)
	case 't', 'f':
		return string(body.Boolean)
	}
	if _, err := strconv.ParseInt(string(data), 10, 64); err == nil {
		return "int64"
	}
	return "float64"
}

// A Path leads from the top of a value to one of its fields.
type Path []string

func (p Path) String() string { return strings.Join(p, ".") }

// at returns the shape of a field, or nil. As in encoding/json, letter case does not count.
func (s *Shape) at(path Path) *Shape {
	if s == nil || len(path) == 0 {
		return s
	}
	first, rest := path[0], path[1:]
	for name, field := range s.Fields {
		if strings.EqualFold(name, first) {
			return field.at(rest)
		}
	}
	return nil
}

// A Difference is how a reader's shape departs from a stored one.
type Difference struct {
	Went    []Path // stored, and unknown to the reader
	Came    []Path // known to the reader, and not stored
	Retyped []Path
}

// MayRename reports whether a field went while another came.
func (d *Difference) MayRename() bool { return len(d.Went) > 0 && len(d.Came) > 0 }

// Compare lists the outermost fields in which two shapes differ, in order of name.
func Compare(stored, reader *Shape) Difference {
	var d Difference
	d.add(nil, stored, reader)
	return d
}

func (d *Difference) add(path Path, stored, reader *Shape) {
	switch {
	case reader.Type == anything:
		return
	case stored.Type != reader.Type && !widens(stored.Type, reader.Type):
		d.Retyped = append(d.Retyped, path)
		if len(stored.Fields) == 0 || len(reader.Fields) == 0 || (stored.Fields[element] == nil) != (reader.Fields[element] == nil) {
			return
		}
	}
	for _, name := range slices.Sorted(maps.Keys(stored.Fields)) {
		inner := append(slices.Clip(path), name)
		if field := reader.at(Path{name}); field != nil {
			d.add(inner, stored.Fields[name], field)
		} else {
			d.Went = append(d.Went, inner)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(reader.Fields)) {
		if name != element && stored.at(Path{name}) == nil {
			d.Came = append(d.Came, append(slices.Clip(path), name))
		}
	}
}

// widens reports whether to is a larger type of number that holds every value of from.
func widens(from, to string) bool {
	for _, sizes := range [][]string{
		{"int8", "int16", "int32", "int64"}, {"uint8", "uint16", "uint32", "uint64"}, {"uint8", "uint16", "uint32", "int64"}, {"float32", "float64"},
	} {
		if i := slices.Index(sizes, from); i >= 0 && slices.Contains(sizes[i:], to) {
			return true
		}
	}
	return false
}
