package consumer_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
)

// ask adds an item to the list "a", under a command id that is the item's.
func (w *world) ask(item string) wire.Verdict {
	return w.Ask("list.add.a", itemBody(item), wire.HeaderCommandID, item)
}

// askTimed is ask, and reports whether the verdict came too soon for the handler to have counted as slow.
// A busy machine can hold up any handler, whose command then takes a longer way, in a later batch.
func (w *world) askTimed(item string) (verdict wire.Verdict, prompt bool) {
	began := time.Now()
	verdict = w.ask(item)
	return verdict, time.Since(began) <= consumer.TimeSlice/2
}

func TestANewCommandOnCachedStateTakesOneRoundTrip(t *testing.T) {
	w := newWorld(t)
	proxy, database := w.ProxyDatabase(t)
	model := itemModel(func(w *projection.Writer, item string) { w.Row("items", item) })
	w.start(setup{parts: []handlers.Part{lists(nil), model}, database: database})

	// The first on each connection prepares its statements. Only a trip that concerns the command has its stream's name.
	var trips atomic.Int64
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction == testenv.ToServer && bytes.Contains(chunk, []byte("list/a")) {
			trips.Add(1)
		}
		return testenv.Pass
	})
	w.ask("first")
	require.Greater(t, trips.Swap(0), int64(1))
	for sent, inOneTrip := 0, 0; inOneTrip < 10; sent++ {
		require.Less(t, sent, 20, "only %d took one trip", inOneTrip)
		verdict, prompt := w.askTimed(fmt.Sprint(sent))
		require.Equal(t, "applied", verdict.Outcome)
		if taken := trips.Swap(0); taken <= 1 || prompt {
			require.EqualValues(t, 1, taken)
			inOneTrip++
		}
	}
}

func TestAResendGetsItsVerdictWhateverItsHandlerWouldSayNow(t *testing.T) {
	var fetches atomic.Int64
	price := handlers.NewLookup("price", func(context.Context, string) (int64, error) { return fetches.Add(1), nil })
	for name, again := range map[string]func(*handlers.Context) error{
		"applied":     func(*handlers.Context) error { return nil },
		"rejected":    func(*handlers.Context) error { return errors.Rejected("too late") },
		"retried":     func(*handlers.Context) error { return errors.New("not now") },
		"unavailable": func(*handlers.Context) error { return errors.Unavailable("down") },
		"a lookup": func(ctx *handlers.Context) error {
			_, err := price.Get(ctx, "tea")
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			var reruns atomic.Int64
			w.start(running(lists(func(ctx *handlers.Context, l list, _ string) error {
				if l.Count < 2 {
					return nil
				}
				reruns.Add(1)
				return again(ctx)
			})))
			w.ask("x")
			first := w.ask("y")
			for i := range 40 {
				verdict, prompt := w.askTimed("y")
				if i == 0 && prompt { // otherwise the batch may have ended before the handler began
					require.EqualValues(t, 1, reruns.Load(), "the optimistic try")
				}
				require.True(t, verdict.Duplicate)
				verdict.Duplicate = false
				require.Equal(t, first, verdict)
			}
			require.LessOrEqual(t, reruns.Load(), int64(1), "one optimistic try, and care from then on")
			require.Zero(t, fetches.Load())
			w.awaitItems("a", "x", "y")
			w.wantNoAttemptSpent()
			w.wantLetters()
		})
	}
}

func TestAnOptimisticCommitIsRefusedIfTheStreamHasMoved(t *testing.T) {
	for _, verdict := range []string{"applied", "rejected"} {
		t.Run(verdict, func(t *testing.T) {
			w := newWorld(t)
			r := w.start(running(lists(func(_ *handlers.Context, l list, _ string) error {
				if l.Count == 2 && verdict == "rejected" {
					return errors.Rejected("only on the stale state")
				}
				return nil
			})))
			w.ask("x")
			w.ask("y")
			w.addElsewhere("a")
			answer, prompt := w.askTimed("z")
			require.EqualValues(t, 4, answer.Version)
			w.awaitItems("a", "x", "y", "elsewhere", "z")
			if recoveries := r.metric("settle_batch_recoveries_total"); recoveries <= 2 || prompt { // a later batch meets the stale state again
				require.Equal(t, 2.0, recoveries, "the optimistic try, and one round of the careful one")
			}
			w.wantNoAttemptSpent()
		})
	}
}

