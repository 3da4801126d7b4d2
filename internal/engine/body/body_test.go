package body_test

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/body"
)

type common struct {
	Text string `json:"text,omitempty" max:"5"`
}

type sample struct {
	common
	N     int64           `json:"n"`
	Small uint8           `json:"small,omitempty"`
	Unit  string          `json:"unit" enum:"kg,lb" default:"kg"`
	Ratio float64         `json:"ratio,omitempty" max:"1"`
	Kids  []sample        `json:"kids,omitempty" max:"2"`
	Tags  map[string]bool `json:"tags,omitempty"`
	At    *time.Time      `json:"at"`
	Blob  []byte          `json:"blob,omitempty"`
	Addr  netip.Addr      `json:"addr,omitzero"`
	Raw   json.RawMessage `json:"raw,omitempty"`
	Any   any             `json:"any,omitempty"`
}

func schema(t testing.TB) *body.Schema {
	s, err := body.For[sample]()
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestDecodeAccepts(t *testing.T) {
	hundred := sample{N: 100, Unit: "kg"}
	for text, want := range map[string]sample{
		"\uFEFF{\r\n\t\"N\" : 100\r\n}\r\n":           hundred,
		`{"n":100.0,"unit":null,"at":null}`:           hundred,
		`{"n":1e2}`:                                   hundred,
		`{"\u006e":1000E-1}`:                          hundred,
		`{"n":-9223372036854775808,"unit":"lb"}`:      {N: -1 << 63, Unit: "lb"},
		`{"n":9.223372036854775807e18}`:               {N: 1<<63 - 1, Unit: "kg"},
		`{"n":0e999999999999999999999,"small":-0}`:    {Unit: "kg"},
		`{"n":0,"text":"\u0000é\ud83d\ude00\n"}`:      {common: common{"\x00é😀\n"}, Unit: "kg"},
		`{"n":0,"kids":[{"n":100}]}`:                  {Unit: "kg", Kids: []sample{hundred}},
		`{"n":0,"tags":{"a":true,"A":false}}`:         {Unit: "kg", Tags: map[string]bool{"a": true, "A": false}},
		`{"n":0,"raw":[1, 2],"any":9007199254740993}`: {Unit: "kg", Raw: []byte("[1, 2]"), Any: json.Number("9007199254740993")},
		`{"n":0,"blob":"aGk=","addr":"127.0.0.1","at":"2030-01-02T00:00:00Z"}`: {
			Unit: "kg", Blob: []byte("hi"), Addr: netip.MustParseAddr("127.0.0.1"), At: new(time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC)),
		},
	} {
		var got sample
		if err := schema(t).Decode([]byte(text), &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", text, got, err)
		}
	}
}

func nested(depth int) string {
	return `{"n":1,"any":` + strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) + "}"
}

var refusals = map[string]string{
	``:                              `invalid: field "n" is required`,
	`{"n":null}`:                    `invalid: field "n" must be an integer, not null`,
	`{"n":"1"}`:                     `invalid: field "n" must be an integer, not the string "1"`,
	`{"n":10.5}`:                    `invalid: field "n" must be an integer, not 10.5`,
	`{"n":9223372036854775808}`:     `invalid: field "n" must be from`,
	`{"n":1e99999999999999999999}`:  `invalid: field "n" must be from`,
	`{"n":1,"small":256}`:           `invalid: field "small" must be from 0 to 255`,
	`{"n":1,"N":1}`:                 `invalid: field "N" is repeated`,
	`{"n":1,"\u001b":1}`:            `invalid: field "\x1b" is unknown`,
	`{"n":1,"unit":"g"}`:            `invalid: field "unit" must be one of kg, lb`,
	`{"n":1,"ratio":1.5}`:           `invalid: field "ratio" must be at most 1`,
	`{"n":1,"text":"abcdef"}`:       `invalid: field "text" has 6 characters`,
	`{"n":1,"at":"today"}`:          `invalid: field "at" must be an RFC 3339 time`,
	`{"n":1,"kids":[{"n":1},{}]}`:   `invalid: field "kids[1].n" is required`,
	`{"kids":[{"n":1},{"n":1},{}]}`: `invalid: field "kids" has 3 items`,
	`{"n":1,"raw":{"a":1,"a":2}}`:   `invalid: field "raw.a" is repeated`,
	`{"tags":{"a":true,"a":true}}`:  `invalid: field "tags.a" is repeated`,
	`[]`:                            `malformed: byte 0: expected a JSON object`,
	`{"n":1} x`:                     `malformed: byte 8: expected the end`,
	"{\"n\":1}\x00":                 `malformed: byte 7: expected the end`,
	`{"wrong":1,}`:                  `malformed: byte 11: expected a key`,
	`{"n":01}`:                      `malformed: byte 6`,
	`{"n":1`:                        `malformed: byte 6`,
	"{\"text\":\"\xff\"}":           `malformed: byte 9: invalid UTF-8`,
	`{"text":"\ud800"}`:             `malformed: byte 9: \ud800 is half`,
	nested(body.MaxDepth + 1):       `too_large: byte 76`,
}

