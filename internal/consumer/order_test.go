package consumer_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// failUntil fails an item for as long as the gate is shut.
func failUntil(g *gate, item string) hook {
	return func(_ *handlers.Context, _ list, got string) error {
		if got != item || g.isOpen() {
			return nil
		}
		g.arrive()
		return errors.New("not yet")
	}
}

func patient(parts ...handlers.Part) setup {
	return setup{parts: parts, Config: consumer.Config{MaxAttempts: 1 << 20, BackoffMax: 200 * time.Millisecond}}
}

func (w *world) awaitOwners(n int) {
	w.t.Helper()
	w.AwaitRows(n, `(SELECT DISTINCT owner FROM settle.leases WHERE role = 'consumer' AND slot < $1 AND owner IS NOT NULL) o`, w.Partitions)
}

func TestFailingCommandHoldsUpOnlyItsOwnAggregate(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	first := w.start(patient(lists(failUntil(g, "A1"))))
	w.add("a", "A1", "A2")
	w.add("b", "B1")
	w.awaitItems("b", "B1")
	w.start(patient(lists(failUntil(g, "A1"))))
	equal(t, "stop", []error{first.Stop()}, nil)
	w.add("b", "B2")
	w.awaitItems("b", "B1", "B2")
	equal(t, "items of a", w.items("a"))
	g.open()
	w.awaitItems("a", "A1", "A2")
	equal(t, "attempts out of step", testenv.Query[int](w.Env, `SELECT n FROM settle.journal WHERE n <> attempt`))
}

func TestSlowHandlerHoldsUpOnlyItsOwnAggregateAndRunsOnce(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	var calls atomic.Int32
	w.add("a", "A1", "slow", "A3")
	w.add("b", "B1")
	w.start(running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "slow" {
			calls.Add(1)
			g.wait()
		}
		return nil
	})))
	w.awaitItems("a", "A1")
	w.add("b", "B2")
	w.awaitItems("b", "B1", "B2")
	g.open()
	w.awaitItems("a", "A1", "slow", "A3")
	equal(t, "calls", []int32{calls.Load()}, 1)
}

func TestBlockingHandlersOfDifferentAggregatesRunTogether(t *testing.T) {
	w := newWorld(t)
	const n = 300
	g := newGate(t)
	var waiting atomic.Int32
	w.sendMany(n, func(i int) (string, string) { return fmt.Sprint("list.add.", i), itemBody("x") })
	w.start(running(lists(func(*handlers.Context, list, string) error {
		if waiting.Add(1) == n {
			g.open()
		}
		g.wait()
		return nil
	})))
	w.Drain()
	w.wantNoAttemptSpent()
}

func TestLostDeliveryKeepsOrder(t *testing.T) {
	for name, items := range map[string][]string{"a later one arrives": {"A1", "lost", "A3"}, "none follows": {"A1", "lost"}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			proxy, url := w.ProxyNATS(t)
			dropped := proxy.Once(testenv.ToClient, "lost", testenv.Drop)
			w.start(setup{parts: []handlers.Part{lists(nil)}, natsURL: url})
			w.add("a", items...)
			testenv.Receive(t, "the delivery to be dropped", dropped)
			w.awaitItems("a", items...)
		})
	}
}

func TestLostAckLeavesNothingInTheStream(t *testing.T) {
	w := newWorld(t)
	proxy, url := w.ProxyNATS(t)
	dropped := proxy.Once(testenv.ToServer, "PUB $JS.ACK", testenv.Drop)
	w.start(setup{parts: []handlers.Part{lists(nil)}, natsURL: url})
	w.add("a", "1")
	testenv.Receive(t, "the ack to be dropped", dropped)
	w.Drain()
	w.awaitItems("a", "1")
}

func TestBacklogBehindAFailureNeitherBlocksItsPartitionNorFillsMemory(t *testing.T) {
	w := newWorld(t)
	const n = 13_000 // more than is read ahead
	g := newGate(t)
	r := w.start(patient(lists(failUntil(g, "0"))))
	padding := strings.Repeat(" ", 5800)
	w.sendMany(n, func(i int) (string, string) { return "list.add.a", itemBody(fmt.Sprint(i)) + padding })
	w.add("b", "B1")
	w.awaitItems("b", "B1")
	if held, sent := r.metric("settle_held_bytes"), float64(n*len(padding)); held > sent*2/3 {
		t.Errorf("%.0f bytes are held, of %.0f", held, sent)
	}
	g.open()
	w.Drain()
	equal(t, "items", w.items("a"), numbers(n)...)
	testenv.Eventually(t, "memory to be given back", func() bool { return r.metric("settle_held_bytes") == 0 })
}

