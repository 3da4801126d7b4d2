package body

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/lossless"
)

var (
	jsonUnmarshaler = reflect.TypeFor[json.Unmarshaler]()
	textUnmarshaler = reflect.TypeFor[encoding.TextUnmarshaler]()
	timeType        = reflect.TypeFor[time.Time]()
	numberType      = reflect.TypeFor[json.Number]()
	rawType         = reflect.TypeFor[json.RawMessage]()
)

// For derives the schema of T. See [Of].
func For[T any]() (*Schema, error) { return Of(reflect.TypeFor[T]()) }

// Of derives the schema of a type. Its error joins one error for each tag that
// makes no sense. Package lossless reports the fields that JSON cannot fill.
func Of(t reflect.Type) (*Schema, error) {
	d := deriver{known: map[reflect.Type]Schema{}}
	s := d.schema(t, t.String())
	// Tags are read last, since a default may be of a type still being derived.
	for _, f := range d.fields {
		d.note(f.where, f.constrain())
	}
	if len(d.mistakes) == 0 {
		for _, f := range d.fields {
			d.note(f.where, f.checkDefault())
			d.note(f.where, f.checkPersonal())
		}
	}
	if len(d.mistakes) > 0 {
		return nil, errors.Join(d.mistakes...)
	}
	s.holdsTime = HoldsTime(t)
	return &s, nil
}

type deriver struct {
	known    map[reflect.Type]Schema
	fields   []taggedField
	mistakes []error
}

func (d *deriver) note(where string, err error) {
	if err != nil {
		d.mistakes = append(d.mistakes, fmt.Errorf("%s: %w", where, err))
	}
}

func (d *deriver) schema(t reflect.Type, where string) Schema {
	nullable := false
	for depth := 0; t.Kind() == reflect.Pointer && depth < MaxDepth; depth++ {
		t, nullable = t.Elem(), true
	}
	s, ok := d.known[t]
	if !ok {
		s = d.derive(t, where)
	}
	s.Nullable = s.Nullable || nullable
	return s
}

// derive adds a container's schema to d.known before filling in Elem or Fields,
// which all copies of the schema share. A recursive type thus finds itself there.
func (d *deriver) derive(t reflect.Type, where string) Schema {
	s := Schema{Type: t}
	zero := reflect.Zero(t)
	if t.Kind() == reflect.Struct || decodesItself(t) {
		d.note(where, checkTagsAreRead(t, decodesItself(t), map[reflect.Type]bool{}))
	}
	switch kind := t.Kind(); {
	case t == timeType:
		s.Kind, s.Format = String, DateTime
	case reflect.PointerTo(t).Implements(jsonUnmarshaler):
		s.Kind, s.Nullable = Any, t == rawType
	case reflect.PointerTo(t).Implements(textUnmarshaler):
		s.Kind, s.Format = String, Text
	case t == numberType, zero.CanFloat():
		s.Kind = Number
	case zero.CanInt(), zero.CanUint():
		s.Kind = Integer
	case kind == reflect.String:
		s.Kind = String
	case kind == reflect.Bool:
		s.Kind = Boolean
	case kind == reflect.Interface && t.NumMethod() == 0:
		s.Kind, s.Nullable = Any, true
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8 && !decodesItself(t.Elem()):
		s.Kind, s.Format = String, Base64
	case kind == reflect.Slice, kind == reflect.Array, kind == reflect.Map:
		s.Kind, s.Elem = Array, new(Schema)
		if kind == reflect.Map {
			s.Kind = Map
		}
		if kind == reflect.Array {
			s.MinLength, s.MaxLength = t.Len(), t.Len()
		}
		d.known[t] = s
		*s.Elem = d.schema(t.Elem(), where)
	case kind == reflect.Struct:
		members := d.members(t, where)
		s.Kind, s.Fields = Object, make([]Field, len(members))
		d.known[t] = s
		for i, m := range members {
			at := where + "." + m.Path
			subject, err := subjectOf(m, members)
			d.note(at, err)
			s.Fields[i] = Field{Name: m.Key, Schema: new(d.schema(m.Type, at)), Personal: subject, index: m.Index}
			d.fields = append(d.fields, taggedField{&s.Fields[i], m.StructField, at, s.Fields})
		}
	default:
		s.Kind = Any
	}
	return s
}

func decodesItself(t reflect.Type) bool {
	p := reflect.PointerTo(t)
	return p.Implements(jsonUnmarshaler) || p.Implements(textUnmarshaler)
}

// members lists the fields that JSON sees. A body may spell a key in any letter
// case, so two names that differ only in case are a mistake.
func (d *deriver) members(t reflect.Type, where string) []lossless.Field {
	fields := lossless.Fields(t)
	for i, f := range fields {
		clashes := func(other lossless.Field) bool { return other.Key != f.Key && strings.EqualFold(other.Key, f.Key) }
		if slices.ContainsFunc(fields[:i], clashes) {
			d.note(where+"."+f.Path, fmt.Errorf("two fields are named %q, in some letter case", f.Key))
		}
	}
	return fields
}