func TestDecodeRefuses(t *testing.T) {
	for text, want := range refusals {
		err := schema(t).Check([]byte(text))
		if _, ok := errors.AsType[*body.Error](err); !ok || !strings.HasPrefix(string(errors.CodeOf(err))+": "+err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
	if err := schema(t).Check([]byte(nested(body.MaxDepth))); err != nil {
		t.Errorf("at the limit of nesting: %v", err)
	}
}

func TestEveryMistakeInATypeIsReported(t *testing.T) {
	_, err := body.For[struct {
		B int8 `max:"300"`
		C bool `enum:"true"`
		D int  `min:"2" max:"1"`
		E int  `json:"d"`
	}]()
	for _, want := range []string{`"300" is not a valid int8`, "enum needs", "above max", "two fields"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v lacks %q", err, want)
		}
	}
	if _, err := body.For[struct {
		A string `enum:"a" default:"b"`
	}](); err == nil {
		t.Error("a default outside its enum was accepted")
	}
}

func TestJSONSchemaOfARecursiveType(t *testing.T) {
	type tree struct {
		Size uint8  `json:"size" min:"1" doc:"Leaves."`
		Kids []tree `json:"kids" default:"[]"`
	}
	s, err := body.For[tree]()
	if err != nil {
		t.Fatal(err)
	}
	want := `{"$schema":"https://json-schema.org/draft/2020-12/schema","$anchor":"type1","type":"object","properties":{
		"size":{"type":"integer","minimum":1,"maximum":255,"description":"Leaves."},
		"kids":{"type":"array","items":{"$ref":"#type1"},"default":[]}},"required":["size"],"additionalProperties":false}`
	if got := s.JSONSchema(); !body.Equal(got, []byte(want)) {
		t.Errorf("got %s", got)
	}
}

func TestEqual(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"", " {} "}: true,
		{"\uFEFF{\"a\":1e2,\"b\":\"\\u00e9\"}", `{"b":"é", "a":100.0}`}: true,
		{"[-0,0.50,1e999999999]", "[0,5e-1,10e999999998]"}:              true,
		{"9007199254740993", "9007199254740992"}:                        false,
		{"1e99999999999999999998", "1e99999999999999999999"}:            false,
		{`{"a":1,"a":2}`, `{"a":2}`}:                                    false,
		{"[1,2]", "[2,1]"}:                                              false,
		{"{oops", "{oops"}:                                              true,
		{"{oops", "{oops "}:                                             false,
	} {
		if body.Equal([]byte(pair[0]), []byte(pair[1])) != want {
			t.Errorf("%q: want %t", pair, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for text := range refusals {
		f.Add([]byte(text))
	}
	s := schema(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		err := s.Check(data)
		canonical, ok := body.Canonical(data)
		if !ok {
			if err == nil {
				t.Fatal("accepted a body with no canonical form")
			}
			return
		}
		if text := strings.TrimPrefix(string(data), "\uFEFF"); strings.TrimSpace(text) != "" && !json.Valid([]byte(text)) {
			t.Fatal("took something else for JSON")
		}
		if again, _ := body.Canonical(canonical); string(again) != string(canonical) {
			t.Fatalf("%s is not stable: %s", canonical, again)
		}
		if other := s.Check(canonical); (other == nil) != (err == nil) {
			t.Fatalf("as written: %v; canonical: %v", err, other)
		}
	})
}

func TestQuotedNullIsNotAValue(t *testing.T) {
	s, err := body.For[struct {
		Amount int64   `json:"amount,string"`
		Flag   *bool   `json:"flag,string"`
		Text   *string `json:"text,string"`
	}]()
	if err != nil {
		t.Fatal(err)
	}
	for text, valid := range map[string]bool{
		`{"amount":"null"}`:                            false,
		`{"amount":" null\n"}`:                         false,
		`{"amount":"1","flag":"null"}`:                 false,
		`{"amount":"1","text":"null"}`:                 false,
		`{"amount":"1","flag":null,"text":"\"null\""}`: true,
	} {
		if err := s.Check([]byte(text)); (err == nil) != valid {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
