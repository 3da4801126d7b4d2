package consumer_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/testenv"
)

func TestASlowRetryFuncIsNotStarvedByABusyAggregate(t *testing.T) {
	w := newWorld(t)
	const tooMany = 12
	var runs atomic.Int32
	s := running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "first" {
			return nil
		}
		runs.Add(1)
		return errors.New("not now")
	}))
	s.MaxAttempts = 2
	s.Retry = func(_ error, _ int, proposed time.Duration) (time.Duration, bool) {
		time.Sleep(80 * time.Millisecond) // the slowness under test
		var free bool
		_ = w.Pool.QueryRow(t.Context(), w.Schema.SQL(`SELECT true FROM settle.streams FOR UPDATE SKIP LOCKED`)).Scan(&free)
		if free && runs.Load() < tooMany {
			w.addElsewhere("a")
		}
		return proposed, true
	}
	w.start(s)
	w.Ask("list.add.a", itemBody("first"))
	w.add("a", "x")
	testenv.Eventually(t, "a verdict", func() bool { return w.Backlog() == 0 })
	require.Less(t, runs.Load(), int32(tooMany))
}
