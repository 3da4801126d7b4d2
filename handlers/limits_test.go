package handlers_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
)

// nowhere is a world in which no aggregate exists.
type nowhere struct{ registry *engine.Registry }

func (n nowhere) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	return n.registry.Empty(id), nil
}

func (nowhere) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

// decider decides a command once, where a scenario would do so a hundred times.
func decider(t *testing.T, parts ...engine.Part) func(aggregate, body string) engine.Decision {
	t.Helper()
	registry, err := engine.NewRegistry(parts...)
	if err != nil {
		t.Fatal(err)
	}
	return func(aggregate, body string) engine.Decision {
		in := engine.Input{Stream: event.StreamID{Aggregate: aggregate, ID: "own"}, Command: "write", CommandID: "c", Body: []byte(body)}
		return registry.Decide(t.Context(), in, nowhere{registry})
	}
}

func TestEachLimitIsExactAndCannotBeIgnored(t *testing.T) {
	t.Parallel()
	const maxBody = 512 << 10
	text := handlers.NewLookup("text", func(_ context.Context, n int) (string, error) { return strings.Repeat("x", n), nil })
	key := handlers.NewLookup("key", func(context.Context, string) (int, error) { return 0, nil })
	times := func(n int, do func(i int)) handlers.Events {
		for i := range n {
			do(i)
		}
		return nil
	}
	large := make([]byte, maxBody)
	for name, c := range map[string]struct {
		limit int
		do    func(ctx *handlers.Context, n int) handlers.Events
	}{
		"events": {10_000, func(_ *handlers.Context, n int) handlers.Events { return slices.Repeat(handlers.Events{written{}}, n) }},
		"messages": {10_000, func(ctx *handlers.Context, n int) handlers.Events {
			return times(n, func(int) { ctx.Publish("out", nil) })
		}},
		"aggregates, its own included": {1000, func(ctx *handlers.Context, n int) handlers.Events {
			return times(n-1, func(i int) { _, _ = handlers.Load[note](ctx, "note", fmt.Sprint(i)) })
		}},
		"lookups": {1000, func(ctx *handlers.Context, n int) handlers.Events {
			return times(n, func(i int) { _, _ = text.Get(ctx, i) })
		}},
		"bytes of an event": {maxBody, func(_ *handlers.Context, n int) handlers.Events {
			return handlers.Events{written{strings.Repeat("x", n-len(`{"Text":""}`))}}
		}},
		"bytes of a message": {maxBody, func(ctx *handlers.Context, n int) handlers.Events {
			ctx.Publish("out", make([]byte, n))
			return nil
		}},
		"bytes of a lookup's key": {4096, func(ctx *handlers.Context, n int) handlers.Events {
			_, _ = key.Get(ctx, strings.Repeat("x", n))
			return nil
		}},
		"bytes in all": {64 << 20, func(ctx *handlers.Context, n int) handlers.Events {
			ctx.Publish("out", large[:n%maxBody])
			return times(n/maxBody, func(int) { ctx.Publish("out", large) })
		}},
	} {
		t.Run(name, func(t *testing.T) {
			a := handlers.NewAggregate[note]("note")
			handlers.On[note, written](a, "written", nil)
			handlers.CreateOrHandle(a, "write", func(ctx *handlers.Context, _ note, body struct{ N int }) (handlers.Events, error) {
				return c.do(ctx, body.N), nil
			})
			decide := decider(t, a)
			if d := decide("note", fmt.Sprintf(`{"n": %d}`, c.limit)); d.Err != nil {
				t.Errorf("at the limit: %v", d.Err)
			}
			d := decide("note", fmt.Sprintf(`{"n": %d}`, c.limit+1))
			if errors.CodeOf(d.Err) != errors.CodeTooLarge || !strings.Contains(d.Err.Error(), fmt.Sprint(c.limit)) || len(d.Events)+len(d.Messages) > 0 {
				t.Errorf("over the limit: got %v, with %d events and %d messages", d.Err, len(d.Events), len(d.Messages))
			}
		})
	}
}

