package settletest_test

import (
	"slices"
	"testing"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

func greeter(greeted chan<- string) *handlers.Reaction {
	r := handlers.NewReaction("greeter")
	handlers.React(r, func(_ *handlers.ReactionContext, e event.Of[ledger.Opened]) error {
		greeted <- e.AggregateID
		return nil
	})
	return r
}

func TestWaitIgnoresWhatIsNoLongerDeployed(t *testing.T) {
	t.Parallel()
	for name, rest := range map[string][]handlers.Part{
		"no subscriber":   {ledger.Aggregate()},
		"an inline model": {ledger.Aggregate(), ledger.Balances()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			greeted := make(chan string, 10)
			full := settle.NewApp(settle.NewApp(rest...), greeter(greeted))
			s := settletest.NewStack(t)
			deploy := func(app *settle.App, account string) {
				defer s.Serve(app)()
				s.Send("account", "open", account, ledger.Open{Owner: account})
				s.Wait()
			}

			deploy(full, "a")
			deploy(settle.NewApp(rest...), "b")
			if len(greeted) != 1 {
				t.Fatalf("%d were greeted, want 1", len(greeted))
			}

			deploy(full, "c")
			close(greeted)
			var got []string
			for id := range greeted {
				got = append(got, id)
			}
			slices.Sort(got)
			if !slices.Equal(got, []string{"a", "b", "c"}) {
				t.Errorf("greeted %v after the reaction came back", got)
			}
		})
	}
}

func TestServeCallsTheTestsOnReady(t *testing.T) {
	t.Parallel()
	calls := 0
	settletest.Start(t, settle.NewApp(ledger.Aggregate()), func(o *settle.Options) { o.OnReady = func() { calls++ } })
	if calls != 1 {
		t.Errorf("OnReady was called %d times", calls)
	}
}
