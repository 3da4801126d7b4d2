package engine_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

type (
	box struct {
		Items  map[string]int
		hidden []string
	}
	put struct {
		Name   string
		Weight float64
		Lost   string          `json:"-"`
		Raw    json.RawMessage `json:",omitempty"`
	}
	handler = func(*handlers.Context, box, struct{}) (handlers.Events, error)
)

var boxID = event.StreamID{Aggregate: "box", ID: "1"}

// env has one state, and fails for any other stream.
type env struct {
	state *engine.State
	err   error
}

func (e *env) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	if id != e.state.Stream {
		return nil, e.err
	}
	return e.state, nil
}

func (*env) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

func record(version int64, name, data string) []event.Record {
	return []event.Record{{Version: version, Type: name, SchemaVersion: 1, Data: []byte(data)}}
}

// boxes returns an application whose command "do" is h, and a box that holds tea.
func boxes(h handler) (*engine.Registry, *env) {
	a := handlers.NewAggregate[box]("box")
	handlers.On(a, "put", func(b *box, e put) {
		if b.Items == nil {
			b.Items = map[string]int{}
		}
		b.Items[e.Name+e.Lost]++
		switch e.Name {
		case "bomb":
			panic("bang")
		case "secret":
			b.hidden = append(b.hidden, e.Name)
		}
	})
	handlers.CreateOrHandle(a, "do", h)
	r := must.Get(engine.NewRegistry(a))
	return r, &env{state: must.Get(r.Fold(r.Empty(boxID), record(1, "put", `{"Name":"tea"}`)))}
}

func decide(r *engine.Registry, e *env) engine.Decision {
	return r.Decide(context.Background(), engine.Input{Stream: boxID, Command: "do", CommandID: "c1"}, e)
}

func emit(err error, events ...any) handler {
	return func(*handlers.Context, box, struct{}) (handlers.Events, error) { return events, err }
}

type loopError struct{ text string }

func (e *loopError) Error() string { return e.text }
func (e *loopError) Unwrap() error { return e }

func TestFailuresAreReadableAndLeaveStateAlone(t *testing.T) {
	for _, tt := range []struct {
		h    handler
		code errors.Code
		text string
	}{
		{emit(errors.New("")), errors.CodeOther, "no text"},
		{emit(errors.Rejected("")), errors.CodeRejected, "no text"},
		{emit((*loopError)(nil)), errors.CodeOther, "a nil *engine_test.loopError"},
		{emit(fmt.Errorf("outer: %w", (*loopError)(nil))), errors.CodeOther, "outer"},
		{emit(&loopError{"loop"}), errors.CodeOther, "its own cause"},
		{emit(errors.New("\x00" + strings.Repeat("x", 2<<20))), errors.CodeOther, `\x00xxx`},
		{emit(nil, put{Name: "jam"}, put{Name: "bomb"}), errors.CodePanic, "bang"},
		{emit(nil, put{}, 7), errors.CodeEncoding, "not an event"},
		{emit(nil, put{}, nil), errors.CodeEncoding, "nil"},
		{emit(nil, put{Raw: []byte("\"\xff\"")}), errors.CodeEncoding, "UTF-8"},
		{emit(nil, put{Weight: math.NaN()}), errors.CodeEncoding, "NaN"},
		{emit(nil, put{Name: strings.Repeat("x", 512<<10)}), errors.CodeTooLarge, "limit"},
		{func(_ *handlers.Context, b box, _ struct{}) (handlers.Events, error) {
			b.Items["tea"] = 99
			panic(nil)
		}, errors.CodePanic, "nil"},
	} {
		r, e := boxes(tt.h)
		d := decide(r, e)
		f := engine.FailureOf(d.Err)
		if f == nil || f.Code != tt.code || !strings.Contains(f.Message, tt.text) || len(f.Message) > 3000 || (f.Stack != "") != (f.Code == errors.CodePanic) {
			t.Fatalf("got %+v, want %s with %q", f, tt.code, tt.text)
		}
		if back := engine.FailureOf(f.Err()); back.Code != f.Code || back.Class != f.Class || back.Stage != f.Stage || back.Message != f.Message {
			t.Errorf("%+v came back as %+v", f, back)
		}
		if len(d.Events) > 0 || d.Reads[0].After != e.state || !reflect.DeepEqual(e.state.Value(), &box{Items: map[string]int{"tea": 1}}) {
			t.Errorf("%s left a trace: %+v", tt.text, e.state.Value())
		}
	}
}

