package settletest_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

// stopper stands in for a *testing.T, and stops its test by panicking.
type stopper struct{ cleanups []func() }

type stopped string

func (*stopper) Helper()                           {}
func (*stopper) Fatalf(format string, args ...any) { panic(stopped(fmt.Sprintf(format, args...))) }
func (s *stopper) Cleanup(f func())                { s.cleanups = append(s.cleanups, f) }

// complaint runs a test and returns what stopped it, if anything.
func complaint(test func(settletest.T)) (text stopped) {
	defer func() {
		if p := recover(); p != nil {
			text = p.(stopped)
		}
	}()
	var t stopper
	test(&t)
	for _, cleanup := range t.cleanups {
		cleanup()
	}
	return ""
}

func Example() {
	fmt.Println(complaint(func(t settletest.T) { // in a real test, t is its *testing.T
		settletest.For(t, ledger.Aggregate()).
			Given("account", "alice", ledger.Opened{Owner: "Alice", Currency: "USD"}).
			When("account", "deposit", "alice", ledger.Deposit{Amount: 100}).
			Then(ledger.Deposited{Amount: 100, Balance: 99})
	}))
	// Output:
	// account deposit "alice": wrong events of account/alice
	// got:
	// 	deposited {"amount":100,"balance":100}
	// want:
	// 	deposited {"amount":100,"balance":99}
}

func TestScenarioCatches(t *testing.T) {
	t.Parallel()
	type shelf struct {
		Stock   map[string]int
		Applied int
	}
	type stocked struct{ Names []string }
	type counted struct{}
	price := handlers.NewLookup("price", func(context.Context, string) (int, error) { return 1, nil })
	applied := 0
	a := handlers.NewAggregate[shelf]("shelf")
	handlers.On(a, "stocked", func(s *shelf, _ stocked) { s.Stock = map[string]int{"tea": 1, "jam": 2} })
	handlers.On(a, "counted", func(s *shelf, _ counted) { applied++; s.Applied = applied })
	handlers.CreateOrHandle(a, "do", func(ctx *handlers.Context, s shelf, c struct{ What string }) (handlers.Events, error) {
		switch c.What {
		case "mutate":
			s.Stock["tea"]--
		case "range":
			var e stocked
			for name := range s.Stock {
				e.Names = append(e.Names, name)
			}
			return handlers.Events{e}, nil
		case "count":
			return handlers.Events{counted{}}, nil
		case "look":
			_, _ = price.Get(ctx, "tea")
		case "refuse":
			return nil, errors.Rejected("no")
		}
		return nil, nil
	})
	tests := []struct {
		what string
		then func(*settletest.Result)
		want string
	}{
		{"mutate", nil, "changed the field Stock"},
		{"range", nil, "handler is not deterministic"},
		{"count", nil, "applier is not deterministic"},
		{"look", nil, "no answer for the key tea"},
		{"refuse", nil, "failed with rejected: no"},
		{"refuse", func(r *settletest.Result) { r.Then() }, "failed with rejected: no"},
		{"refuse", func(r *settletest.Result) { r.ThenFails(errors.CodeInvalid, "no") }, "want the error invalid"},
		{"refuse", func(r *settletest.Result) { r.ThenFails(errors.CodeRejected, "funds") }, `containing "funds"`},
		{"nothing", func(r *settletest.Result) { r.ThenFails(errors.CodeRejected, "") }, "want the error rejected"},
		{"nothing", func(r *settletest.Result) { r.ThenSends(settletest.Message{Topic: "a"}) }, "wrong messages"},
	}
	for _, tt := range tests {
		got := complaint(func(t settletest.T) {
			r := settletest.For(t, a).Given("shelf", "1", stocked{}).When("shelf", "do", "1", map[string]string{"what": tt.what})
			if tt.then != nil {
				tt.then(r)
			}
		})
		if !strings.Contains(string(got), tt.want) {
			t.Errorf("%s: got %q, want %q", tt.what, got, tt.want)
		}
	}
}
