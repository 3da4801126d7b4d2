package body

import (
	"cmp"
	"encoding"
	"encoding/json"
	"reflect"
	"strings"
)

// Decode checks a body and stores it in dst, which must point to a zero value of
// the schema's Type. The result shares no memory with data. An error has the code
// malformed, too_large or invalid, and an [*Error] in its chain.
func (s *Schema) Decode(data []byte, dst any) error { return s.decode(data, dst, nil) }

func (s *Schema) decode(data []byte, dst any, drift *Drift) error {
	d := decoder{scan(data), drift}
	if d.peek() != '{' {
		return d.expected("a JSON object").classified()
	}
	start := d.scanner
	if err := d.whole(s, reflect.ValueOf(dst).Elem()); err != nil {
		if !err.ofSyntax() {
			err = cmp.Or(start.skip(), start.end(), err)
		}
		return err.classified()
	}
	if s.holdsTime {
		FixZones(dst)
	}
	return nil
}

// Check is [Schema.Decode] for a caller that has no use for the value.
func (s *Schema) Check(data []byte) error { return s.Decode(data, reflect.New(s.Type).Interface()) }

// decodeAll decodes a text that is one value of any kind.
func (s *Schema) decodeAll(data []byte, v reflect.Value) *Error {
	d := decoder{scanner: scanner{data: data}}
	return d.whole(s, v)
}

type decoder struct {
	scanner
	drift *Drift // nil unless the body is a stored one
}

func (d *decoder) whole(s *Schema, v reflect.Value) *Error {
	if err := d.value(s, v); err != nil {
		return err
	}
	return d.end()
}

func (d *decoder) value(s *Schema, v reflect.Value) *Error {
	c := d.peek()
	if c == 'n' && s.Nullable && v.Type() != rawType && d.word("null") {
		return nil
	}
	v = allocate(v)
	switch {
	case s.Kind == Object && c == '{':
		return d.fields(s, v)
	case s.Kind == Map && c == '{':
		return d.entries(s, v)
	case s.Kind == Array && c == '[':
		return d.items(s, v)
	case s.Kind == String && c == '"':
		return d.stringValue(s, v)
	case (s.Kind == Integer || s.Kind == Number) && startsNumber(c):
		return d.numberValue(s, v)
	case s.Kind == Boolean && (d.word("true") || d.word("false")):
		v.SetBool(c == 't')
		return nil
	case s.Kind == Any && (c != 'n' || s.Nullable):
		return d.anyValue(v)
	}
	at := d.pos
	if err := d.skip(); err != nil {
		return err
	}
	return problem(WrongType, at, "must be %s, not %s", s.noun(), describe(d.data[at:d.pos]))
}

// allocate follows pointers, making what they lack.
func allocate(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Pointer {
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = v.Elem()
	}
	return v
}

func (f *Field) in(v reflect.Value) reflect.Value {
	for _, i := range f.index {
		v = allocate(v).Field(i)
	}
	return v
}

func (d *decoder) fields(s *Schema, v reflect.Value) *Error {
	type presence struct{ named, set bool }
	var few [32]presence
	seen := few[:]
	if len(s.Fields) > len(few) {
		seen = make([]presence, len(s.Fields))
	}
	err := d.object(func(key []byte, at int) *Error {
		i := s.fieldIndex(string(key))
		switch {
		case i < 0 && d.drift != nil:
			d.drift.Dropped = append(d.drift.Dropped, string(key))
			return d.skip()
		case i < 0 && len(s.Fields) == 0:
			return problem(UnknownField, at, "is unknown; there are no fields here")
		case i < 0:
			return problem(UnknownField, at, "is unknown; the fields are %s", strings.Join(s.FieldNames(), ", "))
		case seen[i].named:
			return problem(RepeatedKey, at, "is repeated")
		}
		f := &s.Fields[i]
		seen[i] = presence{named: true, set: f.Required || !d.word("null")}
		if !seen[i].set || d.drift != nil && f.Personal != nil && d.blanked(f, v) {
			return nil
		}
		return d.value(f.Schema, f.in(v))
	})
	for i := 0; err == nil && i < len(s.Fields); i++ {
		switch f := &s.Fields[i]; {
		case seen[i].set:
		case f.Required && d.drift != nil && f.Schema.takesZero():
			d.drift.Added++
		case f.Required:
			err = problem(MissingField, d.pos-1, "is required").inField(f.Name)
		case f.Default != nil:
			// Decoded afresh, so that no two commands share a default's memory. The
			// depth carries over, to end a default that contains itself.
			preset := decoder{scanner: scanner{data: f.Default, depth: d.depth}}
			err = preset.whole(f.Schema, f.in(v))
		}
	}
	return err
}

