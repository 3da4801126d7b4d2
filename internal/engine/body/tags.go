package body

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
)

// A taggedField is a Field whose struct tags have yet to be applied.
type taggedField struct {
	*Field
	source   reflect.StructField
	where    string
	siblings []Field
}

func (f taggedField) constrain() error {
	s, tag := f.Schema, f.source.Tag
	options := strings.Split(tag.Get("json"), ",")[1:]
	if slices.Contains(options, "string") && s.Format == "" && slices.Contains([]Kind{String, Integer, Number, Boolean}, s.Kind) {
		s.Kind, s.Format = String, Quoted
	}
	if text, ok := tag.Lookup("default"); ok {
		f.Default = json.RawMessage(text)
		if s.Kind == String {
			f.Default = appendString(nil, []byte(text))
		}
	}
	f.Doc = tag.Get("doc")
	f.Required = f.Default == nil && f.source.Type.Kind() != reflect.Pointer &&
		!slices.Contains(options, "omitempty") && !slices.Contains(options, "omitzero")
	return cmp.Or(s.setBounds(tag.Get("min"), tag.Get("max")), s.setEnum(tag.Get("enum")))
}

func (f taggedField) checkDefault() error {
	if f.Default == nil {
		return nil
	}
	if err := f.Schema.decodeAll(f.Default, reflect.New(f.Schema.Type).Elem()); err != nil {
		return fmt.Errorf("default %s: %w", f.Default, err)
	}
	return nil
}

func (s *Schema) setEnum(list string) error {
	if list == "" {
		return nil
	}
	if s.Kind == Array {
		s.Elem = new(*s.Elem) // other fields of this type share the original
		s = s.Elem
	}
	if s.Kind != Integer && (s.Kind != String || s.Format != "" && s.Format != Text) {
		return errors.New("enum needs a string, an integer or a list of them")
	}
	for value := range strings.SplitSeq(list, ",") {
		value = strings.TrimSpace(value)
		if s.Kind == Integer {
			n, err := s.number(value)
			if err != nil {
				return fmt.Errorf("enum: %w", err)
			}
			value = integerText(n)
		}
		s.Enum = append(s.Enum, value)
	}
	return nil
}

func (s *Schema) setBounds(lower, upper string) error {
	var lowerErr, upperErr error
	crossed := false
	switch {
	case lower == "" && upper == "":
		return nil
	case s.Kind == Integer, s.Kind == Number && s.Type != numberType:
		s.min, lowerErr = s.number(lower)
		s.max, upperErr = s.number(upper)
		s.Min, s.Max = json.Number(lower), json.Number(upper)
		crossed = s.min.IsValid() && s.max.IsValid() && compareNumbers(s.min, s.max) > 0
	case s.Kind == String && s.Format == "", s.Kind == Map, s.Kind == Array && s.Type.Kind() == reflect.Slice:
		s.MinLength, lowerErr = lengthBound(lower, 0)
		s.MaxLength, upperErr = lengthBound(upper, 1)
		crossed = s.MaxLength > 0 && s.MinLength > s.MaxLength
	default:
		return fmt.Errorf("min and max do not apply to a %s", s.Type)
	}
	if err := cmp.Or(lowerErr, upperErr); err != nil {
		return fmt.Errorf("min or max: %w", err)
	}
	if crossed {
		return fmt.Errorf("min %s is above max %s", lower, upper)
	}
	return nil
}

// number reads a tag's number as a value of the schema's type. No text gives
// the zero Value.
func (s *Schema) number(text string) (reflect.Value, error) {
	if text == "" {
		return reflect.Value{}, nil
	}
	v := reflect.New(s.Type).Elem()
	if err := (&Schema{Kind: s.Kind, Type: s.Type}).decodeAll([]byte(text), v); err != nil {
		return reflect.Value{}, fmt.Errorf("%q is not a valid %s", text, s.Type)
	}
	return v, nil
}

func lengthBound(text string, least int) (int, error) {
	if text == "" {
		return 0, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least {
		return 0, fmt.Errorf("%q is not a length of %d or more", text, least)
	}
	return n, nil
}