func TestOpenPassesAndWakesTheDepositsThatWaitForIt(t *testing.T) {
	for _, when := range []string{"in the backlog", "later", "after a takeover"} {
		t.Run(when, func(t *testing.T) {
			w := newWorld(t)
			s := setup{Config: consumer.Config{BackoffInitial: time.Hour}}
			w.Send("account.deposit.a", `{"amount":1}`)
			w.Send("account.deposit.a", `{"amount":2}`)
			if when != "in the backlog" {
				r := w.start(s)
				w.AwaitRows(1, `settle.journal WHERE outcome = 'retry'`)
				if when != "later" {
					equal(t, "stop", []error{r.Stop()}, nil)
				}
			}
			w.Send("account.open.a", `{"owner":"A"}`)
			w.Send("account.deposit.a", `{"amount":3}`)
			if when != "later" {
				w.start(s)
			}
			w.Drain()
			equal(t, "amounts", testenv.Query[string](w.Env, `SELECT coalesce(data->>'amount', type) FROM settle.events ORDER BY version`), "opened", "1", "2", "3")
			w.wantLetters()
		})
	}
}

func TestDepositsToAMissingAccountShareOneBudget(t *testing.T) {
	w := newWorld(t)
	const n = 1000
	w.sendMany(n, func(int) (string, string) { return "account.deposit.nobody", `{"amount":1}` })
	w.start(setup{Config: consumer.Config{MaxAttempts: 6, BackoffInitial: 20 * time.Millisecond}})
	w.Drain()
	equal(t, "dead letters", []int{w.Count(`settle.dead_letters WHERE code = 'not_found'`)}, n)
	equal(t, "attempts of the first", testenv.Query[int](w.Env, `SELECT attempts FROM settle.dead_letters ORDER BY id LIMIT 1`), 6)
	if retries := w.Count(`settle.journal WHERE outcome = 'retry'`); retries > n/10 {
		t.Errorf("%d retries", retries)
	}
}

func TestConnectionCutAtCommitGivesOneEffect(t *testing.T) {
	for name, action := range map[string]testenv.Action{"after": testenv.CutAfter, "before": testenv.CutBefore} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			proxy, url := w.ProxyDatabase(t)
			// The item travels only with the last round trip, which ends in COMMIT.
			cut := proxy.Once(testenv.ToServer, "only once", action)
			w.start(setup{parts: []handlers.Part{lists(nil)}, database: url})
			w.add("a", "only once", "next")
			testenv.Receive(t, "the cut", cut)
			w.Drain()
			w.awaitItems("a", "only once", "next")
			w.wantNoAttemptSpent()
		})
	}
}

func TestWriteSkewIsDecidedAgain(t *testing.T) {
	for _, replicas := range []int{1, 2} {
		t.Run(fmt.Sprint(replicas, " replicas"), func(t *testing.T) {
			w := newWorld(t, testenv.Partitions(4))
			const pairs = 12
			var reads [pairs]atomic.Int32
			var gates [pairs]*gate
			for i := range gates {
				gates[i] = newGate(t)
			}
			// Each of a pair adds to its own list, provided that the other is empty.
			for range replicas {
				w.start(running(lists(func(ctx *handlers.Context, _ list, other string) error {
					_, err := handlers.Load[list](ctx, "list", other)
					if err == nil {
						return errors.Rejected("the other came first")
					}
					pair := other[0] - 'a'
					if reads[pair].Add(1) == 2 {
						gates[pair].open()
					}
					gates[pair].wait()
					return nil
				})))
			}
			w.awaitOwners(replicas)
			for i := range rune(pairs) {
				x, y := string('a'+i)+"x", string('a'+i)+"y"
				w.add(x, y)
				w.add(y, x)
			}
			w.Drain()
			equal(t, "winners of each pair", testenv.Query[int](w.Env, `SELECT DISTINCT count(*) FROM settle.events GROUP BY left(stream, 6)`), 1)
			equal(t, "rejections", []int{w.Count(`settle.journal WHERE outcome = 'rejected'`), w.Count(`settle.journal`)}, pairs, 2*pairs)
		})
	}
}

