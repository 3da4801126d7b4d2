package handlers_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/settletest"
)

// Types that lose something in JSON.
type (
	payment struct {
		Who    string
		amount int64
	}
	Base   struct{ ID string }
	Other  struct{ ID string }
	base   struct{ ID string }
	secret int
	Chain  struct {
		*Chain
		N int
	}
	stamped struct {
		time.Time
		Amount int64
	}
	tiny        struct{ text []byte } // its marshaler is small enough to be inlined
	writtenOnly struct{ cents int64 }
	readOnly    struct{ cents int64 }
	euros       int64 // writes whole euros, and reads cents
	cents       int64 // writes cents, and reads whole euros
	level       int
	byValue     struct{ N int }
	money       struct {
		Cents    int64
		Currency string
	}
	options struct {
		Notify bool `json:",omitempty"`
	}
)

func (t tiny) MarshalJSON() ([]byte, error)        { return t.text, nil }
func (w writtenOnly) MarshalJSON() ([]byte, error) { return json.Marshal(w.cents) }
func (r *readOnly) UnmarshalJSON(b []byte) error   { return json.Unmarshal(b, &r.cents) }
func (e euros) MarshalJSON() ([]byte, error)       { return json.Marshal(int64(e) / 100) }
func (l *level) UnmarshalText(b []byte) error      { *l = level(len(b)); return nil }
func (v byValue) MarshalJSON() ([]byte, error)     { return json.Marshal(v.N) }
func (v byValue) UnmarshalJSON(b []byte) error     { return json.Unmarshal(b, &v.N) }
func (m money) IsZero() bool                       { return m.Cents == 0 }

func (c *cents) UnmarshalJSON(b []byte) error {
	n, err := strconv.ParseInt(string(b), 10, 64)
	*c = cents(100 * n)
	return err
}

func (o *options) UnmarshalJSON(b []byte) error {
	type plain options
	o.Notify = true
	return json.Unmarshal(b, (*plain)(o))
}

// Types that look odd, and lose nothing.
type (
	decimal  struct{ units int64 }
	day      struct{ time.Time }
	currency string // checks what it reads
	labelled struct {
		N  int
		At time.Time
	}
	dated[T any] struct {
		time.Time
		Value T
	}
	datedJSON[T any] struct {
		At    time.Time
		Value T
	}
)

func (d decimal) MarshalText() ([]byte, error)  { return json.Marshal(d.units) }
func (d *decimal) UnmarshalText(b []byte) error { return json.Unmarshal(b, &d.units) }

func (c *currency) UnmarshalText(b []byte) error {
	if len(b) != 3 {
		return errors.New("a currency has three letters")
	}
	*c = currency(b)
	return nil
}

func (l labelled) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]any{"N": l.N, "At": l.At, "kind": "labelled"})
}

func (d dated[T]) MarshalJSON() ([]byte, error) { return json.Marshal(datedJSON[T]{d.Time, d.Value}) }

func (d *dated[T]) UnmarshalJSON(b []byte) error {
	var j datedJSON[T]
	err := json.Unmarshal(b, &j)
	d.Time, d.Value = j.At, j.Value
	return err
}

type holder[T any] struct{ Part T }

// A place is where a value goes through JSON.
type place string

const (
	inEvent    place = "event"
	inCommand  place = "command"
	inUpcaster place = "upcaster"
	inLookup   place = "lookup"
	inKey      place = "key"
	inTopic    place = "topic"
	inFollowUp place = "follow-up"
)

// using returns a function that makes an aggregate whose command "write" puts
// value in one place. The handler ignores the errors of lookups.
func using[T any](value T) func(place) *handlers.Aggregate[note] {
	return func(where place) *handlers.Aggregate[note] {
		held := holder[T]{value}
		a := handlers.NewAggregate[note]("note")
		switch where {
		case inEvent:
			handlers.On[note, holder[T]](a, "held", nil)
		case inCommand, inFollowUp:
			handlers.Handle(a, "hold", func(*handlers.Context, note, holder[T]) (handlers.Events, error) { return nil, nil })
		case inUpcaster:
			handlers.Upcast(handlers.On[note, written](a, "written", nil), 1, func(holder[T]) written { return written{} })
		default:
		}
		handlers.CreateOrHandle(a, "write", func(ctx *handlers.Context, _ note, _ struct{}) (handlers.Events, error) {
			switch where {
			case inEvent:
				return handlers.Events{held}, nil
			case inLookup:
				_, _ = handlers.NewLookup("value", func(context.Context, int) (holder[T], error) { return held, nil }).Get(ctx, 1)
			case inKey:
				_, _ = handlers.NewLookup("key", func(context.Context, holder[T]) (int, error) { return 1, nil }).Get(ctx, held)
			case inTopic:
				ctx.Publish("out", held)
			case inFollowUp:
				ctx.Send("note", "hold", "1", held)
			default:
			}
			return nil, nil
		})
		return a
	}
}

