package consumer_test

import (
	"bytes"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/testenv"
)

const askers = 100

// askOthers has each list own-N load the list other-N, which is not cached, and check that it has N%3+1 events.
// Intercept sees what the replica sends to PostgreSQL.
func askOthers(t *testing.T, intercept func(chunk []byte) testenv.Action) {
	t.Helper()
	w := newWorld(t, testenv.Partitions(1))
	w.Exec(`INSERT INTO settle.streams SELECT 'list/other-' || n, n % 3 + 1 FROM generate_series(0, $1::integer) n`, askers)
	w.Exec(`INSERT INTO settle.events (version, recorded_at, id, schema_version, stream, type, data)
		SELECT generate_series(1, version), now(), gen_random_uuid(), 1, stream, 'added', '{"item":"x"}' FROM settle.streams`)
	w.sendMany(askers, func(n int) (string, string) { return fmt.Sprint("list.add.own-", n), itemBody(strconv.Itoa(n)) })

	proxy, database := w.ProxyDatabase(t)
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction != testenv.ToServer {
			return testenv.Pass
		}
		return intercept(chunk)
	})
	w.start(setup{database: database, parts: []handlers.Part{lists(func(ctx *handlers.Context, _ list, item string) error {
		other, err := handlers.Load[list](ctx, "list", "other-"+item)
		if n, _ := strconv.Atoi(item); err == nil && other.State.Count != n%3+1 {
			return errors.Rejected("other-%d has %d items", n, other.State.Count)
		}
		return err
	})}})
	w.AwaitRows(askers, `settle.journal`)
	require.Equal(t, []string{"applied"}, testenv.Query[string](w.Env, `SELECT DISTINCT outcome FROM settle.journal`))
}

// readsSeveralOthers tells a read from a commit, which also names the commands' own lists.
func readsSeveralOthers(chunk []byte) bool {
	return bytes.Count(chunk, []byte("list/other-")) > 1 && !bytes.Contains(chunk, []byte("list/own-"))
}

func TestAggregatesThatHandlersLoadAreReadTogether(t *testing.T) {
	var together atomic.Bool
	askOthers(t, func(chunk []byte) testenv.Action {
		if readsSeveralOthers(chunk) {
			together.Store(true)
		}
		return testenv.Pass
	})
	require.True(t, together.Load())
}

func TestASharedReadThatFailsCostsNoAttempt(t *testing.T) {
	var cut atomic.Bool
	askOthers(t, func(chunk []byte) testenv.Action {
		if readsSeveralOthers(chunk) {
			cut.Store(true)
			return testenv.CutBefore
		}
		return testenv.Pass
	})
	require.True(t, cut.Load())
}

func TestASharedReadThatStallsHoldsUpNoOtherCommand(t *testing.T) {
	const cancelRequest = "\x04\xd2\x16\x2e" // which the driver sends once it gives a statement up
	var (
		stalledAt atomic.Pointer[time.Time]
		gaveUp    atomic.Bool
		g         = newGate(t)
	)
	defer g.open()
	askOthers(t, func(chunk []byte) testenv.Action {
		// A heartbeat is given up much sooner than a read.
		if at := stalledAt.Load(); at != nil && time.Since(*at) > 9*time.Second && bytes.Contains(chunk, []byte(cancelRequest)) {
			gaveUp.Store(true)
		}
		if readsSeveralOthers(chunk) && stalledAt.CompareAndSwap(nil, new(time.Now())) {
			g.wait()
		}
		return testenv.Pass
	})
	require.NotNil(t, stalledAt.Load())
	require.False(t, gaveUp.Load(), "the commands waited until the read had timed out")
}

// Two slow handlers have read an uncached list at different versions, and their decisions meet in one batch.
func TestASecondRoundTakesNoDecisionOnAnOlderStateThanItHasLocked(t *testing.T) {
	w := newWorld(t)
	gates := map[string]*gate{"older": newGate(t), "newer": newGate(t)}
	s := fragile(lists(func(ctx *handlers.Context, _ list, item string) (err error) {
		if gates[item] == nil {
			return nil
		}
		if item == "newer" {
			_, err = handlers.Load[list](ctx, "list", "a") // so that the first round locks that head too
		}
		if err == nil {
			_, err = handlers.Load[list](ctx, "list", "shared")
		}
		gates[item].wait()
		return err
	}))
	s.CacheBytes, s.HandlerTimeout = 1, testenv.Patience
	r := w.start(s)
	awaitMetric := func(name string, want float64) {
		testenv.Eventually(t, name, func() bool { return r.metric(name) == want })
	}
	for _, id := range []string{"a", "b", "shared"} {
		w.Ask("list.add."+id, itemBody("first"))
	}
	w.add("a", "older")
	testenv.Receive(t, "the older read", gates["older"].reached)
	w.addElsewhere("shared")
	w.add("b", "newer")
	testenv.Receive(t, "the newer read", gates["newer"].reached)
	w.addElsewhere("b") // which makes the batch decide again
	awaitMetric("settle_slow_handlers", 2)

	w.Exec(`UPDATE settle.service SET paused_at = now()`)
	awaitMetric("settle_paused", 1)
	gates["newer"].open()
	awaitMetric("settle_slow_handlers", 1)
	gates["older"].open()
	awaitMetric("settle_slow_handlers", 0)
	w.Exec(`UPDATE settle.service SET paused_at = NULL`)
	w.Drain()
	equal(t, "the head, and the version that was read", testenv.Query[int64](w.Env, `
		SELECT version FROM settle.streams WHERE stream = 'list/shared' UNION ALL
		SELECT (detail -> 'others' -> 0 ->> 'version')::bigint FROM settle.journal WHERE stream = 'list/a' AND detail IS NOT NULL`), 2, 2)
}
