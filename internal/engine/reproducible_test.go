package engine_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

type cart struct {
	Lines, Recent []int
	Total         int
	Last, First   *int
	Any           any
}

func TestStateThatCannotBeCopiedIsRefused(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		apply   func(*cart)
		refused bool
	}{
		"into a slice":   {func(c *cart) { c.Last = &c.Lines[1] }, true},
		"into a field":   {func(c *cart) { c.Last = &c.Total }, true},
		"to the state":   {func(c *cart) { c.Any = c }, true},
		"from a map":     {func(c *cart) { c.Any = map[int]*int{1: &c.Lines[0]} }, true},
		"same slice":     {func(c *cart) { c.Recent = c.Lines }, true},
		"spare capacity": {func(c *cart) { c.Lines, c.Recent = c.Lines[:1], c.Lines[1:] }, true},
		"neighbours":     {func(c *cart) { c.Lines, c.Recent = c.Lines[:1:1], c.Lines[1:] }, false},
		"same pointer":   {func(c *cart) { c.Last = new(1); c.First = c.Last }, false},
	} {
		a := handlers.NewAggregate[cart]("box")
		handlers.On(a, "put", func(s *cart, _ put) { s.Lines = []int{1, 2}; c.apply(s) })
		handlers.On(a, "emptied", func(s *cart, _ struct{}) { *s = cart{} })
		handlers.Create(a, "do", func(*handlers.Context, cart, struct{}) (handlers.Events, error) {
			return handlers.Events{put{}, struct{}{}}, nil
		})
		r := must.Get(engine.NewRegistry(a))
		_, folded := r.Fold(r.Empty(boxID), record(1, "put", `{}`))
		for _, err := range []error{folded, decide(r, &env{state: r.Empty(boxID)}).Err} {
			if (err != nil) != c.refused || err != nil && (errors.IsRetryable(err) || !strings.Contains(err.Error(), "share memory")) {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
}

type selfCopied struct {
	Lines []int
	Last  *int
}

func (s selfCopied) Clone() selfCopied {
	s.Lines = slices.Clone(s.Lines)
	if s.Last != nil {
		s.Last = &s.Lines[0]
	}
	return s
}

func TestSnapshotRefusesInteriorPointer(t *testing.T) {
	t.Parallel()
	a := handlers.NewAggregate[selfCopied]("box")
	handlers.On(a, "put", func(s *selfCopied, _ put) { s.Lines = []int{1}; s.Last = &s.Lines[0] })
	r := must.Get(engine.NewRegistry(a))
	if _, err := r.Snapshot(must.Get(r.Fold(r.Empty(boxID), record(1, "put", `{}`)))); errors.CodeOf(err) != errors.CodeEncoding {
		t.Errorf("got %v", err)
	}
}

type dated struct {
	At    time.Time
	ByKey map[time.Time][]*time.Time
}

func TestDecodedTimesNeverTakeTheMachinesZone(t *testing.T) {
	t.Parallel()
	now := time.Now()
	text := now.Format(`"2006-01-02T15:04:05-07:00"`)
	data := `{"At":` + text + `,"ByKey":{` + text + `:[` + text + `]}}`
	var checked []string
	check := func(source string, d dated) {
		times := []time.Time{d.At}
		for key, list := range d.ByKey {
			times = append(times, key, *list[0])
		}
		for _, at := range times {
			if at.Location() == time.Local || at.Format(time.RFC3339) != now.Format(time.RFC3339) || len(times) != 3 {
				t.Errorf("%s: got %v in %q, among %d", source, at, at.Location(), len(times))
			}
		}
		checked = append(checked, source)
	}
	a := handlers.NewAggregate[dated]("box")
	handlers.On(a, "dated", func(_ *dated, e dated) { check("event", e) })
	handlers.Create(a, "do", func(_ *handlers.Context, _, c dated) (handlers.Events, error) {
		check("body", c)
		return nil, nil
	})
	r := must.Get(engine.NewRegistry(a))
	must.Get(r.Fold(r.Empty(boxID), record(1, "dated", data)))
	check("snapshot", *must.Get(r.Restore(boxID, 1, []byte(data))).Value().(*dated))
	r.Decide(context.Background(), engine.Input{Stream: boxID, Command: "do", CommandID: "c1", Body: []byte(data)}, &env{state: r.Empty(boxID)})
	if len(checked) != 3 {
		t.Errorf("checked only %v", checked)
	}
}
