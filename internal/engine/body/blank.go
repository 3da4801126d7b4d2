package body

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"reflect"
	"regexp"
	"slices"
)

// A personal string becomes placeholderPrefix and hexadecimal digits. In a field
// whose max is too low for that, it becomes "~" and as many digits as fit.
const (
	placeholderPrefix = "erased-"
	placeholderLength = len(placeholderPrefix) + 16
)

var (
	placeholderPattern  = regexp.MustCompile(`^(erased-[0-9a-f]{16}|~[0-9a-f]*)$`)
	embeddedPlaceholder = regexp.MustCompile(`(?i)erased-[0-9a-f]{16}`)
)

// A Blanker blanks the personal fields of JSON documents. A string becomes a placeholder,
// and any other value its zero. Lists, objects and pointers keep their shape.
type Blanker struct {
	// Whose reports whether a field is to be blanked. The id is empty if the
	// subject names no aggregate, or the document lacks it.
	Whose func(subject Subject, id string) bool

	// Digest is given each string that goes, and returns at least 12 bytes for its
	// placeholder. If Digest is nil, every field that goes becomes null.
	Digest func(value string) []byte

	// Misfits also blanks whatever the schema has no place for, such as a misspelt key's value.
	Misfits bool

	// Undeclared collects the keys that the schema has no field for.
	Undeclared []string
}

// Blank returns the document with its fields blanked, and the same bytes if nothing had to go.
// It reports false if the document is not JSON.
func (b *Blanker) Blank(s *Schema, data []byte) (blanked []byte, ok bool) {
	return changeDocument(data, scan(data), func(raw []byte) []byte { return b.search(s, raw) })
}

// changeDocument gives change the one value that the scanner finds in data. It returns
// data itself if nothing changes, and reports false if data is not JSON.
func changeDocument(data []byte, in scanner, change func(raw []byte) []byte) ([]byte, bool) {
	raw, err := in.raw()
	if err != nil || in.end() != nil {
		return nil, false
	}
	if changed := change(raw); !bytes.Equal(changed, raw) {
		return changed, true
	}
	return data, true
}

// search looks for personal fields in a value that is not itself personal.
func (b *Blanker) search(s *Schema, raw []byte) []byte {
	switch {
	case s.Kind == Object && raw[0] == '{':
		all := partsOf(raw)
		return rebuild(raw, all, func(p *part) {
			switch f := s.Field(p.key); {
			case f == nil:
				b.Undeclared = append(b.Undeclared, p.key)
				p.value = b.misfit(p.value)
			case f.Personal != nil && b.Whose(*f.Personal, idIn(s, all, f.Personal.IDField)):
				p.value = b.blank(f.Schema, p.value)
			default:
				p.value = b.search(f.Schema, p.value)
			}
		})
	case s.Kind == Map && raw[0] == '{', s.Kind == Array && raw[0] == '[':
		return rebuild(raw, partsOf(raw), func(p *part) { p.value = b.search(s.Elem, p.value) })
	case s.Kind == Object || s.Elem != nil:
		return b.misfit(raw)
	}
	return raw
}

func (b *Blanker) misfit(raw []byte) []byte {
	if b.Misfits {
		return b.blank(nil, raw)
	}
	return raw
}

// blank blanks a whole value. The schema is nil if the value has none, or does not fit it.
func (b *Blanker) blank(s *Schema, raw []byte) []byte {
	switch c := raw[0]; {
	case b.Digest == nil || c == 'n':
		return []byte("null")
	case s == nil && (c == '{' || c == '['):
		return rebuild(raw, partsOf(raw), func(p *part) { p.value = b.blank(nil, p.value) })
	case s == nil && c == '"':
		return appendString(nil, []byte(b.placeholder(textOf(raw), 0)))
	case s == nil && startsNumber(c):
		return []byte("0")
	case s == nil:
		return []byte("false")
	case s.Kind == String && s.Format == "" && c == '"':
		return appendString(nil, []byte(b.placeholder(textOf(raw), s.MaxLength)))
	case s.Kind == Object && c == '{':
		return rebuild(raw, partsOf(raw), func(p *part) {
			var inner *Schema
			if f := s.Field(p.key); f != nil {
				inner = f.Schema
			}
			p.value = b.blank(inner, p.value)
		})
	case s.Kind == Map && c == '{' && (s.Type.Key().Kind() != reflect.String || decodesItself(s.Type.Key())):
		b.blank(nil, raw) // Digest is to see its strings
		return []byte("{}")
	case s.Kind == Map && c == '{', s.Kind == Array && c == '[':
		return rebuild(raw, partsOf(raw), func(p *part) { p.key, p.value = b.placeholder(p.key, 0), b.blank(s.Elem, p.value) })
	}
	zero, _ := s.zero() // the schema has been checked
	if zero == nil {
		return b.blank(nil, raw)
	}
	if !bytes.Equal(zero, raw) {
		b.blank(nil, raw) // Digest is to see its strings
	}
	return zero
}

