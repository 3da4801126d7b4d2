package body

import (
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/settle/settle/internal/engine/lossless"
)

// Encode returns the body of a command that Go code sends. It is as from [lossless.Body],
// but a field that was left at zero has its default. A pointer to zero is a real zero.
func Encode(value any) ([]byte, error) {
	data, err := lossless.Body(value, lossless.Send) // first, since it refuses a value that contains itself
	if err != nil || value == nil {
		return data, err
	}
	s := schemaWithDefaults(reflect.TypeOf(value))
	if s == nil {
		return data, nil
	}
	filled, changed := s.fill(reflect.ValueOf(value))
	if !changed {
		return data, nil
	}
	return lossless.Body(filled.Interface(), lossless.Send)
}

// defaulted caches schemaWithDefaults. A program has a bounded number of types.
var defaulted sync.Map

// schemaWithDefaults returns nil for a type that has no defaults, and for a type whose tags
// make no sense here: such a type is not a command's, and its tags are for another library.
func schemaWithDefaults(t reflect.Type) *Schema {
	known, ok := defaulted.Load(t)
	if !ok {
		s, err := Of(t)
		if err != nil || !s.hasDefaults() {
			s = nil
		}
		known, _ = defaulted.LoadOrStore(t, s)
	}
	return known.(*Schema)
}

func (s *Schema) hasDefaults() (found bool) {
	s.visit(map[reflect.Type]bool{}, func(s *Schema) {
		found = found || slices.ContainsFunc(s.Fields, func(f Field) bool { return f.Default != nil })
	})
	return found
}

// fill returns v with its defaults. It copies what it changes, since v is the sender's.
func (s *Schema) fill(v reflect.Value) (_ reflect.Value, changed bool) {
	switch {
	case v.Kind() == reflect.Pointer && !v.IsNil():
		if target, changed := s.fill(v.Elem()); changed {
			return copyOf(target).Addr().Convert(v.Type()), true
		}
	case v.Kind() == reflect.Pointer:
	case s.Kind == Object:
		return s.fillFields(v)
	case s.Kind == Array:
		for i := range v.Len() {
			if item, ok := s.Elem.fill(v.Index(i)); ok {
				if !changed {
					v, changed = copyOf(v), true
				}
				v.Index(i).Set(item)
			}
		}
	case s.Kind == Map:
		for key, entry := range v.Seq2() {
			if entry, ok := s.Elem.fill(entry); ok {
				if !changed {
					v, changed = copyOf(v), true
				}
				v.SetMapIndex(key, entry)
			}
		}
	}
	return v, changed
}

func (s *Schema) fillFields(v reflect.Value) (_ reflect.Value, changed bool) {
	for _, f := range s.Fields {
		old, err := v.FieldByIndexErr(f.index)
		if err != nil || !old.CanInterface() || old.IsZero() && absentAtZero(s.Type.FieldByIndex(f.index)) {
			continue
		}
		filled, ok := f.fill(old)
		if !ok {
			continue
		}
		if !changed {
			v, changed = copyOf(v), true
		}
		field := v
		for _, i := range f.index {
			if field.Kind() == reflect.Pointer { // an embedded struct, which is still the sender's
				field.Set(copyOf(field.Elem()).Addr())
				field = field.Elem()
			}
			field = field.Field(i)
		}
		field.Set(filled)
	}
	return v, changed
}

func (f Field) fill(v reflect.Value) (_ reflect.Value, changed bool) {
	if f.Default == nil || !v.IsZero() {
		return f.Schema.fill(v)
	}
	preset := reflect.New(v.Type()).Elem()
	return preset, f.Schema.decodeAll(f.Default, preset) == nil // Of has checked that it decodes
}

// absentAtZero reports whether JSON leaves a field's zero value out, or writes null
// for it. The decoder then gives the default.
func absentAtZero(f reflect.StructField) bool {
	options := strings.Split(f.Tag.Get("json"), ",")[1:]
	switch f.Type.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map, reflect.Interface:
		return true
	case reflect.Struct, reflect.Array:
		return slices.Contains(options, "omitzero")
	default:
		return slices.Contains(options, "omitzero") || slices.Contains(options, "omitempty")
	}
}

// copyOf returns a copy of v whose own fields, items or entries can be set.
func copyOf(v reflect.Value) reflect.Value {
	c := reflect.New(v.Type()).Elem()
	switch v.Kind() {
	case reflect.Slice:
		c.Set(reflect.AppendSlice(c, v))
	case reflect.Map:
		c.Set(reflect.MakeMapWithSize(v.Type(), v.Len()))
		for key, entry := range v.Seq2() {
			c.SetMapIndex(key, entry)
		}
	default:
		c.Set(v)
	}
	return c
}