func TestAHandlerThatChangesALargeStateDoesNoHarm(t *testing.T) {
	w := newWorld(t)
	a := handlers.NewAggregate[list]("list")
	handlers.On(a, "added", func(l *list, e added) {
		if l.Seen == nil {
			l.Seen = map[string]bool{}
			for _, filler := range numbers(5000) {
				l.Seen["filler "+filler] = true
			}
		}
		l.Seen[e.Item] = true
	})
	handlers.CreateOrHandle(a, "add", func(_ *handlers.Context, l list, c add) (handlers.Events, error) {
		item, spoils := strings.CutPrefix(c.Item, "spoil ")
		switch {
		case spoils: // a later event writes the same entry, so no comparison at the batch's end could tell
			l.Seen[item] = true
			return nil, nil
		case l.Seen[item]:
			return nil, errors.Rejected("it is there")
		}
		return handlers.Events{added(c)}, nil
	})
	w.add("a", "first")
	w.sendMany(400, func(i int) (string, string) {
		return "list.add.a", itemBody(fmt.Sprint([]string{"spoil ", ""}[i%2], i/2))
	})
	w.start(running(a))
	w.Drain()
	w.wantLetters()
	w.awaitItems("a", append([]string{"first"}, numbers(200)...)...)
}

func TestAHandlerThatHangsOnlyOnAStateWithAResendInItSpendsNoAttempt(t *testing.T) {
	w := newWorld(t)
	var hung atomic.Bool
	s := fragile(lists(func(ctx *handlers.Context, l list, item string) error {
		if item == "y" && l.Count != 21 {
			hung.Store(true)
			<-ctx.Done()
		}
		return nil
	}))
	s.HandlerTimeout = 2 * time.Second
	w.start(s)
	for try := 0; !hung.Load(); try++ { // until the resend and y have shared an optimistic batch
		require.Less(t, try, 50)
		id := fmt.Sprint("a", try)
		for range 40 { // more batches than stay careful
			w.Ask("list.add.other", itemBody("harmless"))
		}
		w.Ask("list.add."+id, itemBody("x"), wire.HeaderCommandID, "x")
		for _, item := range append(numbers(20), "x", "y") {
			m := nats.NewMsg(string(w.Namespace) + ".cmd.list.add." + id)
			m.Data, m.Header[wire.HeaderCommandID] = []byte(itemBody(item)), []string{item}
			_, err := w.JS.PublishMsgAsync(m)
			require.NoError(t, err)
		}
		<-w.JS.PublishAsyncComplete()
		w.Drain()
	}
	w.wantLetters()
}

func TestAResendBesideARetriedCommandChangesNothing(t *testing.T) {
	w := newWorld(t)
	paused := newGate(t)
	r := w.start(running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "retried" && !paused.isOpen() {
			return errors.Unavailable("not yet")
		}
		return nil
	})))
	w.ask("first")
	w.add("b", "retried")
	testenv.Eventually(t, "a retry", func() bool { return r.metric("settle_retries_total") > 0 })
	w.Exec(`UPDATE settle.service SET paused_at = now()`)
	testenv.Eventually(t, "the pause", func() bool { return r.metric("settle_paused") == 1 })
	paused.open()
	w.Send("list.add.a", itemBody("first"), wire.HeaderCommandID, "first")
	w.add("a", "second")
	w.Exec(`UPDATE settle.service SET paused_at = NULL`)
	w.Drain()
	equal(t, "items", append(w.items("a"), w.items("b")...), "first", "second", "retried")
	w.wantLetters()
}