var (
	everywhere  = []place{inEvent, inCommand, inUpcaster, inLookup, inKey, inTopic}
	whenRead    = []place{inEvent, inCommand, inUpcaster, inLookup}
	whenSent    = []place{inEvent, inLookup, inFollowUp}
	whenWritten = []place{inEvent, inLookup, inKey, inTopic, inFollowUp}
)

type loss struct {
	app    func(place) *handlers.Aggregate[note]
	field  string
	places []place
}

func (l loss) failsTheCommand(t *testing.T, where place) {
	t.Helper()
	d := decider(t, l.app(where))("note", "{}")
	if errors.CodeOf(d.Err) != errors.CodeEncoding || errors.IsRetryable(d.Err) || !strings.Contains(d.Err.Error(), l.field) {
		t.Errorf("%s: got %v, want a permanent encoding error that names %s", where, d.Err, l.field)
	}
}

func TestATypeThatWouldNotSurviveJSONIsRefused(t *testing.T) {
	t.Parallel()
	for name, l := range map[string]loss{
		"unexported field":    {using(payment{amount: 1}), ".Part.amount", everywhere},
		"deep inside":         {using(map[string][]*[1]payment{}), ".Part.amount", everywhere},
		"in an embedded type": {using(struct{ payment }{}), ".Part.payment.amount", everywhere},
		"embedded non-struct": {using(struct{ secret }{1}), ".Part.secret", everywhere},
		"embedded pointer":    {using(struct{ *base }{}), ".Part.base", whenRead},
		"embedded in itself":  {using(Chain{}), ".Part.Chain", everywhere},
		"hidden": {using(struct {
			Base
			ID int
		}{}), "Base.ID", everywhere},
		"cancelled": {using(struct {
			Base
			Other
		}{}), ".Part.Other.ID", everywhere},
		"same tag": {using(struct {
			A int `json:"B"`
			B int
		}{}), ".Part.B", everywhere},
		"promoted marshaler": {using(stamped{}), ".Part.Amount", everywhere},
		"promoted and inlined": {using(struct {
			Amount int
			tiny
		}{1, tiny{[]byte("1")}}), ".Part.Amount", []place{inKey, inTopic}},
		"promoted twice":           {using(struct{ stamped }{}), ".Amount", everywhere},
		"promoted from a pointer":  {using(struct{ *time.Time }{}), ".Part", whenRead},
		"no unmarshaler":           {using(writtenOnly{}), ".Part.cents", whenRead},
		"no unmarshaler, a number": {using(euros(0)), ".Part", whenRead},
		"no marshaler":             {using(readOnly{}), ".Part.cents", whenWritten},
		"no text marshaler":        {using(level(0)), ".Part", whenSent},
		"value receiver":           {using(byValue{}), ".Part", whenRead},
		"pointer receiver":         {using(map[string]holder[big.Int]{}), ".Part.Part", whenWritten},
		"interface with methods":   {using[fmt.Stringer](nil), ".Part", whenRead},
		"float key":                {using(map[float64]int{}), ".Part", everywhere},
		"key that is only read":    {using(map[level]int{}), ".Part", whenSent},
		"channel":                  {using([]chan int{}), ".Part", everywhere},
		"function":                 {using([]func(){}), ".Part", everywhere},
		"complex":                  {using([]complex128{}), ".Part", everywhere},
	} {
		t.Run(name, func(t *testing.T) {
			for _, where := range l.places {
				if where != inEvent && where != inCommand && where != inUpcaster {
					if _, err := engine.NewRegistry(l.app(where)); err == nil {
						l.failsTheCommand(t, where)
						continue
					}
				}
				if _, err := engine.NewRegistry(l.app(where)); err == nil || !strings.Contains(err.Error(), l.field) {
					t.Errorf("%s: got %v, want a wiring error that names %s", where, err, l.field)
				}
			}
		})
	}
}

