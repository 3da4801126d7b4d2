package client_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newClient(t *testing.T, env *testenv.Env, conn *nats.Conn, options client.Options) *client.Client {
	options.Namespace = string(env.Namespace)
	c := must.Get(client.New(conn, options))
	t.Cleanup(c.Close)
	return c
}

func deposit(id string, amount int) client.Command {
	return client.Command{Aggregate: "account", Name: "deposit", AggregateID: id, Body: map[string]int{"amount": amount}}
}

func stored(t *testing.T, env *testenv.Env) []*jetstream.RawStreamMsg {
	stream := must.Get(env.JS.Stream(t.Context(), env.Namespace.CommandStream()))
	var all []*jetstream.RawStreamMsg
	for seq := range stream.CachedInfo().State.LastSeq {
		all = append(all, must.Get(stream.GetMsg(t.Context(), seq+1)))
	}
	return all
}

// answer plays the consumer: it sends whatever verdict decide returns.
func answer(env *testenv.Env, decide func(*nats.Msg) *wire.Verdict) {
	must.Get(env.NATS.Subscribe(string(env.Namespace)+".cmd.>", func(msg *nats.Msg) {
		if verdict := decide(msg); verdict != nil {
			verdict.CommandID = msg.Header.Get(wire.HeaderCommandID)
			_ = env.NATS.Publish(msg.Header.Get(wire.HeaderReplyTo), must.Get(json.Marshal(verdict)))
		}
	}))
}

func TestPublishSendsTheCanonicalForm(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	command := deposit("bob@example.com", 5)
	command.ExpectedVersion, command.CorrelationID = new(int64(0)), "order-1"
	id := must.Get(newClient(t, env, env.NATS, client.Options{}).Publish(t.Context(), command))

	msg := stored(t, env)[0]
	got := fmt.Sprint(msg.Header.Get(wire.HeaderCommandID), "|", msg.Header.Get(wire.HeaderExpectedVersion), "|", msg.Header.Get(wire.HeaderCorrelationID), "|", string(msg.Data))
	if id == "" || got != id+`|0|order-1|{"amount":5}` || !strings.HasSuffix(msg.Subject, ".account.deposit.bob@example%2Ecom") {
		t.Errorf("stored %s on %s", got, msg.Subject)
	}
}

func TestBadCommandsAreRefusedUnsent(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	c := newClient(t, env, env.NATS, client.Options{})
	for want, spoil := range map[string]func(*client.Command){
		"aggregate name":           func(c *client.Command) { c.Aggregate = "a.b" },
		"command name":             func(c *client.Command) { c.Name = "*" },
		"limit is 256":             func(c *client.Command) { c.AggregateID = strings.Repeat("x", 5000) },
		"not valid UTF-8":          func(c *client.Command) { c.AggregateID = "\xff" },
		"space at one end":         func(c *client.Command) { c.ID = "id " },
		"correlation id":           func(c *client.Command) { c.CorrelationID = "a\r\nb" },
		"negative":                 func(c *client.Command) { c.ExpectedVersion = new(int64(-1)) },
		"limit is 524288":          func(c *client.Command) { c.Body = make([]byte, wire.DefaultMaxBody+1) },
		"a JSON object":            func(c *client.Command) { c.Body = "{}" },
		".amount: JSON would lose": func(c *client.Command) { c.Body = struct{ amount int }{5} },
		"reserved":                 func(c *client.Command) { c.Header = nats.Header{"nats-msg-id": {"1"}} },
	} {
		command := deposit("alice", 1)
		spoil(&command)
		if _, err := c.Send(t.Context(), command); err == nil || errors.IsRetryable(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a permanent error about %q", err, want)
		}
	}
	if n := len(stored(t, env)); n != 0 {
		t.Errorf("%d commands were stored", n)
	}
}

func TestALostVerdictIsAskedForAgainUnderTheSameID(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	var seen atomic.Int32
	answer(env, func(*nats.Msg) *wire.Verdict {
		if seen.Add(1) == 1 {
			return nil
		}
		return &wire.Verdict{Outcome: "dead_lettered", Error: &wire.VerdictError{Code: errors.CodeNotFound, Class: errors.Retryable, Message: "no alice"}}
	})
	verdict, err := newClient(t, env, env.NATS, client.Options{ResendAfter: 20 * time.Millisecond}).Send(t.Context(), deposit("alice", 1))
	if typed, ok := errors.AsType[*errors.RepositoryError](err); !ok || typed.Code != errors.CodeNotFound || verdict.Outcome != client.DeadLettered {
		t.Fatalf("got %+v, %v", verdict, err)
	}
	for _, msg := range stored(t, env) {
		if id := msg.Header.Get(wire.HeaderCommandID); id != verdict.CommandID {
			t.Errorf("sent under %s and %s", id, verdict.CommandID)
		}
	}
}

