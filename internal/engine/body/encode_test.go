package body_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/test/must"
)

func TestEncodeGivesZeroFieldsTheirDefaults(t *testing.T) {
	type Line struct {
		Count int `json:"count" default:"1"`
	}
	type lines struct {
		*Line
		One    Line             `json:"one"`
		Absent Line             `json:"absent,omitzero"`
		List   []Line           `json:"list"`
		Pair   [1]*Line         `json:"pair"`
		ByName map[string]*Line `json:"by_name"`
	}
	type scalars struct {
		Text   string    `json:"text" default:"USD"`
		Flag   bool      `json:"flag" default:"true"`
		Quoted int       `json:"quoted,string" default:"7"`
		When   time.Time `json:"when" default:"2030-01-01T00:00:00Z"`
		Whole  Line      `json:"whole" default:"{\"count\": 0}"`
		Plain  int       `json:"plain"`
	}
	type optional struct {
		Days    *int  `json:"days" default:"21"`
		Omitted int   `json:"omitted,omitempty" default:"3"`
		List    []int `json:"list" default:"[1]"`
	}
	type foreign struct {
		Wait time.Duration `json:"wait" default:"5s"`
	}
	for _, test := range []struct {
		value any
		want  string
	}{
		{scalars{}, `{"text":"USD","flag":true,"quoted":"7","when":"2030-01-01T00:00:00Z","whole":{"count":0},"plain":0}`},
		{&Line{}, `{"count":1}`},
		{Line{Count: 2}, `{"count":2}`},
		{
			&lines{Line: &Line{}, List: []Line{{2}, {}}, Pair: [1]*Line{{}}, ByName: map[string]*Line{"a": {}, "b": {3}, "c": nil}},
			`{"count":1,"one":{"count":1},"list":[{"count":2},{"count":1}],"pair":[{"count":1}],"by_name":{"a":{"count":1},"b":{"count":3},"c":null}}`,
		},
		{lines{}, `{"one":{"count":1},"list":null,"pair":[null],"by_name":null}`},
		{optional{}, `{"days":null,"list":null}`},
		{optional{Days: new(0), List: []int{}}, `{"days":0,"list":[]}`},
		{map[string]int{"count": 0}, `{"count":0}`},
		{[]byte(`{"count":0}`), `{"count":0}`},
		{foreign{}, `{"wait":0}`},
		{nil, `{}`},
	} {
		before := string(must.Get(json.Marshal(test.value)))
		if got, err := body.Encode(test.value); err != nil || string(got) != test.want {
			t.Errorf("%s: got %s (%v), want %s", before, got, err, test.want)
		}
		if after := string(must.Get(json.Marshal(test.value))); after != before {
			t.Errorf("the sender's value was %s, and is %s", before, after)
		}
	}
}
