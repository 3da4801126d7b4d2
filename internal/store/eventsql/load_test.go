package eventsql_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func startSmallLoad(t *testing.T, l eventsql.Loader) <-chan *engine.State {
	loaded := make(chan *engine.State, 1)
	go func() {
		state, _, _ := l.Run(t.Context(), eventsql.Load{From: l.Registry.Empty(stream), Through: eventsql.Latest, MaxBytes: 8000})
		loaded <- state
	}()
	return loaded
}

func TestOnlyLongHistoriesTakeTurns(t *testing.T) {
	l := deposits(t, 6000, 6000)
	l.Turns = make(chan struct{}) // so that the test hands out each turn
	loaded := startSmallLoad(t, l)
	testenv.Receive(t, "the second page to take a turn", l.Turns)
	require.EqualValues(t, 2, must.Get(l.State(t.Context(), stream, eventsql.Latest)).Version, "a load of one page waits for no turn")
	l.Turns <- struct{}{}
	require.EqualValues(t, 2, testenv.Receive(t, "the long load", loaded).Version)
}

func TestAFoldOfUnknownSizeTakesAPlaceAndGivesItUpIfItHangs(t *testing.T) {
	l := deposits(t, 100)
	type deposited struct{ Amount, Balance int }
	resume, account := make(chan struct{}), handlers.NewAggregate[int]("account")
	handlers.On(account, "deposited", func(*int, deposited) { <-resume })
	l.Registry = must.Get(engine.NewRegistry(account))
	l.Folds = make(chan struct{}) // so that the test hands out each place
	loaded := startSmallLoad(t, l)
	testenv.Receive(t, "the fold to take a place", l.Folds)
	go func() {
		l.Folds <- struct{}{} // taken when the fold leaves, which it does before it can end
		close(resume)
	}()
	require.EqualValues(t, 1, testenv.Receive(t, "the load", loaded).Version)
}
