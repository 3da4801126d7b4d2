package handlers_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/settletest"
)

type (
	note    struct{ Text string }
	written struct{ Text string }
	write   struct{ Text string }
)

func (w write) Validate() error {
	if w.Text == "nonsense" {
		return errors.New("that makes no sense")
	}
	return nil
}

// notes returns an aggregate whose command "write" first calls do.
func notes(do func(*handlers.Context) error) *handlers.Aggregate[note] {
	a := handlers.NewAggregate[note]("note")
	handlers.On(a, "written", func(n *note, e written) { n.Text += e.Text })
	handlers.CreateOrHandle(a, "write", func(ctx *handlers.Context, _ note, c write) (handlers.Events, error) {
		return handlers.Events{written(c)}, do(ctx)
	}).Alias("scribble")
	return a
}

func nothing(*handlers.Context) error { return nil }

func Example() {
	type Room struct{ Guest string }
	type Book struct {
		Guest string `json:"guest" min:"1"`
	}
	type Booked struct {
		Guest string `json:"guest"`
	}

	room := handlers.NewAggregate[Room]("room")
	handlers.On(room, "booked", func(r *Room, e Booked) { r.Guest = e.Guest })
	handlers.CreateOrHandle(room, "book", func(_ *handlers.Context, r Room, c Book) (handlers.Events, error) {
		if r.Guest != "" {
			return nil, errors.Rejected("%s has this room", r.Guest)
		}
		return handlers.Events{Booked(c)}, nil
	})

	hotel := settletest.For(new(testing.T), room)
	for _, body := range []string{`{"guest": "Ada"}`, `{"guest": "Bo"}`, `{"guest": 7}`} {
		fmt.Println(hotel.When("room", "book", "101", body).Err())
	}
	// Output:
	// <nil>
	// Ada has this room
	// field "guest" must be a string, not 7
}

func TestChecksBeforeTheHandler(t *testing.T) {
	t.Parallel()
	s := settletest.For(t, notes(nothing))
	s.When("note", "write", "1", write{"nonsense"}).ThenFails(errors.CodeInvalid, "no sense")
	s.Header("settle-expected-version", "0").When("note", "scribble", "1", write{"a"}).Then(written{"a"})
	s.When("note", "write", "1", write{"b"}).ThenFails(errors.CodeVersionMismatch, "at version 1")
	s.Header("Settle-Expected-Version", "one").When("note", "write", "1", write{"b"}).ThenFails(errors.CodeInvalid, "whole number")
}

func TestOldEventsAreUpcast(t *testing.T) {
	t.Parallel()
	type v1 struct{ N int }
	type v2 struct{ Words []string }
	a := handlers.NewAggregate[note]("note")
	e := handlers.On(a, "written", func(n *note, e written) { n.Text += e.Text }).Alias("jotted")
	handlers.Upcast(e, 2, func(old v2) written { return written{strings.Join(old.Words, "")} })
	handlers.Upcast(e, 1, func(old v1) v2 { return v2{[]string{fmt.Sprint(old.N)}} })
	s := settletest.For(t, a).Given("note", "1",
		settletest.Stored{Type: "jotted", SchemaVersion: 1, JSON: `{"N":1}`},
		settletest.Stored{Type: "written", SchemaVersion: 2, JSON: `{"Words":["2"]}`},
		written{"3"})
	if got := settletest.State[note](s, "note", "1").Text; got != "123" {
		t.Errorf("text is %q", got)
	}
}

func TestFollowUpsAndTimers(t *testing.T) {
	t.Parallel()
	now := time.Date(2031, 2, 3, 4, 5, 6, 0, time.UTC)
	s := settletest.For(t, notes(func(ctx *handlers.Context) error {
		ctx.Send("note", "write", "2", write{"replaced"}, handlers.Timer("remind"))
		ctx.Send("note", "write", "2", write{"later"}, handlers.After(time.Hour), handlers.Timer("remind"))
		ctx.Publish("mail.out", []byte("hello"), handlers.WithHeader("To", ctx.AggregateID()))
		ctx.Cancel("expire")
		return nil
	}))
	s.At(now).Header("Settle-Correlation-Id", "saga").When("note", "write", "1", write{}).ThenSends(
		settletest.Message{Aggregate: "note", Command: "write", AggregateID: "2", Body: write{"later"}, At: now.Add(time.Hour), Timer: "remind"},
		settletest.Message{Topic: "mail.out", Body: "hello", Headers: map[string]string{
			"To": "1", "Settle-Correlation-Id": "saga", "Settle-Causation-Id": "command-1",
		}},
		settletest.Message{Cancel: true, Timer: "expire"})
}

