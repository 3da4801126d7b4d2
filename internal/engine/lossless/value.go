package lossless

import (
	"bytes"
	"encoding"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

const (
	maxDepth     = 10_000 // as in encoding/json; it ends the walk over a cycle
	maxPathNames = 16
)

// check returns an error that names the field, if encoding the value behind
// pointer has failed or lost something. Data and encodeErr are the encoder's
// results. For most types, check only searches data for a replacement character.
func (p *Plan) check(pointer any, data []byte, encodeErr error) error {
	// The encoder writes U+FFFD in place of invalid UTF-8.
	suspect := encodeErr != nil || bytes.Contains(data, []byte(`\ufffd`)) || bytes.Contains(data, []byte("\uFFFD"))
	if !suspect && !p.walkEvery {
		return nil
	}
	v := reflect.ValueOf(pointer).Elem()
	if !v.IsValid() {
		return encodeErr
	}
	w := walker{suspect: suspect}
	if err := w.walk(p.root, v, 0); err != nil {
		path := append([]string{v.Type().String()}, w.path[:min(len(w.path), maxPathNames)]...)
		return fmt.Errorf("%s: %w", strings.Join(path, "."), err)
	}
	return encodeErr
}

// A walker visits a value, and stops at its first loss.
type walker struct {
	suspect bool     // also try the marshalers, to find the one at fault
	path    []string // names of fields only: keys and values may be private
}

func (w *walker) walk(n *node, v reflect.Value, depth int) error {
	switch {
	case depth > maxDepth:
		return errors.New("the value contains itself, or is nested too deeply")
	case n.opaque && w.suspect:
		return tryMarshaler(v)
	case n.opaque:
		return nil
	}
	if err := w.walkParts(n, v, depth+1); err != nil || !n.roundTrip {
		return err
	}
	data, err := encode(v)
	if err != nil {
		return err
	}
	back, err := decode(data, v.Type())
	if err != nil {
		return fmt.Errorf("a %s cannot be read back from its JSON: %w", v.Type(), err)
	}
	if !n.same(v, back) {
		return fmt.Errorf("a %s comes back from JSON as another value; it needs a marshaler and an unmarshaler that agree", v.Type())
	}
	return nil
}

func (w *walker) walkParts(n *node, v reflect.Value, depth int) error {
	switch v.Kind() {
	case reflect.String:
		return checkText(v.String())
	case reflect.Float32, reflect.Float64:
		if f := v.Float(); math.IsNaN(f) || math.IsInf(f, 0) {
			return fmt.Errorf("JSON cannot hold %v", f)
		}
	case reflect.Pointer:
		switch {
		case v.IsNil():
		case n.notNull && v.Elem().IsNil():
			return fmt.Errorf("a pointer to a nil %s would come back from JSON as a nil pointer", v.Type().Elem())
		default:
			return w.walk(n.elem, v.Elem(), depth)
		}
	case reflect.Interface:
		return w.walkInterface(v, depth)
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			if err := w.walk(n.elem, v.Index(i), depth); err != nil {
				return err
			}
		}
	case reflect.Map:
		return w.walkEntries(n, v, depth)
	case reflect.Struct:
		return w.walkMembers(n, v, depth)
	default:
	}
	return nil
}

// walkInterface checks only how the contents are written, since they come back
// as maps, slices, strings and json.Numbers whatever their type was.
func (w *walker) walkInterface(v reflect.Value, depth int) error {
	if v.IsNil() {
		return nil
	}
	p := planFor(planKey{v.Elem().Type(), Publish, false})
	if p.err != nil || !p.walkEvery && !w.suspect {
		return p.err
	}
	return w.walk(p.root, v.Elem(), depth)
}

