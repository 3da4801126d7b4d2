package body

import (
	"cmp"
	"encoding"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/internal/wire"
)

// maxIntegerDigits is the length of the largest uint64.
const maxIntegerDigits = 20

func (d *decoder) stringValue(s *Schema, v reflect.Value) *Error {
	at := d.pos
	content, err := d.text()
	if err != nil {
		return err
	}
	text := string(content)
	if len(s.Enum) > 0 && !slices.Contains(s.Enum, text) {
		return s.notInEnum(at, d.data[at:d.pos])
	}
	var cause error
	switch s.Format {
	case DateTime, Text:
		if u, ok := reflect.TypeAssert[encoding.TextUnmarshaler](v.Addr()); ok {
			cause = u.UnmarshalText([]byte(text))
		}
	case Base64:
		var decoded []byte
		decoded, cause = base64.StdEncoding.DecodeString(text)
		v.SetBytes(decoded)
	case Quoted:
		cause = json.Unmarshal(content, v.Addr().Interface())
		if strings.TrimSpace(text) == "null" { // which encoding/json takes for any type, and ignores
			cause = strconv.ErrSyntax
		}
	default:
		v.SetString(text)
		return s.checkLength(utf8.RuneCountInString(text), "characters", at)
	}
	switch {
	case cause == nil:
		return nil
	case s.Format == Text:
		return refused(at, cause)
	default:
		return problem(BadValue, at, "must be %s, not %s", s.noun(), excerpt(d.data[at:d.pos]))
	}
}

func (d *decoder) numberValue(s *Schema, v reflect.Value) *Error {
	at := d.pos
	literal, err := d.number()
	if err != nil {
		return err
	}
	switch {
	case s.Type == numberType:
		v.SetString(string(literal))
	case s.Kind == Number:
		f, err := strconv.ParseFloat(string(literal), s.Type.Bits())
		if err != nil {
			return problem(OutOfRange, at, "is too large for a %s: %s", s.Type.Kind(), excerpt(literal))
		}
		v.SetFloat(f)
	case !setInteger(v, string(literal)):
		n := parseDecimal(string(literal))
		if n.exponent < 0 {
			return problem(WrongType, at, "must be an integer, not %s", excerpt(literal))
		}
		if text, ok := n.integer(); !ok || !setInteger(v, text) {
			least, most := integerRange(s.Type)
			return problem(OutOfRange, at, "must be from %s to %s, not %s", cmp.Or(s.Min, least), cmp.Or(s.Max, most), excerpt(literal))
		}
	}
	switch {
	case s.min.IsValid() && compareNumbers(v, s.min) < 0:
		return problem(OutOfRange, at, "must be at least %s, not %s", s.Min, excerpt(literal))
	case s.max.IsValid() && compareNumbers(v, s.max) > 0:
		return problem(OutOfRange, at, "must be at most %s, not %s", s.Max, excerpt(literal))
	case len(s.Enum) > 0 && !slices.Contains(s.Enum, integerText(v)):
		return s.notInEnum(at, literal)
	}
	return nil
}

// setInteger reports whether text is plain digits that fit v.
func setInteger(v reflect.Value, text string) bool {
	if v.CanInt() {
		n, err := strconv.ParseInt(text, 10, v.Type().Bits())
		v.SetInt(n)
		return err == nil
	}
	n, err := strconv.ParseUint(text, 10, v.Type().Bits())
	v.SetUint(n)
	return err == nil
}

func integerText(v reflect.Value) string {
	if v.CanUint() {
		return strconv.FormatUint(v.Uint(), 10)
	}
	return strconv.FormatInt(v.Int(), 10)
}

func integerRange(t reflect.Type) (least, most json.Number) {
	spare := 64 - t.Bits()
	if reflect.Zero(t).CanUint() {
		return "0", json.Number(strconv.FormatUint(uint64(math.MaxUint64)>>spare, 10))
	}
	top := int64(math.MaxInt64) >> spare
	return json.Number(strconv.FormatInt(-top-1, 10)), json.Number(strconv.FormatInt(top, 10))
}