func TestNoVerdictIsPendingAndNoStreamIsUnconfirmed(t *testing.T) {
	t.Parallel()
	env, bare := testenv.New(t), testenv.New(t, testenv.Bare())
	verdict, err := newClient(t, env, env.NATS, client.Options{VerdictTimeout: time.Millisecond}).Send(t.Context(), deposit("alice", 1))
	if !errors.Is(err, client.ErrPending) || verdict.Outcome != client.Pending || verdict.CommandID == "" {
		t.Errorf("with no consumer: %+v, %v", verdict, err)
	}
	verdict, err = newClient(t, bare, bare.NATS, client.Options{StoreTimeout: 100 * time.Millisecond}).Send(t.Context(), deposit("alice", 1))
	if !errors.Is(err, client.ErrUnconfirmed) || verdict.Outcome != "" || verdict.CommandID == "" {
		t.Errorf("with no stream: %+v, %v", verdict, err)
	}
}

func TestALostPublishIsNotOvertaken(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	proxy, url := env.ProxyNATS(t)
	conn := must.Get(broker.Connect(url, "test"))
	t.Cleanup(conn.Close)
	dropped := proxy.Once(testenv.ToServer, `{"amount":30}`, testenv.Drop)

	var commands []client.Command
	for i := range 90 {
		commands = append(commands, deposit(strconv.Itoa(i%3), i))
	}
	c := newClient(t, env, conn, client.Options{Window: 16, StoreTimeout: testenv.Patience})
	for result := range c.PublishAll(t.Context(), slices.Values(commands)) {
		if result.Err != nil {
			t.Error(result.Err)
		}
	}
	testenv.Receive(t, "the loss", dropped)
	next := []int{0, 1, 2}
	for _, msg := range stored(t, env) {
		var body struct{ Amount int }
		if err := json.Unmarshal(msg.Data, &body); err != nil || body.Amount > next[body.Amount%3] {
			t.Fatalf("%s was stored while %v were due", msg.Data, next)
		}
		next[body.Amount%3] = max(next[body.Amount%3], body.Amount+3)
	}
	if !slices.Equal(next, []int{90, 91, 92}) {
		t.Errorf("%v were never stored", next)
	}
}

func TestBulkStopsAtACommandThatCannotBeStored(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	huge := deposit("alice", 0)
	huge.Body = make([]byte, env.NATS.MaxPayload()+1)
	commands := []client.Command{deposit("alice", 1), huge, deposit("alice", 3)}
	failed := 0
	for result := range newClient(t, env, env.NATS, client.Options{MaxBody: 1 << 30}).PublishAll(t.Context(), slices.Values(commands)) {
		if result.Index == 1 && errors.Is(result.Err, nats.ErrMaxPayload) {
			failed++
		}
	}
	if n := len(stored(t, env)); n != 1 || failed != 1 {
		t.Errorf("%d stored and %d too large, want 1 and 1", n, failed)
	}
}

func TestSendAllMatchesVerdictsToCommands(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	answer(env, func(*nats.Msg) *wire.Verdict { return &wire.Verdict{Outcome: "applied"} })
	commands := make([]client.Command, 300)
	for i := range commands {
		commands[i] = deposit(strconv.Itoa(i%7), i)
		commands[i].ID = strconv.Itoa(i)
	}
	answered := map[int]bool{}
	for result := range newClient(t, env, env.NATS, client.Options{Window: 32}).SendAll(t.Context(), slices.Values(commands)) {
		if result.Err != nil || result.Verdict.CommandID != strconv.Itoa(result.Index) {
			t.Errorf("got %+v", result)
		}
		answered[result.Index] = true
	}
	if len(answered) != len(commands) {
		t.Errorf("%d results", len(answered))
	}
}

func ExampleClient_Publish() {
	env, done := testenv.ForExample()
	defer done()

	c, err := client.New(env.NATS, client.Options{Namespace: string(env.Namespace)})
	if err != nil {
		panic(err)
	}
	defer c.Close()
	id, err := c.Publish(context.Background(), client.Command{
		Aggregate: "account", Name: "deposit", AggregateID: "alice",
		Body: map[string]int{"amount": 100},
		ID:   "invoice-42", // so that sending it again cannot pay twice
	})
	fmt.Println(id, err)
	// Output: invoice-42 <nil>
}
