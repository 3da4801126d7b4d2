package settletest_test

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/settletest"
)

const day = 24 * time.Hour

type (
	plan      struct{ Since time.Time }
	subscribe struct {
		Days int // until it is cancelled; 0 for never
	}
	subscribed struct{ At time.Time }
	renew      struct {
		Cents int `default:"900"`
	}
	noted struct{ Text string }
)

// plans renews every 30 days. Each renewal fails once first.
func plans() *handlers.Aggregate[plan] {
	a := handlers.NewAggregate[plan]("plan")
	handlers.On(a, "subscribed", func(p *plan, e subscribed) { p.Since = e.At })
	handlers.On(a, "noted", func(*plan, noted) {})
	note := func(ctx *handlers.Context, p plan, what string) handlers.Events {
		return handlers.Events{noted{fmt.Sprint(ctx.AggregateID(), " ", what, " on day ", ctx.Now().Sub(p.Since).Hours()/24)}}
	}
	renewLater := func(ctx *handlers.Context) {
		ctx.Send("plan", "renew", ctx.AggregateID(), renew{}, handlers.At(ctx.Now().Add(30*day)), handlers.Timer("renewal"))
	}
	handlers.Create(a, "subscribe", func(ctx *handlers.Context, _ plan, c subscribe) (handlers.Events, error) {
		renewLater(ctx)
		if c.Days > 0 {
			ctx.Send("plan", "cancel", ctx.AggregateID(), nil, handlers.At(ctx.Now().Add(time.Duration(c.Days)*day)))
		}
		return handlers.Events{subscribed{ctx.Now()}}, nil
	})
	var calls atomic.Int64
	handlers.Handle(a, "renew", func(ctx *handlers.Context, p plan, c renew) (handlers.Events, error) {
		if calls.Add(1)%2 == 1 {
			return nil, errors.New("try again")
		}
		renewLater(ctx)
		return note(ctx, p, fmt.Sprint("billed ", c.Cents)), nil
	})
	handlers.Handle(a, "cancel", func(ctx *handlers.Context, p plan, _ struct{}) (handlers.Events, error) {
		ctx.Cancel("renewal")
		ctx.Send("plan", "close", ctx.AggregateID(), nil, handlers.Timer("at once"))
		return nil, nil
	})
	handlers.Handle(a, "close", func(ctx *handlers.Context, p plan, _ struct{}) (handlers.Events, error) {
		return note(ctx, p, "closed"), nil
	})
	return a
}

func TestAdvanceFiresWhatIsDueInOrder(t *testing.T) {
	t.Parallel()
	s := settletest.Start(t, settle.NewApp(plans()))
	s.Serve(settle.NewApp(plans())) // a second replica has the same clock
	want := func(notes ...string) {
		t.Helper()
		got := settletest.Query[string](s, `SELECT data ->> 'Text' FROM `+s.Namespace+`.events WHERE type = 'noted' ORDER BY xmin::text::bigint`)
		if !slices.Equal(got, notes) {
			t.Fatalf("got %q, want %q", got, notes)
		}
	}
	s.Send("plan", "subscribe", "ada", subscribe{})
	s.Send("plan", "subscribe", "bob", subscribe{Days: 3})
	s.Advance(3 * day)
	want("bob closed on day 3")

	start := s.Now()
	s.Send("plan", "subscribe", "cy", subscribe{Days: 45})
	s.Advance(30*day - time.Microsecond)
	want("bob closed on day 3", "ada billed 900 on day 30")
	s.Advance(time.Microsecond)
	want("bob closed on day 3", "ada billed 900 on day 30", "cy billed 900 on day 30")
	s.Advance(60 * day)
	want("bob closed on day 3", "ada billed 900 on day 30", "cy billed 900 on day 30",
		"cy closed on day 45", "ada billed 900 on day 60", "ada billed 900 on day 90")
	if got := s.Now().Sub(start); got != 90*day {
		t.Errorf("the clock has moved by %s", got)
	}
}

func TestZeroFieldsGetTheirDefaults(t *testing.T) {
	t.Parallel()
	a := handlers.NewAggregate[struct{}]("bill")
	handlers.On(a, "noted", func(*struct{}, noted) {})
	handlers.Create(a, "charge", func(ctx *handlers.Context, _ struct{}, c renew) (handlers.Events, error) {
		if ctx.AggregateID() == "first" {
			ctx.Send("bill", "charge", "second", renew{})
		}
		return handlers.Events{noted{fmt.Sprint(c.Cents)}}, nil
	})
	settletest.For(t, a).When("bill", "charge", "first", renew{}).Then(noted{"900"}).
		ThenSends(settletest.Message{Aggregate: "bill", Command: "charge", AggregateID: "second", Body: `{"Cents": 900}`})
	settletest.For(t, a).When("bill", "charge", "free", `{"Cents": 0}`).Then(noted{"0"})

	s := settletest.Start(t, settle.NewApp(a))
	verdict, err := s.Client.Send(t.Context(), client.Command{Aggregate: "bill", Name: "charge", AggregateID: "third", Body: renew{}})
	if err != nil || string(verdict.Events[0].Data) != `{"Text":"900"}` {
		t.Errorf("got %+v, %v", verdict, err)
	}
}