func (w *walker) walkEntries(n *node, v reflect.Value, depth int) error {
	for key, elem := range v.Seq2() {
		var err error
		if key.Kind() == reflect.String {
			err = checkText(key.String())
		} else if w.suspect {
			err = tryMarshaler(key)
		}
		if err == nil {
			err = w.walk(n.elem, elem, depth)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) walkMembers(n *node, v reflect.Value, depth int) error {
	for i := range n.members {
		m := &n.members[i]
		field, err := v.FieldByIndexErr(m.Index)
		if err != nil {
			continue // an embedded pointer is nil, so the field does not exist
		}
		w.path = append(w.path, m.Path)
		if m.asksIsZero && saysZero(field) {
			if !m.same(field, reflect.Zero(m.Type)) {
				return errors.New("omitzero would lose this value: its IsZero method is true, but it is not the zero value")
			}
		} else if err := w.walk(m.node, field, depth); err != nil {
			return err
		}
		w.path = w.path[:len(w.path)-1]
	}
	return nil
}

func saysZero(v reflect.Value) bool {
	if canBeNil(v.Type()) && v.IsNil() {
		return true
	}
	z, ok := reflect.TypeAssert[isZeroer](v)
	if !ok {
		z, _ = reflect.TypeAssert[isZeroer](pointerTo(v))
	}
	return z.IsZero()
}

func checkText(text string) error {
	if !utf8.ValidString(text) {
		return errors.New("the text is not valid UTF-8, so JSON would change it; use []byte for bytes")
	}
	return nil
}

func tryMarshaler(v reflect.Value) error {
	data, err := encode(v)
	if m, ok := reflect.TypeAssert[encoding.TextMarshaler](pointerTo(v)); ok && err == nil && !has(v.Type(), jsonMarshaler) {
		data, err = m.MarshalText()
	}
	if err != nil {
		return err
	}
	return checkText(string(data))
}

// same reports whether two values are equal in all that JSON should keep. A nil
// slice or map is the same as an empty one.
func (n *node) same(a, b reflect.Value) bool {
	if reflect.DeepEqual(a.Interface(), b.Interface()) {
		return true
	}
	switch kind := a.Kind(); {
	case n.opaque, kind == reflect.Interface:
		return sameJSON(a, b)
	case kind == reflect.Pointer:
		return !a.IsNil() && !b.IsNil() && n.elem.same(a.Elem(), b.Elem())
	case kind == reflect.Struct:
		return !slices.ContainsFunc(n.members, func(m member) bool { return !m.same(m.in(a), m.in(b)) })
	case n.elem == nil, a.Len() != b.Len():
		return false
	}
	for key, elem := range a.Seq2() {
		var other reflect.Value
		if a.Kind() == reflect.Map {
			other = b.MapIndex(key)
		} else {
			other = b.Index(int(key.Int()))
		}
		if !other.IsValid() || !n.elem.same(elem, other) {
			return false
		}
	}
	return true
}

// in returns the member of a struct, or a zero value if it is behind a nil pointer.
func (m member) in(v reflect.Value) reflect.Value {
	field, err := v.FieldByIndexErr(m.Index)
	if err != nil || !field.CanInterface() {
		return reflect.Zero(m.Type)
	}
	return field
}

// sameJSON compares decoded JSON, since a struct and a map order their keys differently.
func sameJSON(a, b reflect.Value) bool {
	var trees [2]any
	for i, v := range []reflect.Value{a, b} {
		data, err := encode(v)
		if err != nil {
			return false
		}
		tree, _ := decode(data, reflect.TypeFor[any]()) // any JSON fits an any
		trees[i] = tree.Interface()
	}
	return reflect.DeepEqual(trees[0], trees[1])
}

func encode(v reflect.Value) ([]byte, error) { return json.Marshal(pointerTo(v).Interface()) }

func decode(data []byte, t reflect.Type) (reflect.Value, error) {
	v := reflect.New(t)
	return v.Elem(), Unmarshal(data, v.Interface())
}

func pointerTo(v reflect.Value) reflect.Value {
	p := reflect.New(v.Type())
	p.Elem().Set(v)
	return p
}