func (d *decoder) entries(s *Schema, v reflect.Value) *Error {
	start := d.pos
	v.Set(reflect.MakeMap(s.Type))
	err := d.object(func(text []byte, at int) *Error {
		key, elem := reflect.New(s.Type.Key()).Elem(), reflect.New(s.Type.Elem()).Elem()
		if !setKey(key, text) {
			return problem(BadValue, at, "is not a valid key of type %s", key.Type())
		}
		if v.MapIndex(key).IsValid() {
			return problem(RepeatedKey, at, "is repeated")
		}
		if err := d.value(s.Elem, elem); err != nil {
			return err
		}
		v.SetMapIndex(key, elem)
		return nil
	})
	return cmp.Or(err, s.checkLength(v.Len(), "entries", start))
}

func setKey(key reflect.Value, text []byte) bool {
	if u, ok := reflect.TypeAssert[encoding.TextUnmarshaler](key.Addr()); ok {
		return u.UnmarshalText([]byte(string(text))) == nil
	}
	if key.Kind() == reflect.String {
		key.SetString(string(text))
		return true
	}
	return setInteger(key, string(text))
}

func (d *decoder) items(s *Schema, v reflect.Value) *Error {
	start, count := d.pos, 0
	growing := v.Kind() == reflect.Slice
	if growing {
		v.Set(reflect.MakeSlice(s.Type, 0, 0))
	}
	err := d.array(func(i int) *Error {
		count++
		if growing && (s.MaxLength == 0 || i < s.MaxLength) {
			v.Grow(1)
			v.SetLen(count)
		}
		if i >= v.Len() {
			return d.skip() // an item past the limit is only counted
		}
		return d.value(s.Elem, v.Index(i))
	})
	if err == nil && count > v.Len() {
		return problem(OutOfRange, start, "has %d items, and the most allowed is %d", count, v.Len())
	}
	return cmp.Or(err, s.checkLength(count, "items", start))
}

func (d *decoder) anyValue(v reflect.Value) *Error {
	at := d.pos
	tree, err := d.tree()
	if err != nil {
		return err
	}
	if v.Kind() == reflect.Interface {
		v.Set(reflect.ValueOf(&tree).Elem())
		return nil
	}
	if err := json.Unmarshal([]byte(string(d.data[at:d.pos])), v.Addr().Interface()); err != nil {
		return refused(at, err)
	}
	return nil
}

// tree consumes any value, as encoding/json would give it with UseNumber.
func (s *scanner) tree() (any, *Error) {
	switch c := s.peek(); {
	case c == '{':
		entries := map[string]any{}
		err := s.object(func(key []byte, at int) (err *Error) {
			if _, ok := entries[string(key)]; ok {
				return problem(RepeatedKey, at, "is repeated")
			}
			entries[string(key)], err = s.tree()
			return err
		})
		return entries, err
	case c == '[':
		items := []any{}
		err := s.array(func(int) *Error {
			item, err := s.tree()
			items = append(items, item)
			return err
		})
		return items, err
	case c == '"':
		text, err := s.text()
		return string(text), err
	case startsNumber(c):
		literal, err := s.number()
		return json.Number(literal), err
	case s.word("true"), s.word("false"):
		return c == 't', nil
	default:
		return nil, s.skip()
	}
}