func TestALookupsValueIsHeldToTheBodyLimit(t *testing.T) {
	t.Parallel()
	text := handlers.NewLookup("text", func(_ context.Context, n int) (string, error) { return strings.Repeat("x", n-len(`""`)), nil })
	for size, fits := range map[int]bool{512 << 10: true, 512<<10 + 1: false} {
		d := decider(t, notes(func(ctx *handlers.Context) error { _, err := text.Get(ctx, size); return err }))("note", `{"text": ""}`)
		if fits != (d.Err == nil) || !fits && errors.CodeOf(d.Err) != errors.CodeTooLarge {
			t.Errorf("%d bytes: got %v", size, d.Err)
		}
	}
}

func TestTheStringTag(t *testing.T) {
	t.Parallel()
	type quoted struct {
		ID    int64   `json:"id,string"`
		Count int8    `json:"count,string" default:"3"`
		Flag  *bool   `json:"flag,string"`
		Ratio float64 `json:"ratio,string,omitempty"`
	}
	a := handlers.NewAggregate[note]("note")
	handlers.On[note, quoted](a, "written", nil)
	handlers.CreateOrHandle(a, "write", func(_ *handlers.Context, _ note, c quoted) (handlers.Events, error) { return handlers.Events{c}, nil })
	decide := decider(t, a)
	for body, want := range map[string]string{
		`{"id": "9223372036854775807", "count": "9", "flag": "true", "ratio": "0.5"}`: `{"id":"9223372036854775807","count":"9","flag":"true","ratio":"0.5"}`,
		`{"id": "-1", "flag": null}`: `{"id":"-1","count":"3","flag":null}`,
	} {
		if d := decide("note", body); d.Err != nil || string(d.Events[0].Data) != want {
			t.Errorf("%s gave %v, %v", body, d.Err, d.Events)
		}
	}
	for body, field := range map[string]string{
		`{"id": 1}`: "id", `{"id": ""}`: "id", `{"id": "1.5"}`: "id", `{"id": "1 2"}`: "id", `{"id": "9223372036854775808"}`: "id",
		`{"id": "1", "count": "128"}`: "count", `{"id": "1", "flag": "yes"}`: "flag", `{"id": "1", "ratio": "NaN"}`: "ratio",
	} {
		if d := decide("note", body); errors.CodeOf(d.Err) != errors.CodeInvalid || !strings.Contains(d.Err.Error(), field) {
			t.Errorf("%s gave %v, want %s to be invalid", body, d.Err, field)
		}
	}

	type bounded struct {
		N int `json:"n,string" min:"1"`
	}
	handlers.Handle(a, "bounded", func(*handlers.Context, note, bounded) (handlers.Events, error) { return nil, nil })
	if _, err := engine.NewRegistry(a); err == nil || !strings.Contains(err.Error(), "min and max do not apply") {
		t.Errorf("a bound that would not be checked gave %v", err)
	}
}

func TestAThrottleLimitsAllCommandsTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var handled atomic.Int64
		decide := decider(t, notes(func(*handlers.Context) error { handled.Add(1); return nil }),
			handlers.Middleware(middleware.NewThrottle(10, time.Second).Middleware))
		var commands sync.WaitGroup
		for range 30 {
			commands.Go(func() { decide("note", `{"text": ""}`) })
		}
		time.Sleep(1050 * time.Millisecond) // of the test's own clock
		if n := handled.Load(); n != 10 {
			t.Errorf("%d commands ran in the first second, want 10", n)
		}
		commands.Wait()
		if handled.Load() != 30 {
			t.Errorf("%d commands ran in all, want 30", handled.Load())
		}
	})
}

func TestOnlyTheServiceRunsAReaction(t *testing.T) {
	t.Parallel()
	mail := handlers.NewReaction("mail")
	handlers.React(mail, func(*handlers.ReactionContext, event.Of[written]) error {
		t.Error("the reaction ran")
		return nil
	})
	decide := decider(t, mail, notes(func(ctx *handlers.Context) error {
		ctx.Send("mail-on-note", "written", "1", nil)
		return nil
	}))
	for _, aggregate := range []string{"mail-on-note", "note"} {
		if d := decide(aggregate, `{"text": ""}`); errors.CodeOf(d.Err) != errors.CodeInvalidState {
			t.Errorf("%s: got %v, want invalid_state", aggregate, d.Err)
		}
	}
}