func TestStateFollowsFromTheStoredEvents(t *testing.T) {
	r, e := boxes(emit(nil, put{Name: "jam", Lost: "!"}, &put{Name: "tea"}))
	d := decide(r, e)
	after, loaded := d.Reads[0].After, must.Get(r.Fold(e.state, d.Events))
	if !reflect.DeepEqual(after.Value(), loaded.Value()) || after.Version != 3 || after.Same(loaded) {
		t.Errorf("decided %+v, loaded %+v", after, loaded)
	}
	after.MarkCommitted()
	if !after.Same(loaded) {
		t.Error("committed states of one version differ")
	}
	if d.Events[0].ID == d.Events[1].ID || d.Events[0].ID != decide(r, e).Events[0].ID {
		t.Error("event ids are not distinct and stable")
	}
}

func TestEnvErrorsCannotBeSwallowed(t *testing.T) {
	for code, aborted := range map[errors.Code]bool{errors.CodeStorage: true, errors.CodeUnreadableHistory: false} {
		r, e := boxes(func(ctx *handlers.Context, _ box, _ struct{}) (handlers.Events, error) {
			_, _ = handlers.Load[box](ctx, "box", "2")
			return handlers.Events{put{}}, nil
		})
		e.err = newerr.Repository(code, "load", nil)
		if d := decide(r, e); errors.CodeOf(d.Err) != code || d.Aborted != aborted || len(d.Events) > 0 {
			t.Errorf("%s: got %+v", code, d)
		}
	}
}

func TestLookupsAreFetchedOnceAndRecorded(t *testing.T) {
	fetches := 0
	rate := handlers.NewLookup("rate", func(_ context.Context, key string) (int64, error) {
		fetches++
		if key == "XXX" {
			return 0, errors.Rejected("no such currency")
		}
		return math.MaxInt64, nil
	})
	d := decide(boxes(func(ctx *handlers.Context, _ box, _ struct{}) (handlers.Events, error) {
		for range 2 {
			if must.Get(rate.Get(ctx, "EUR")) != math.MaxInt64 {
				t.Error("the value changed")
			}
		}
		_, err := rate.Get(ctx, "XXX")
		return nil, err
	}))
	if fetches != 2 || len(d.Lookups) != 2 || d.Lookups[1].Failure.Message != "no such currency" || errors.CodeOf(d.Err) != errors.CodeRejected {
		t.Errorf("%d fetches gave %+v", fetches, d)
	}
}

func TestWhatANewerBuildMayKnow(t *testing.T) {
	r, e := boxes(emit(nil))
	fold := func(s *engine.State, records []event.Record) error {
		_, err := r.Fold(s, records)
		if errors.CodeOf(err) != errors.CodeUnreadableHistory {
			t.Errorf("%v is not unreadable_history", err)
		}
		return err
	}
	for _, tt := range []struct {
		err  error
		want string
	}{
		{r.Check("box", "new", nil), "command box.new"},
		{r.Check("box", "do", []byte(`{"new":1}`)), "command box.do"},
		{r.Check("box", "do", []byte(`{`)), ""},
		{fold(r.Empty(event.StreamID{Aggregate: "bag"}), record(1, "put", "{}")), "aggregate bag"},
		{fold(e.state, record(2, "new", "{}")), "event box.new v1"},
		{fold(e.state, []event.Record{{Version: 2, Type: "put", SchemaVersion: 2}}), "event box.put v2"},
		{fold(e.state, record(3, "put", "{}")), ""},
		{fold(e.state, record(2, "put", "[")), ""},
		{fold(e.state, record(2, "put", `{"Name":"bomb"}`)), ""},
	} {
		if u, ok := errors.AsType[*engine.Unknown](tt.err); ok != (tt.want != "") || ok && u.Name != tt.want {
			t.Errorf("%v: want Unknown %q", tt.err, tt.want)
		}
	}
	if c := r.Catalog(); len(c) != 3 || c["event box.put v1"] != "1" || c["aggregate box"] != "1" || c["command box.do"] == "" {
		t.Errorf("catalog: %v", c)
	}
}

func TestSnapshotsAreWholeOrRefused(t *testing.T) {
	r, e := boxes(emit(nil))
	if back := must.Get(r.Restore(boxID, 1, must.Get(r.Snapshot(e.state)))); !reflect.DeepEqual(back.Value(), e.state.Value()) {
		t.Errorf("restored %+v", back.Value())
	}
	secret := must.Get(r.Fold(e.state, record(2, "put", `{"Name":"secret"}`)))
	if _, err := r.Snapshot(secret); err == nil || !strings.Contains(err.Error(), "field hidden") {
		t.Errorf("got %v", err)
	}
	shape := func(p handlers.Part) string { return must.Get(engine.NewRegistry(p)).Shape("box") }
	if s := shape(handlers.NewAggregate[box]("box").StateVersion(1)); s == r.Shape("box") || s == shape(handlers.NewAggregate[put]("box").StateVersion(1)) {
		t.Error("the shape does not follow the type and the version")
	}
	if big := must.Get(r.Fold(e.state, record(2, "put", `{"Name":"`+strings.Repeat("x", 1e5)+`"}`))); big.Weight() < 1e5 || e.state.Weight() > 1000 {
		t.Errorf("weights %d and %d", big.Weight(), e.state.Weight())
	}
}