func TestSlowHandlerWinsAgainstAStreamThatKeepsChanging(t *testing.T) {
	w := newWorld(t)
	var calls atomic.Int32
	w.start(running(lists(func(ctx *handlers.Context, _ list, item string) error {
		if item != "slow" {
			return nil
		}
		calls.Add(1)
		_, _ = handlers.Load[list](ctx, "list", "hot")
		// It ends only once what it read has changed, or is held by its own batch.
		version := w.Count(`settle.events WHERE stream = 'list/hot'`)
		w.add("hot", "x")
		testenv.Eventually(t, "the hot stream to change or be locked", func() bool {
			return w.Count(`settle.events WHERE stream = 'list/hot'`) > version ||
				w.Count(`settle.streams WHERE stream = 'list/hot' AND xmax <> 0 AND pg_xact_status(xmax::text::xid8) = 'in progress'`) > 0
		})
		return nil
	})))
	w.Ask("list.add.hot", itemBody("x"))
	w.add("a", "slow")
	w.awaitItems("a", "slow")
	w.Drain()
	w.wantNoAttemptSpent()
	if calls.Load() < 2 {
		t.Errorf("the handler ran %d times, so it met no conflict", calls.Load())
	}
}

func TestSameIDTwiceInOneBatch(t *testing.T) {
	w := newWorld(t)
	for _, c := range [][2]string{{"1", "x"}, {"1", "x"}, {"2", "y"}, {"1", "other"}, {"3", "z"}} {
		w.Send("list.add.a", itemBody(c[1]), wire.HeaderCommandID, c[0])
	}
	w.start(running(lists(nil)))
	w.Drain()
	w.awaitItems("a", "x", "y", "z")
	w.wantLetters("id_conflict×1")
}

func TestRecreatedStreamGivesNewIDs(t *testing.T) {
	w := newWorld(t)
	w.start(running(lists(nil)))
	w.add("a", "same")
	w.Drain()
	equal(t, "delete", []error{w.JS.DeleteStream(t.Context(), w.Namespace.CommandStream())}, nil)
	equal(t, "create", []error{broker.Streams{Namespace: w.Namespace, Partitions: 1}.Ensure(t.Context(), w.JS)}, nil)
	w.add("a", "same")
	w.awaitItems("a", "same", "same")
}

func TestFrozenOwnerIsReplacedAndItsCommitRefused(t *testing.T) {
	w := newWorld(t)
	proxy, url := w.ProxyDatabase(t)
	// It freezes holding the head of a, with its commit on the way.
	frozen := newGate(t)
	var froze atomic.Bool
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction == testenv.ToServer && bytes.Contains(chunk, []byte("first")) {
			froze.Store(true)
		}
		if froze.Load() {
			frozen.wait()
		}
		return testenv.Pass
	})
	old := setup{parts: []handlers.Part{lists(nil)}, database: url, Config: consumer.Config{Build: "old", LeaseTTL: 2 * time.Second}}
	w.start(old)
	w.add("a", "first")
	testenv.Receive(t, "the freeze", frozen.reached)

	w.start(setup{parts: []handlers.Part{lists(nil)}, Config: consumer.Config{Build: "new", LeaseTTL: 2 * time.Second}})
	w.add("a", "second")
	w.awaitItems("a", "first", "second")
	frozen.open()
	w.AwaitRows(2, `settle.members WHERE expires_at > now()`)
	equal(t, "builds", testenv.Query[string](w.Env, `SELECT build FROM settle.journal`), "new", "new")
	w.add("a", "third")
	w.awaitItems("a", "first", "second", "third")
	w.wantNoAttemptSpent()
}