func TestMisuseFailsTheCommandForGood(t *testing.T) {
	t.Parallel()
	for want, do := range map[string]func(*handlers.Context){
		"no command":              func(c *handlers.Context) { c.Send("note", "wrte", "2", write{}) },
		"is required":             func(c *handlers.Context) { c.Send("note", "write", "2", nil) },
		"id is empty":             func(c *handlers.Context) { c.Send("note", "write", "", write{}) },
		"wildcard":                func(c *handlers.Context) { c.Publish("a.*", nil) },
		"without spaces":          func(c *handlers.Context) { c.Publish("a b", nil) },
		"limit is 524288":         func(c *handlers.Context) { c.Publish("a", make([]byte, 512<<10+1)) },
		"belongs to NATS":         func(c *handlers.Context) { c.Publish("a", nil, handlers.WithHeader("nats-rollup", "all")) },
		"one line":                func(c *handlers.Context) { c.Publish("a", nil, handlers.WithHeader("A", "b\r\nC: d")) },
		"JSON cannot hold a func": func(c *handlers.Context) { c.Publish("a", func() {}) },
		"name is empty":           func(c *handlers.Context) { c.Cancel("") },
		"AllowHeaders":            func(c *handlers.Context) { c.Header("Role") },
		"not int":                 func(c *handlers.Context) { _, _ = handlers.Load[int](c, "note", "2") },
	} {
		err := settletest.For(t, notes(func(c *handlers.Context) error { do(c); return nil })).When("note", "write", "1", write{}).Err()
		if err == nil || errors.IsRetryable(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a permanent error with %q", err, want)
		}
	}
}

func TestMiddleware(t *testing.T) {
	t.Parallel()
	t.Run("correlation", func(t *testing.T) {
		publish := func(ctx *handlers.Context) error { ctx.Publish("out", nil); return nil }
		settletest.For(t, notes(publish), handlers.Middleware(middleware.CorrelationID)).
			Header("Settle-Correlation-Id", "c1").When("note", "write", "1", write{}).
			ThenSends(settletest.Message{Topic: "out", Headers: map[string]string{middleware.CorrelationIDMetadataKey: "c1"}})
	})
	t.Run("throttle and time-out", func(t *testing.T) {
		needDeadline := func(ctx *handlers.Context) error {
			if _, ok := ctx.Deadline(); !ok {
				return errors.New("the middleware's context did not arrive")
			}
			return nil
		}
		wrap := handlers.Middleware(middleware.NewThrottle(10_000, time.Second).Middleware, middleware.Timeout(time.Hour))
		settletest.For(t, notes(needDeadline), wrap).When("note", "write", "1", write{"a"}).Then(written{"a"})
	})
	t.Run("authorization", func(t *testing.T) {
		owner := handlers.NewLookup("owner", func(context.Context, string) (string, error) { return "", errors.New("not stubbed") })
		authorize := func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				ctx := handlers.ContextOf(msg)
				user, err := owner.Get(ctx, ctx.AggregateID())
				if err != nil {
					return nil, err
				}
				if msg.Metadata.Get("User") != user {
					return nil, errors.Unauthorized("only %s may %s", user, ctx.Command())
				}
				return next(msg)
			}
		}
		s := settletest.For(t, notes(nothing), handlers.AllowHeaders("User"), handlers.Middleware(authorize))
		settletest.Stub(s, owner, "1", "ada", nil)
		settletest.Stub(s, owner, "2", "", errors.Unavailable("directory is down"))
		s.When("note", "write", "1", write{"a"}).ThenFails(errors.CodeUnauthorized, "only ada may write")
		s.Header("user", "ada").When("note", "write", "1", write{"a"}).Then(written{"a"})
		s.When("note", "write", "2", write{"a"}).ThenFails(errors.CodeUnavailable, "directory is down")
	})
	t.Run("a second call starts afresh", func(t *testing.T) {
		twice := func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) { _, _ = next(msg); return next(msg) }
		}
		publish := func(ctx *handlers.Context) error { ctx.Publish("out", nil); return nil }
		settletest.For(t, notes(publish), handlers.Middleware(twice)).When("note", "write", "1", write{"a"}).
			Then(written{"a"}).ThenSends(settletest.Message{Topic: "out"})
	})
	t.Run("a swallowed error commits nothing", func(t *testing.T) {
		boom := errors.New("boom")
		fail := func(ctx *handlers.Context) error { ctx.Cancel("timer"); return boom }
		settletest.For(t, notes(fail), handlers.Middleware(middleware.NewIgnoreErrors([]error{boom}).Middleware)).
			When("note", "write", "1", write{"a"}).Then().ThenSends()
	})
}