func TestDeepCopy(t *testing.T) {
	type node struct {
		next  *node
		n     *big.Int
		boxed any
		at    time.Time
	}
	first := &node{n: big.NewInt(1), boxed: [1][]int{{1}}, at: time.Now()}
	first.next = first
	copied := engine.Cloner[node]()(first)
	if !reflect.DeepEqual(&copied, first) || copied.next == first || copied.next.next != copied.next || copied.at.Location() != time.Local {
		t.Fatalf("copied %+v", copied)
	}
	copied.n.SetInt64(2)
	copied.boxed.([1][]int)[0][0] = 2
	if first.n.Int64() != 1 || first.boxed.([1][]int)[0][0] != 1 {
		t.Error("a change reached the original")
	}
	if engine.Cloner[struct{ At time.Time }]() != nil {
		t.Error("a flat type is copied by reflection")
	}
}

func TestEveryWiringMistakeIsReported(t *testing.T) {
	a := handlers.NewAggregate[box]("a.b")
	handlers.Upcast(handlers.On(a, "put", func(*box, put) {}), 2, func(box) put { return put{} })
	handlers.On(a, "again", func(*box, put) {})
	handlers.Handle(a, "do", emit(nil)).Alias("do")
	handlers.Handle[box, int](a, "int", nil)
	_, err := engine.NewRegistry(a, nil, handlers.AllowHeaders("a b"))
	for _, want := range []string{"ASCII letters", "upcasters must", "already the type", "twice", "must be a struct", "handler is nil", "part 2", "header name"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v lacks %q", err, want)
		}
	}
}

func TestRepairRulesAndSameCommand(t *testing.T) {
	a := handlers.NewAggregate[box]("box")
	handlers.Create(a, "open", func(*handlers.Context, box, ledger.Open) (handlers.Events, error) { return nil, nil }).Alias("make").
		Repair(func(handlers.Broken[ledger.Open]) *handlers.Fix { panic("bad rule") }).
		Repair(func(b handlers.Broken[ledger.Open]) *handlers.Fix {
			b.Command.Currency = "EUR"
			return &handlers.Fix{Body: b.Command, Reason: "DEM is gone", Guess: true}
		})
	r := must.Get(engine.NewRegistry(a))
	got, err := r.Repairs(boxID, "open", []byte(`{"currency":"DEM","owner":"A"}`), nil)
	want := []engine.Repair{{Body: []byte(`{"owner":"A","currency":"EUR"}`), Reason: "DEM is gone", Guess: true}}
	if !reflect.DeepEqual(got, want) || errors.CodeOf(err) != errors.CodePanic {
		t.Errorf("got %+v, %v", got, err)
	}
	if !r.SameCommand("box", "open", []byte(`{"owner":"A"}`), "make", []byte(`{"OWNER":"A","currency":null}`)) ||
		r.SameCommand("box", "open", []byte(`{"owner":"A"}`), "open", []byte(`{"owner":"a"}`)) {
		t.Error("SameCommand is wrong")
	}
}

func BenchmarkDeposit(b *testing.B) {
	r := must.Get(engine.NewRegistry(ledger.Aggregate()))
	id := event.StreamID{Aggregate: ledger.Name, ID: "alice"}
	e := &env{state: must.Get(r.Fold(r.Empty(id), record(1, "opened", `{"owner":"Alice","currency":"USD"}`)))}
	in := engine.Input{Stream: id, Command: "deposit", CommandID: "c1", Body: []byte(`{"amount":100}`)}
	b.ReportAllocs()
	for b.Loop() {
		if d := r.Decide(b.Context(), in, e); d.Err != nil {
			b.Fatal(d.Err)
		}
	}
}

func TestGoroutinesShareAState(t *testing.T) {
	r, e := boxes(func(_ *handlers.Context, b box, _ struct{}) (handlers.Events, error) {
		b.Items["tea"] += 10
		return handlers.Events{put{Name: "tea"}}, nil
	})
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			if got := must.Get(decide(r, e).Reads[0].After.JSON()); string(got) != `{"Items":{"tea":2}}` {
				t.Errorf("got %s", got)
			}
		})
	}
	group.Wait()
}

type counted struct{ clones *int }

func (c counted) Clone() counted { *c.clones++; return c }

func TestCloneMethodReplacesReflection(t *testing.T) {
	original := counted{new(int)}
	if copied := engine.Cloner[counted]()(&original); copied != original || *original.clones != 1 {
		t.Errorf("Clone ran %d times", *original.clones)
	}
}
