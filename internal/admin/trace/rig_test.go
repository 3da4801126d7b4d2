package trace

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	run "github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A script is a command that says what its handler is to do.
type script struct {
	Note     bool     `json:"note,omitempty"`    // emit an event
	Request  string   `json:"request,omitempty"` // emit an event, at which the reaction sends to this node
	Credit   string   `json:"credit,omitempty"`  // emit an event on this node
	Send     []script `json:"send,omitempty"`
	Withdraw string   `json:"withdraw,omitempty"`
	Publish  string   `json:"publish,omitempty"`
	Fail     string   `json:"fail,omitempty"`
	Fan      int      `json:"fan,omitempty"`
	Chain    int      `json:"chain,omitempty"`

	// These are for the handler that sends it. Timer and After also apply to Publish.
	To    string `json:"to,omitempty"`
	Timer string `json:"timer,omitempty"`
	After int    `json:"after,omitempty"` // milliseconds
}

func (c script) options() (options []handlers.SendOption) {
	if c.After > 0 {
		options = append(options, handlers.After(time.Duration(c.After)*time.Millisecond))
	}
	if c.Timer != "" {
		options = append(options, handlers.Timer(c.Timer))
	}
	return options
}

type (
	node      struct{}
	noted     struct{}
	requested struct {
		To string `json:"to"`
	}
)

type rig struct {
	*testenv.Env
	reader Reader
	down   atomic.Bool // the reaction's provider, and whatever a script with "fail":"down" needs
}

func (r *rig) do(ctx *handlers.Context, _ node, c script) (events handlers.Events, err error) {
	switch {
	case c.Fail == "down" && r.down.Load():
		return nil, errors.Unavailable("it is down")
	case c.Fail == "always":
		return nil, errors.New("it broke")
	}
	if c.Note {
		events = append(events, noted{})
	}
	if c.Request != "" {
		events = append(events, requested{c.Request})
	}
	if c.Credit != "" {
		other, err := handlers.Load[node](ctx, "node", c.Credit)
		if err != nil {
			return nil, err
		}
		other.Append(noted{})
	}
	for i := range c.Fan {
		c.Send = append(c.Send, script{To: fmt.Sprint("leaf-", i)})
	}
	if c.Chain > 0 {
		c.Send = append(c.Send, script{To: ctx.AggregateID(), Chain: c.Chain - 1, Note: c.Chain == 1})
	}
	for _, next := range c.Send {
		ctx.Send("node", "do", next.To, next, next.options()...)
	}
	if c.Withdraw != "" {
		ctx.Cancel(c.Withdraw)
	}
	if c.Publish != "" {
		ctx.Publish(c.Publish, noted{}, c.options()...)
	}
	return events, nil
}

// newRig starts a consumer, and no relay.
func newRig(t testing.TB) *rig {
	r := &rig{Env: testenv.New(t, testenv.Partitions(2))}
	nodes, caller := handlers.NewAggregate[node]("node"), handlers.NewReaction("caller")
	handlers.On[node, noted](nodes, "noted", nil)
	handlers.On[node, requested](nodes, "requested", nil)
	handlers.CreateOrHandle(nodes, "do", r.do)
	handlers.React(caller, func(ctx *handlers.ReactionContext, e event.Of[requested]) error {
		if r.down.Load() {
			return errors.Unavailable("the provider answers 503")
		}
		ctx.Send("node", "do", e.Data.To, script{Note: true})
		return nil
	})
	r.reader = Reader{Pool: r.Pool, Schema: r.Schema, Registry: must.Get(engine.NewRegistry(nodes, caller))}
	run.Consumer(r.Env, consumer.Config{Registry: r.reader.Registry, MaxAttempts: 2})
	return r
}

func (r *rig) ask(node, id, body string, headers ...string) {
	r.T.Helper()
	r.Ask("node.do."+node, body, append(headers, wire.HeaderCommandID, id)...)
}

func (r *rig) trace(q Query) *Trace {
	r.T.Helper()
	t, err := r.reader.Trace(r.T.Context(), q)
	r.Check(err)
	return t
}

func byID(id string) Query { return Query{Ref: Ref{ID: id}} }

func in(node, id string) Query {
	return Query{Ref: Ref{ID: id, In: event.StreamID{Aggregate: "node", ID: node}}}
}

// outline draws a trace without its times and ids. A star marks what was asked for.
func outline(t *Trace) string {
	var out strings.Builder
	for depth, s := range t.All() {
		parts := []string{s.String(), string(s.State)}
		add := func(applies bool, text string) {
			if applies {
				parts = append(parts, text)
			}
		}
		if s.Timer != nil {
			add(s.Timer.Fired, "fired")
			if s.Timer.By != nil {
				parts = append(parts, "by "+s.Timer.By.Ref.ID)
			}
		}
		add(len(s.Decisions) > 1, fmt.Sprintf("%d decisions", len(s.Decisions)))
		for _, letter := range s.DeadLetters {
			parts = append(parts, "letter "+letter.Status)
		}
		add(s.Focus, "*")
		fmt.Fprintf(&out, "\n%s%s", strings.Repeat("  ", depth), strings.Join(strings.Fields(strings.Join(parts, " ")), " "))
	}
	return out.String()
}

// await waits for a query's trace to have an outline, and returns it.
func (r *rig) await(q Query, want string) (t *Trace) {
	r.T.Helper()
	last := ""
	testenv.Eventually(r.T, "the trace"+want, func() bool {
		var err error
		t, err = r.reader.Trace(r.T.Context(), q)
		got := fmt.Sprint(err)
		if err == nil {
			got = outline(t)
		}
		if got != want && got != last {
			r.T.Log("so far:", got)
		}
		last = got
		return got == want
	})
	return t
}

func stepsOf(t *Trace) (steps []*Step) {
	for _, s := range t.All() {
		steps = append(steps, s)
	}
	return steps
}