func (b *Blanker) placeholder(value string, maxLength int) string {
	short := maxLength > 0 && maxLength < placeholderLength
	if value == "" || placeholderPattern.MatchString(value) && (len(value) == placeholderLength || len(value) == maxLength) {
		return value
	}
	if short {
		return ("~" + hex.EncodeToString(b.Digest(value)))[:maxLength]
	}
	return Placeholder(b.Digest(value))
}

// Placeholder returns what stands for a string that has a digest.
func Placeholder(digest []byte) string {
	return (placeholderPrefix + hex.EncodeToString(digest))[:placeholderLength]
}

// HasPlaceholder reports whether a text has what [Placeholder] returns in it.
func HasPlaceholder(text []byte) bool { return embeddedPlaceholder.Match(text) }

// isBlank reports whether a value is one that blanking makes, and whether it has a placeholder.
func (s *Schema) isBlank(raw []byte) (blank, placeholder bool) {
	b := Blanker{Digest: func(string) []byte { return make([]byte, placeholderLength) }}
	if string(raw) == `""` || string(raw) == "null" || string(raw) == "[]" || !bytes.Equal(b.blank(s, raw), raw) {
		return false, false
	}
	return true, bytes.Contains(raw, []byte(`"`+placeholderPrefix)) || bytes.Contains(raw, []byte(`"~`))
}

// blanked decodes the next value if it is a blanked one, whatever the field's tags allow.
func (d *decoder) blanked(f *Field, v reflect.Value) bool {
	ahead := d.scanner
	raw, err := ahead.raw()
	if err != nil {
		return false
	}
	blank, placeholder := f.Schema.isBlank(raw)
	if blank && f.Schema.Format == Quoted {
		d.drift.zeros = true
		return false // no tag bounds such a field
	}
	if blank && json.Unmarshal(raw, f.in(v).Addr().Interface()) == nil {
		d.scanner, d.drift.zeros, d.drift.placeholders = ahead, true, d.drift.placeholders || placeholder
		return true
	}
	d.drift.intact = true
	return false
}

// MapStrings returns a JSON document with each string, other than a key, replaced. It reports false for any other text.
func MapStrings(data []byte, replace func(string) string) (mapped []byte, ok bool) {
	var walk func(raw []byte) []byte
	walk = func(raw []byte) []byte {
		switch raw[0] {
		case '{', '[':
			return rebuild(raw, partsOf(raw), func(p *part) { p.value = walk(p.value) })
		case '"':
			if text := replace(textOf(raw)); text != textOf(raw) {
				return appendString(nil, []byte(text))
			}
		}
		return raw
	}
	return changeDocument(data, scanner{data: data}, walk)
}

// IsObject reports whether a body is a JSON object.
func IsObject(data []byte) bool {
	in := scan(data)
	return in.peek() == '{' && in.skip() == nil && in.end() == nil
}

// raw consumes any value, and returns it as written.
func (s *scanner) raw() ([]byte, *Error) {
	s.peek()
	start := s.pos
	err := s.skip()
	return s.data[start:s.pos], err
}

// A part is a member of an object, or an item of an array.
type part struct {
	key   string
	value []byte
}

// partsOf takes a valid object or array apart.
func partsOf(raw []byte) (parts []part) {
	in := scanner{data: raw}
	next := func(key []byte, _ int) *Error {
		value, err := in.raw()
		parts = append(parts, part{string(key), value})
		return err
	}
	if raw[0] == '{' {
		_ = in.object(next)
	} else {
		_ = in.array(func(int) *Error { return next(nil, 0) })
	}
	return parts
}

// rebuild returns an object or array with its parts changed, or raw itself if none is.
func rebuild(raw []byte, parts []part, change func(*part)) []byte {
	out, changed := []byte{raw[0]}, false
	for i, before := range parts {
		p := before
		change(&p)
		changed = changed || p.key != before.key || !bytes.Equal(p.value, before.value)
		if i > 0 {
			out = append(out, ',')
		}
		if raw[0] == '{' {
			out = append(appendString(out, []byte(p.key)), ':')
		}
		out = append(out, p.value...)
	}
	if !changed {
		return raw
	}
	return append(out, raw[len(raw)-1])
}

// idIn returns the id that one of an object's members holds, or "".
func idIn(s *Schema, members []part, key string) string {
	i := slices.IndexFunc(members, func(p part) bool { return key != "" && s.Field(p.key) == s.Field(key) })
	if i < 0 {
		return ""
	}
	return textOf(members[i].value)
}

// textOf returns the content of a valid string, a number as written, or else "".
func textOf(raw []byte) string {
	if startsNumber(raw[0]) {
		return string(raw)
	}
	if raw[0] != '"' {
		return ""
	}
	text, _ := (&scanner{data: raw}).text()
	return string(text)
}
