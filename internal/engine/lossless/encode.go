package lossless

import (
	"bytes"
	"encoding/json"
	"reflect"
	"sync"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

// Body returns the body of a command or message: bytes as they are, nil as {},
// and anything else as from [Encode].
func Body(value any, use Use) ([]byte, error) {
	switch value := value.(type) {
	case nil:
		return []byte("{}"), nil
	case []byte:
		return bytes.Clone(value), nil
	case json.RawMessage:
		return bytes.Clone(value), nil
	default:
		return Encode(value, use)
	}
}

// Encode returns the JSON of a value, or an error that names the field that
// would be lost.
func Encode(value any, use Use) ([]byte, error) {
	if value == nil {
		return Marshal(nil)
	}
	pointer := addressable(value)
	plan, err := For(reflect.TypeOf(pointer).Elem(), use)
	if err != nil {
		return nil, err
	}
	return plan.Encode(pointer)
}

// Encode is the function [Encode] for a value of the plan's type, or a pointer to one.
func (p *Plan) Encode(value any) ([]byte, error) {
	pointer := addressable(value)
	data, err := Marshal(pointer)
	if err := p.check(pointer, data, err); err != nil {
		return nil, err
	}
	return data, nil
}

// addressable returns a pointer to a copy of value, so that encoding/json finds
// marshalers with pointer receivers, such as big.Int's.
func addressable(value any) any {
	v := reflect.ValueOf(value)
	if !v.IsValid() || v.Kind() == reflect.Pointer {
		return value
	}
	return pointerTo(v).Interface()
}

// maxPooledBytes keeps one large event from pinning a large buffer.
const maxPooledBytes = 64 << 10

type encoder struct {
	buffer bytes.Buffer
	json   *json.Encoder
}

var encoders = sync.Pool{New: func() any {
	e := new(encoder)
	e.json = json.NewEncoder(&e.buffer)
	e.json.SetEscapeHTML(false)
	return e
}}

// Marshal is json.Marshal without the escapes for HTML, which would make text
// that fits in a command up to six times as long in its event. It
// does not check for losses.
func Marshal(value any) ([]byte, error) {
	e, _ := encoders.Get().(*encoder)
	e.buffer.Reset()
	if err := e.json.Encode(addressable(value)); err != nil {
		return nil, err
	}
	data := bytes.Clone(bytes.TrimSuffix(e.buffer.Bytes(), []byte("\n")))
	if e.buffer.Cap() <= maxPooledBytes {
		encoders.Put(e)
	}
	if !utf8.Valid(data) { // encoding/json trusts raw messages and marshalers
		return nil, errors.New("the JSON is not valid UTF-8")
	}
	return data, nil
}

// Unmarshal is json.Unmarshal, except that an interface gets a json.Number, as a float64 would round it.
func Unmarshal(data []byte, into any) error {
	d := json.NewDecoder(bytes.NewReader(data))
	d.UseNumber()
	if err := d.Decode(into); err != nil {
		return err
	}
	if len(bytes.TrimSpace(data[d.InputOffset():])) > 0 {
		return errors.New("text follows the JSON value")
	}
	return nil
}
