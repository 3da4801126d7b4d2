package replay

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

func emitted(names ...string) *Verdict {
	v := &Verdict{Outcome: "applied"}
	for _, name := range names {
		name, data, _ := strings.Cut(name, " ")
		name, stream, _ := strings.Cut(name, "@")
		v.Events = append(v.Events, Event{Stream: event.StreamID{Aggregate: "x", ID: stream}, Type: name, Data: json.RawMessage(data)})
	}
	return v
}

func compared(t *testing.T, options Options, original, replayed *Verdict) (Status, []string) {
	t.Helper()
	status, delta := must.Get(New(registryOf(t, noting("1")), "", options)).compare(original, replayed)
	return status, (&Result{Original: *original, Replayed: replayed, Delta: delta}).Lines()
}

func TestValuesCompareExactly(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		a, b      string
		tolerance json.Number
		ignore    string
		want      Status
		lines     string
	}{
		{`{"a":1,"b":"\u003c"}`, `{ "b":"<", "a":1.0e0 }`, "", "", ExactMatch, ""},
		{`{"a":1.000}`, `{"a":1.005}`, "0.01", "", MatchWithinTolerance, "events.e.a: 1.000 -> 1.005 (tolerated)"},
		{`{"a":1.000}`, `{"a":1.005}`, "0.001", "", Mismatch, "events.e.a: 1.000 -> 1.005"},
		{`{"a":1.1}`, `{"a":1.0}`, "0.1", "", MatchWithinTolerance, "events.e.a: 1.1 -> 1.0 (tolerated)"}, // as floats, just over
		{`{"a":9007199254740992}`, `{"a":9007199254740993}`, "", "", Mismatch, "events.e.a: 9007199254740992 -> 9007199254740993"},
		{`{"a":9223372036854775807}`, `{"a":9223372036854775806}`, "0.5", "", Mismatch, "events.e.a: 9223372036854775807 -> 9223372036854775806"},
		{`{"a":1e999999999}`, `{"a":2e999999999}`, "1", "", Mismatch, "events.e.a: 1e999999999 -> 2e999999999"},
		{`{"a":"1"}`, `{"a":1}`, "5", "", Mismatch, `events.e.a: "1" -> 1`},
		{`{"a":null}`, `{}`, "", "", Mismatch, "events.e.a: null -> (absent)"},
		{`{"a":[]}`, `{"a":{}}`, "", "", Mismatch, "events.e.a: [] -> {}"},
		{`{"a":true}`, `{"a":[1]}`, "", "", Mismatch, "events.e.a: true -> [1]"},
		{`{"a":[{"p":1}]}`, `{"a":[{"p":2},3]}`, "", "", Mismatch, "events.e.a[0].p: 1 -> 2; events.e.a[1]: (absent) -> 3"},
		{`{"a":[{"p":1}]}`, `{"a":[{"p":2}]}`, "", "events.*.a[*].p", MatchWithinTolerance, "events.e.a[0].p: 1 -> 2 (tolerated)"},
		{`{"a":1,"ab":1}`, `{"a":2,"ab":2}`, "", "$.events.e.a", Mismatch, "events.e.a: 1 -> 2 (tolerated); events.e.ab: 1 -> 2"},
		{`{"a.b":1}`, `{"a.b":2}`, "", `events.e["a.b"]`, MatchWithinTolerance, `events.e["a.b"]: 1 -> 2 (tolerated)`},
		{`{"a":{"p":1}}`, `{}`, "", "events.e.a.p", Mismatch, `events.e.a: {"p":1} -> (absent)`},
	} {
		status, lines := compared(t, Options{Tolerance: c.tolerance, Ignore: strings.Fields(c.ignore)}, emitted("e "+c.a), emitted("e "+c.b))
		if got := strings.Join(lines, "; "); status != c.want || got != c.lines {
			t.Errorf("%s against %s: got %s %q, want %s %q", c.a, c.b, status, got, c.want, c.lines)
		}
	}
}

func TestEventsAreAligned(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		a, b   *Verdict
		ignore string
		want   Status
		lines  string
	}{
		{emitted("a 1", "b 2"), emitted("a 1", "fee 9", "b 2"), "", Mismatch, "+ event fee on x/: 9"},
		{emitted("a 1", "b 2"), emitted("a 1", "fee 9", "b 2"), "events.fee", MatchWithinTolerance, "+ event fee on x/: 9"},
		{emitted("a 1", "b 2"), emitted("b 2"), "", Mismatch, "- event a on x/: 1"},
		{emitted("a 1", "b 2"), emitted("b 2", "a 1"), "", Mismatch, "the order of events or messages differs"},
		{emitted("a@p 1", "b@q 2"), emitted("b@q 2", "a@p 1"), "", ExactMatch, ""},
		{emitted("a@p 1"), emitted("a@q 1"), "", Mismatch, "- event a on x/p: 1; + event a on x/q: 1"},
	} {
		status, lines := compared(t, Options{Ignore: strings.Fields(c.ignore)}, c.a, c.b)
		if got := strings.Join(lines, "; "); status != c.want || got != c.lines {
			t.Errorf("got %s %q, want %s %q", status, got, c.want, c.lines)
		}
	}
}

func TestMessagesAreCompared(t *testing.T) {
	t.Parallel()
	sent := func(messages ...engine.Message) *Verdict { return &Verdict{Messages: messagesOf(messages)} }
	at := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	_, lines := compared(t, Options{},
		sent(engine.Message{Command: "pay", Body: []byte(`{"amount":1}`), At: at}, engine.Message{Topic: "a.b", Body: []byte{0xff}}, engine.Message{Cancel: true, Timer: "late"}),
		sent(engine.Message{Command: "pay", Body: []byte(`{"amount":2}`)}, engine.Message{Topic: "a.b", Body: []byte{0xfe}}))
	want := []string{
		`- withdraw this aggregate's timer "late", at once`, `messages.pay.at: "2030-01-01T00:00:00Z" -> (absent)`,
		"messages.pay.body.amount: 1 -> 2", `messages["a.b"].bytes: "/w==" -> "/g=="`,
	}
	if !slices.Equal(lines, want) {
		t.Errorf("got %q, want %q", lines, want)
	}
}

func TestToleratedFieldsDoNotHideAMismatch(t *testing.T) {
	t.Parallel()
	array := func(item, last int) string {
		return fmt.Sprintf("e [%s%d]", strings.Repeat(fmt.Sprint(item, ","), 3*maxFields), last)
	}
	status, lines := compared(t, Options{Tolerance: "1"}, emitted(array(1, 1)), emitted(array(2, 7)))
	if status != Mismatch || len(lines) != maxFields+1 || !slices.Contains(lines, "events.e[300]: 1 -> 7") {
		t.Errorf("got %s with %q", status, lines)
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	t.Parallel()
	for _, options := range []Options{
		{Tolerance: "-1"},
		{Tolerance: "NaN"},
		{Tolerance: "1/2"},
		{Tolerance: "0,01"},
		{Tolerance: "1e999999999"},
		{Ignore: []string{""}},
		{Ignore: []string{"amount"}},
		{Ignore: []string{"events..a"}},
		{Ignore: []string{`events["\q"]`}},
		{Refresh: []string{"no such"}},
		{CacheBytes: -1},
	} {
		if _, err := New(nil, "", options); err == nil {
			t.Errorf("%+v was taken", options)
		}
	}
}
