package lossless

import (
	"encoding"
	"encoding/json"
	"reflect"
	"runtime"
	"time"

	"github.com/settle/settle/errors"
)

type isZeroer interface{ IsZero() bool }

var (
	jsonMarshaler   = reflect.TypeFor[json.Marshaler]()
	jsonUnmarshaler = reflect.TypeFor[json.Unmarshaler]()
	textMarshaler   = reflect.TypeFor[encoding.TextMarshaler]()
	textUnmarshaler = reflect.TypeFor[encoding.TextUnmarshaler]()
	zeroer          = reflect.TypeFor[isZeroer]()
	timeType        = reflect.TypeFor[time.Time]()
)

// has reports whether t has an interface's method, with either kind of receiver.
func has(t, method reflect.Type) bool { return reflect.PointerTo(t).Implements(method) }

// firstOf returns the first of the interfaces whose method t has, or nil.
func firstOf(t reflect.Type, methods ...reflect.Type) reflect.Type {
	for _, method := range methods {
		if has(t, method) {
			return method
		}
	}
	return nil
}

// checkMethods sets n.opaque or n.roundTrip if the type has JSON or text methods.
func (b *builder) checkMethods(n *node, t reflect.Type, where string, addressable bool) {
	writer, reader := firstOf(t, jsonMarshaler, textMarshaler), firstOf(t, jsonUnmarshaler, textUnmarshaler)
	if writer != nil && b.use.writes() && !addressable && !t.Implements(writer) {
		b.mistake(where, "JSON does not call the method %s of *%s inside a map or an interface; use a pointer", methodName(writer), t)
	}
	if reader != nil && b.use.reads() && t.Implements(reader) && t.Size() > 0 {
		b.mistake(where, "%s cannot fill a %s, since it has a value receiver or comes from an embedded pointer", methodName(reader), t)
	}
	n.opaque = (writer != nil || !b.use.writes()) && (reader != nil || !b.use.reads())
	sound := (!b.use.writes() || b.checkPromotion(t, where, writer)) && (!b.use.reads() || b.checkPromotion(t, where, reader))
	switch {
	case writer == nil && reader == nil, n.opaque, !sound, b.use == Publish:
	case t.Kind() != reflect.String && writer == textMarshaler:
		b.mistake(where, "%s has MarshalText but no UnmarshalText", t)
	case t.Kind() != reflect.String && reader == textUnmarshaler:
		b.mistake(where, "%s has UnmarshalText but no MarshalText", t)
	default:
		// One method alone is often harmless: it checks a value, or adds a key.
		n.roundTrip = true
		if writer != nil {
			b.probes = append(b.probes, func() { b.probe(n, t, where, writer) })
		}
	}
}

// probe tries a sample of a type that has a marshaler and no unmarshaler. If
// the application's own code refuses the sample, that proves nothing.
func (b *builder) probe(n *node, t reflect.Type, where string, writer reflect.Type) {
	defer func() { _ = recover() }()
	sample := reflect.New(t)
	fill(sample.Elem())
	data, err := json.Marshal(sample.Interface())
	if err != nil {
		return
	}
	back, err := decode(data, t)
	_, wrongType := errors.AsType[*json.UnmarshalTypeError](err)
	if wrongType || err == nil && !n.same(sample.Elem(), back) {
		b.mistake(where, "%s has %s but no unmarshaler, and does not come back as it was written", t, methodName(writer))
	}
}

// fill sets the numbers, strings and booleans of v to something other than zero.
func fill(v reflect.Value) {
	switch {
	case !v.CanSet():
	case v.CanInt(), v.CanUint(), v.CanFloat():
		v.Set(reflect.ValueOf(1).Convert(v.Type()))
	case v.Kind() == reflect.String:
		v.SetString("1")
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			if firstOf(field.Type(), jsonUnmarshaler, textUnmarshaler) == nil { // an unmarshaler may change the sample
				fill(field)
			}
		}
	}
}

// checkPromotion reports the fields that a struct loses because it takes a JSON or
// text method from an embedded field: that method sees only the embedded field.
// The result is true if nothing is lost.
func (b *builder) checkPromotion(t reflect.Type, where string, method reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if method == nil || t.Kind() != reflect.Struct || declares(t, method) {
		return true
	}
	source := promotedFrom(t, method)
	sound := b.checkPromotion(source.Type, where+"."+source.Name, method)
	for f := range t.Fields() {
		if f.Name != source.Name && !isIgnored(f) {
			sound = false
			b.mistake(where+"."+f.Name, "JSON would lose this field, since %s takes %s from the embedded %s; give the embedded field a name",
				t, methodName(method), source.Type)
		}
	}
	return sound
}

func promotedFrom(t, method reflect.Type) reflect.StructField {
	for f := range t.Fields() {
		if f.Anonymous && (f.Type.Implements(method) || has(f.Type, method)) {
			return f
		}
	}
	return reflect.StructField{}
}

// declares reports whether a struct has a method of its own, and not one promoted
// from an embedded field. Package reflect cannot tell them apart, but the compiler
// generates the code of a promoted method, which therefore has no source file.
func declares(t, method reflect.Type) bool {
	if promotedFrom(t, method).Type == nil {
		return true
	}
	for _, receiver := range []reflect.Type{t, reflect.PointerTo(t)} {
		m, ok := methodOf(receiver, method)
		if !ok {
			continue
		}
		// A nil Func means that the code starts with an inlined call, whose file proves nothing.
		frame, _ := runtime.CallersFrames([]uintptr{m.Func.Pointer() + 1}).Next()
		if frame.Func != nil && frame.File != "<autogenerated>" {
			return true
		}
	}
	return false
}

// methodOf spells each name as a constant. With a variable, the linker would keep
// every exported method of the whole program.
func methodOf(t, method reflect.Type) (reflect.Method, bool) {
	switch method {
	case jsonMarshaler:
		return t.MethodByName("MarshalJSON")
	case jsonUnmarshaler:
		return t.MethodByName("UnmarshalJSON")
	case textMarshaler:
		return t.MethodByName("MarshalText")
	default:
		return t.MethodByName("UnmarshalText")
	}
}

func methodName(method reflect.Type) string {
	m, _ := methodOf(method, method)
	return m.Name
}