func compareNumbers(a, b reflect.Value) int {
	switch {
	case a.CanInt():
		return cmp.Compare(a.Int(), b.Int())
	case a.CanUint():
		return cmp.Compare(a.Uint(), b.Uint())
	default:
		return cmp.Compare(a.Float(), b.Float())
	}
}

func (s *Schema) checkLength(n int, units string, at int) *Error {
	switch {
	case n == 0 && s.MinLength == 1:
		return problem(OutOfRange, at, "must not be empty")
	case n < s.MinLength:
		return problem(OutOfRange, at, "must have at least %d %s, not %d", s.MinLength, units, n)
	case s.MaxLength > 0 && n > s.MaxLength:
		return problem(OutOfRange, at, "has %d %s, and the most allowed is %d", n, units, s.MaxLength)
	}
	return nil
}

func (s *Schema) notInEnum(at int, found []byte) *Error {
	return problem(NotInEnum, at, "must be one of %s, not %s", strings.Join(s.Enum, ", "), excerpt(found))
}

// refused reports the error of a type's own decoder, which may repeat the value.
func refused(at int, cause error) *Error {
	return problem(BadValue, at, "is not valid: %s", wire.Printable(fmt.Sprint(cause), 4*maxQuoted))
}

// noun says what the schema takes, to follow "must be".
func (s *Schema) noun() string {
	switch {
	case s.Format == DateTime:
		return "an RFC 3339 time such as \"2030-01-31T09:00:00Z\""
	case s.Format == Base64:
		return "a base64 string"
	case s.Format == Quoted:
		return "a quoted " + s.Type.Kind().String()
	case s.Kind == Object, s.Kind == Map:
		return "an object"
	case s.Kind == Array, s.Kind == Integer:
		return "an " + string(s.Kind)
	case s.Kind == Any:
		return "a value"
	default:
		return "a " + string(s.Kind)
	}
}

// describe says what a well-formed value is, to follow "not".
func describe(value []byte) string {
	switch value[0] {
	case '{':
		return "an object"
	case '[':
		return "an array"
	case '"':
		return "the string " + excerpt(value)
	default:
		return excerpt(value)
	}
}

// A decimal is exactly digits × 10^exponent. Its digits neither start nor end
// with 0, so equal numbers are equal decimals. Zero has none.
type decimal struct {
	sign, digits string
	exponent     int64
	inexact      bool // the exponent was beyond maxExponent, and is clamped
}

const maxExponent = 1 << 60

// parseDecimal takes a valid JSON number, in time linear in its length.
func parseDecimal(literal string) decimal {
	var n decimal
	if literal[0] == '-' {
		n.sign, literal = "-", literal[1:]
	}
	if i := strings.IndexAny(literal, "eE"); i >= 0 {
		written, _ := strconv.ParseInt(literal[i+1:], 10, 64) // on overflow, the nearest int64
		n.exponent = min(max(written, -maxExponent), maxExponent)
		n.inexact, literal = n.exponent != written, literal[:i]
	}
	whole, fraction, _ := strings.Cut(literal, ".")
	padded := strings.TrimLeft(whole+fraction, "0")
	n.digits = strings.TrimRight(padded, "0")
	if n.digits == "" {
		return decimal{}
	}
	n.exponent += int64(len(padded) - len(n.digits) - len(fraction))
	return n
}

// integer writes n as plain digits, if it is whole and not very long.
func (n decimal) integer() (string, bool) {
	switch {
	case n.digits == "":
		return "0", true
	case n.exponent < 0, n.exponent+int64(len(n.digits)) > maxIntegerDigits:
		return "", false
	default:
		return n.sign + n.digits + strings.Repeat("0", int(n.exponent)), true
	}
}