func TestAValueThatWouldNotSurviveJSONFailsTheCommand(t *testing.T) {
	t.Parallel()
	cycle := []any{nil, nil}
	cycle[0], cycle[1] = cycle, cycle
	for name, l := range map[string]loss{
		"invalid UTF-8":          {using([]Base{{"caf\xe9"}}), ".Part.ID", whenWritten},
		"invalid UTF-8 in a key": {using(map[string]int{"\xff": 1}), ".Part", whenWritten},
		"NaN":                    {using(math.NaN()), ".Part", whenWritten},
		"year 10000":             {using(time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)), ".Part", whenWritten},
		"broken raw message":     {using(json.RawMessage("{")), ".Part", whenWritten},
		"cycle":                  {using(cycle), ".Part", whenWritten},
		"unexported, in an any":  {using(map[string]any{"a": payment{}}), ".amount", whenWritten},
		"error in an any":        {using[any](errors.New("lost")), ".Part", whenWritten},
		"big.Int in an any":      {using[any](*big.NewInt(7)), ".Part", whenWritten},
		"pointer to nil":         {using(new([]string)), ".Part", whenSent},
		"read differently":       {using(cents(5)), ".Part", whenSent},
		"omitempty and default":  {using(options{}), ".Part", whenSent},
		"omitzero and IsZero": {using(struct {
			Fee money `json:",omitzero"`
		}{money{Currency: "EUR"}}), ".Part.Fee", whenWritten},
	} {
		t.Run(name, func(t *testing.T) {
			for _, where := range l.places {
				l.failsTheCommand(t, where)
			}
		})
	}
}

func TestWhatSurvivesJSONIsAccepted(t *testing.T) {
	t.Parallel()
	type tree struct{ Kids []*tree }
	now := time.Now()
	sound := using(struct {
		_ int
		base
		marker  struct{}
		cache   int    `json:"-"`
		Done    func() `json:"-"`
		At      time.Time
		Never   time.Time `json:",omitzero"`
		Fee     money     `json:",omitzero"`
		Day     day
		Price   decimal
		UUID    uuid.UUID
		Big     big.Int
		Bigs    map[string]*big.Int
		ByAddr  map[netip.Addr][]big.Int
		Rates   map[currency]decimal
		Unit    currency
		Raw     json.RawMessage
		Extra   map[string]any
		Dated   dated[int]
		Tree    tree
		Empty   []int `json:",omitempty"`
		Text    string
		Pointer *[]int
	}{
		cache: 1, marker: struct{}{}, At: now, Day: day{now}, Unit: "EUR", Rates: map[currency]decimal{"EUR": {1}}, Raw: json.RawMessage(`"\ufffd"`),
		Extra: map[string]any{"n": int64(math.MaxInt64), "at": now, "none": nil}, Empty: []int{}, Text: "\uFFFD \\ufffd", Pointer: &[]int{},
	})
	for _, where := range everywhere {
		if d := decider(t, sound(where))("note", "{}"); d.Err != nil {
			t.Errorf("%s: %v", where, d.Err)
		}
	}
	for where, app := range map[place]func(place) *handlers.Aggregate[note]{
		inEvent: using(labelled{1, now}), inCommand: using(readOnly{}), inTopic: using(writtenOnly{}), inKey: using(euros(1)),
		inFollowUp: using(map[currency]currency{"EUR": "USD"}),
		inLookup:   using(struct{ ID, Id int }{1, 2}), //nolint:revive // The names differ only in case.
	} {
		if d := decider(t, app(where))("note", "{}"); d.Err != nil {
			t.Errorf("%s: %v", where, d.Err)
		}
	}
}

func TestALargeIntegerInAnAnyIsExact(t *testing.T) {
	t.Parallel()
	a := handlers.NewAggregate[note]("note")
	handlers.On(a, "held", func(n *note, e holder[any]) { n.Text = fmt.Sprint(e.Part) })
	s := settletest.For(t, a).Given("note", "1", holder[any]{int64(math.MaxInt64)})
	if got := settletest.State[note](s, "note", "1").Text; got != "9223372036854775807" {
		t.Errorf("got %s", got)
	}
}

// fatal is a settletest.T that keeps the message with which a test was stopped.
type fatal struct {
	*testing.T
	message string
}

func (f *fatal) Fatalf(format string, args ...any) { f.message = fmt.Sprintf(format, args...) }

func TestAScenarioRefusesWhatTheServiceWould(t *testing.T) {
	t.Parallel()
	settletest.For(t, using(payment{})(inTopic)).When("note", "write", "1", nil).ThenFails(errors.CodeEncoding, ".Part.amount")

	stopped := &fatal{T: t}
	lookup := handlers.NewLookup("last", func(context.Context, int) (payment, error) { return payment{}, nil })
	settletest.Stub(settletest.For(stopped, notes(nothing)), lookup, 1, payment{amount: 1}, nil)
	if !strings.Contains(stopped.message, "payment.amount") {
		t.Errorf("the stub gave %q", stopped.message)
	}
}