func TestTransfersOnTwoReplicasConserveMoney(t *testing.T) {
	w := newWorld(t, testenv.Partitions(4))
	const accounts, start, n = 8, 50, 3000
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	for range 2 {
		w.start(setup{Config: consumer.Config{RecordRejections: true}})
	}
	w.awaitOwners(2)
	for i := range accounts {
		w.Send(fmt.Sprint("account.open.", i), `{"owner":"o"}`)
		w.Ask(fmt.Sprint("account.deposit.", i), fmt.Sprintf(`{"amount":%d}`, start))
	}
	for i := range n {
		from, amount := random.IntN(accounts), 1+random.IntN(30)
		if i%100 == 0 {
			w.Send(fmt.Sprint("account.withdraw.", from), `{"amount":3}`)
		} else {
			w.Send(fmt.Sprint("account.transfer.", from), fmt.Sprintf(`{"to":"%d","amount":%d}`, (from+1+random.IntN(accounts-1))%accounts, amount))
		}
	}
	w.Drain()
	w.wantLetters()
	total := int64(3 * w.Count(`settle.journal WHERE command = 'withdraw' AND outcome = 'applied'`))
	for i := range accounts {
		total += w.balance(fmt.Sprint(i))
	}
	equal(t, "money and decisions", []int64{total, int64(w.Count(`settle.journal`))}, accounts*start, 2*accounts+n)
	// A rejection must have seen its stream's latest version: every earlier
	// decision's events are at or below it.
	equal(t, "rejections from stale state", testenv.Query[int](w.Env, `
		SELECT r.seq FROM settle.journal r JOIN settle.events e ON e.stream = r.stream AND e.version = r.version + 1
		JOIN settle.journal cause ON cause.command_id = e.command_id
		WHERE r.outcome = 'rejected' AND cause.seq < r.seq`))
	equal(t, "heads that disagree with their events", testenv.Query[string](w.Env, `
		SELECT stream FROM settle.streams s WHERE version <> (SELECT count(*) FROM settle.events e WHERE e.stream = s.stream)`))
}

func TestNoHandlerWaitsForWhatHasHappenedBehindTheCache(t *testing.T) {
	w := newWorld(t)
	w.start(patient(lists(func(ctx *handlers.Context, _ list, item string) error {
		if b, err := handlers.Load[list](ctx, "list", "b"); item == "waits" && (err != nil || b.State.Count < 2) {
			return errors.RetryAfter(time.Hour, "b is not ready")
		}
		return nil
	})))
	w.Ask("list.add.b", itemBody("1"))
	w.addElsewhere("b")
	w.add("a", "waits")
	w.awaitItems("a", "waits")
}

func TestHandlerThatHangsOnStaleStateIsRetriedOnCurrentState(t *testing.T) {
	for name, addressed := range map[string]string{"its own": "b", "one that it loads": "a"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			s := patient(lists(func(ctx *handlers.Context, _ list, item string) error {
				if item != "hangs" {
					return nil
				}
				b, err := handlers.Load[list](ctx, "list", "b")
				if b.State.Count < 2 {
					<-ctx.Done()
				}
				return err
			}))
			s.HandlerTimeout = time.Second
			w.start(s)
			w.Ask("list.add.b", itemBody("1"))
			w.addElsewhere("b")
			w.add(addressed, "hangs")
			w.AwaitRows(1, `settle.events WHERE data::text LIKE '%hangs%'`)
		})
	}
}

func TestNeighboursConflictRestartsNoRunningHandler(t *testing.T) {
	w := newWorld(t)
	const hanging = 16
	g := newGate(t)
	var calls atomic.Int32
	r := w.start(running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "hang" {
			calls.Add(1)
			g.wait()
		}
		return nil
	})))
	w.Ask("list.add.stale", itemBody("1"))
	w.addElsewhere("stale")
	// A pause gathers the commands into one batch.
	w.Exec(`UPDATE settle.service SET paused_at = now()`)
	testenv.Eventually(t, "the pause", func() bool { return r.metric("settle_paused") == 1 })
	w.add("stale", "2")
	w.sendMany(hanging, func(i int) (string, string) { return fmt.Sprint("list.add.h", i), itemBody("hang") })
	w.Exec(`UPDATE settle.service SET paused_at = NULL`)
	w.awaitItems("stale", "1", "elsewhere", "2")
	testenv.Eventually(t, "the handlers to be left running", func() bool { return r.metric("settle_slow_handlers") == hanging })
	g.open()
	w.Drain()
	equal(t, "calls", []int32{calls.Load()}, hanging)
}
