package lossless

import (
	"encoding/json"
	"reflect"
	"strings"
)

// Twin returns a pointer to what reading the JSON of a value would give, if [Plan.Encode] accepts the value. It
// shares no memory with the value. Twin returns nil unless the type is plain enough to know that without trying.
func (p *Plan) Twin(value any) any {
	if !p.plain {
		return nil
	}
	twin := pointerTo(reflect.Indirect(reflect.ValueOf(value)))
	cloneTexts(twin.Elem())
	return twin.Interface()
}

// isPlain reports whether t consists of booleans, integers and strings, all of which JSON writes and
// reads by its own rules. Floats are not plain, since omitempty loses the sign of a zero.
func isPlain(t reflect.Type) bool {
	if firstOf(t, jsonMarshaler, jsonUnmarshaler, textMarshaler, textUnmarshaler, zeroer) != nil || t == reflect.TypeFor[json.Number]() {
		return false
	}
	if t.Kind() != reflect.Struct {
		zero := reflect.Zero(t)
		return zero.CanInt() || zero.CanUint() || t.Kind() == reflect.Bool || t.Kind() == reflect.String
	}
	for f := range t.Fields() {
		if f.Type.Size() > 0 && (isIgnored(f) || f.Anonymous || !f.IsExported() || !isPlain(f.Type)) {
			return false
		}
	}
	return true
}

// cloneTexts keeps a part of a long text from holding on to all of it.
func cloneTexts(v reflect.Value) {
	switch v.Kind() {
	case reflect.String:
		v.SetString(strings.Clone(v.String()))
	case reflect.Struct:
		for i := range v.NumField() { //nolint:modernize // Fields would describe each field again for every event.
			cloneTexts(v.Field(i))
		}
	default:
	}
}
