package consumer_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

// claimants returns lists whose items are scripts: "+k" claims k, "-k" releases it,
// and "reject" and "fail" end the command. The word "wait" calls wait, also after a claim has failed.
func claimants(wait func()) *handlers.Aggregate[list] {
	return lists(func(ctx *handlers.Context, _ list, item string) (err error) {
		for word := range strings.FieldsSeq(item) {
			switch {
			case word == "wait":
				wait()
			case err != nil:
			case word == "reject":
				err = errors.Rejected("as told")
			case word == "fail":
				err = errors.Invalid("as told")
			case word[0] == '+':
				err = ctx.Claim("names", word[1:])
			case word[0] == '-':
				ctx.Release("names", word[1:])
			}
		}
		return err
	})
}

// wantHolders checks the holder of every claim, in alphabetical order.
func (w *world) wantHolders(want ...string) {
	w.t.Helper()
	equal(w.t, "holders", testenv.Query[string](w.Env, `SELECT replace(coalesce(holder, 'NULL'), 'list/', '') FROM settle.claims ORDER BY holder`), want...)
}

func (w *world) wantOutcomes(id string, want ...string) {
	w.t.Helper()
	w.AwaitRows(len(want), `settle.journal WHERE stream = 'list/' || $1`, id)
	equal(w.t, "outcomes of "+id, testenv.Query[string](w.Env, `SELECT outcome FROM settle.journal WHERE stream = 'list/' || $1 ORDER BY seq`, id), want...)
}

// freeAll frees a list's claims, behind the back of any replica.
func (w *world) freeAll(id string) int64 {
	b := &pgx.Batch{}
	var keys []engine.ClaimKey
	for _, key := range testenv.Query[[]byte](w.Env, `SELECT key FROM settle.claims`) {
		keys = append(keys, engine.ClaimKey(key))
	}
	freed := claim.QueueFree(b, w.Schema, event.StreamID{Aggregate: "list", ID: id}, keys)
	w.Check(w.Pool.SendBatch(w.t.Context(), b).Close())
	return *freed
}

func TestClaimsWithinOneBatch(t *testing.T) {
	w := newWorld(t)
	for _, id := range numbers(50) {
		w.add("rival"+id, "+prize")
	}
	w.add("mover", "+old", "-old +new", "+new", "-new +new")
	w.add("loser", "+a reject", "+b fail", "+c -c", "-never")
	w.start(running(claimants(nil)))
	w.Drain()

	w.wantOutcomes("mover", "applied", "applied", "applied", "applied")
	w.wantOutcomes("loser", "rejected", "dead_lettered", "applied", "applied")
	winners := testenv.Query[string](w.Env, `SELECT substr(stream, 6) FROM settle.events WHERE stream LIKE 'list/rival%'`)
	equal(t, "winners and rejections", []int{len(winners), w.Count(`settle.journal WHERE stream LIKE 'list/rival%' AND outcome = 'rejected'`)}, 1, 49)
	w.wantHolders("mover", winners[0])

	w.add("late", "+old +a +b +c", "-new", "+new", "-old reject")
	w.wantOutcomes("late", "applied", "applied", "rejected", "rejected")
	w.wantHolders("late", "late", "late", "late", "mover", winners[0])
	equal(t, "heads that are no list's", []int{w.Count(`settle.streams WHERE stream NOT LIKE 'list/%'`)}, 0)

	equal(t, "freed", []int64{w.freeAll("late")}, 4)
	w.wantHolders("mover", winners[0])
}

func TestClaimsRaceAcrossReplicas(t *testing.T) {
	const commands, claimers, keys = 600, 24, 5
	w := newWorld(t, testenv.Partitions(4))
	w.start(running(claimants(nil)))
	w.start(running(claimants(nil)))
	testenv.Eventually(t, "both replicas to have partitions", func() bool {
		return w.Count(`(SELECT DISTINCT owner FROM settle.leases WHERE role = 'consumer' AND owner IS NOT NULL) owners`) == 2
	})
	random := rand.New(rand.NewPCG(1, 2))
	w.sendMany(commands, func(int) (tail, body string) {
		a, b := random.IntN(keys), random.IntN(keys)
		script := [...]string{fmt.Sprintf("+%d", a), fmt.Sprintf("+%d +%d", a, b), fmt.Sprintf("-%d +%d", a, b), "-0 -1 -2 -3 -4"}[random.IntN(4)]
		return fmt.Sprint("list.add.", random.IntN(claimers)), itemBody(script)
	})
	w.Drain()

	// Decisions on one key are written under its lock, so the journal has them in their true order.
	decisions := testenv.Query[[]string](w.Env, `
		SELECT ARRAY[stream, convert_from(body, 'UTF8')::json ->> 'item', outcome] FROM settle.journal ORDER BY seq`)
	holders, counts := map[string]string{}, map[string]int{}
	for i, d := range decisions {
		who, words, want := d[0], strings.Fields(d[1]), "applied"
		for _, word := range words {
			if holder := holders[word[1:]]; word[0] == '+' && holder != "" && holder != who {
				want = "rejected"
			}
		}
		if d[2] != want {
			t.Fatalf("decision %d is %v with the holders %v, want %s", i, d, holders, want)
		}
		counts[want]++
		for _, word := range words {
			switch key := word[1:]; {
			case want == "rejected":
			case word[0] == '+':
				holders[key] = who
			case holders[key] == who:
				delete(holders, key)
			}
		}
	}
	equal(t, "decisions and claims", []int{len(decisions), w.Count("settle.claims")}, commands, len(holders))
	if counts["rejected"] < commands/10 || counts["applied"] < commands/4 {
		t.Errorf("too little contention to tell: %v", counts)
	}
}

func TestSlowClaimIsDecidedAgainIfItsKeyHasChangedHands(t *testing.T) {
	for name, c := range map[string]struct{ before, meanwhile, outcome, holder string }{
		"taken meanwhile":    {"", "+k", "rejected", "quick"},
		"released meanwhile": {"+k", "-k", "applied", "slow"},
	} {
		t.Run(name, func(t *testing.T) {
			w, g := newWorld(t), newGate(t)
			w.start(running(claimants(g.wait)))
			w.Ask("list.add.quick", itemBody(c.before))
			w.add("slow", "+k wait")
			testenv.Receive(t, "the handler", g.reached)
			w.Ask("list.add.quick", itemBody(c.meanwhile))
			g.open()
			w.wantOutcomes("slow", c.outcome)
			w.wantHolders(c.holder)
		})
	}
}

func TestResentClaimDoesNotTakeItsKeyBack(t *testing.T) {
	w := newWorld(t)
	w.start(running(claimants(nil)))
	w.Ask("list.add.a", itemBody("+k"), wire.HeaderCommandID, "first")
	w.Ask("list.add.a", itemBody("-k"))
	w.Ask("list.add.a", itemBody("+k"), wire.HeaderCommandID, "first")
	w.wantOutcomes("a", "applied", "applied")
	w.wantHolders()
}

func TestLockedClaimHoldsUpOnlyThoseWhoWantIt(t *testing.T) {
	w := newWorld(t)
	stop := w.start(fragile(claimants(nil))).Stop
	w.Ask("list.add.holder", itemBody("+k"))
	w.Check(stop())
	tx := must.Get(w.Pool.Begin(t.Context()))
	defer tx.Rollback(t.Context()) //nolint:errcheck // It is committed below.
	must.Get(tx.Exec(t.Context(), w.Schema.SQL(`DELETE FROM settle.claims`)))
	w.add("a", "+k")
	w.add("b", "+other")
	w.start(fragile(claimants(nil)))
	w.awaitItems("b", "+other")
	w.wantOutcomes("a")
	w.Check(tx.Commit(t.Context()))
	w.awaitItems("a", "+k")
	w.wantNoAttemptSpent()
}

func TestClaimsCostOtherCommandsNothingAndAnOutageOfThemSpendsNoAttempt(t *testing.T) {
	w := newWorld(t)
	w.Exec(`ALTER TABLE settle.claims RENAME TO away`)
	r := w.start(fragile(claimants(nil)))
	w.add("a", "plain")
	w.awaitItems("a", "plain")
	w.add("a", "+k")
	testenv.Eventually(t, "the claim to fail", func() bool { return r.metric("settle_batch_recoveries_total") > 0 })
	w.Exec(`ALTER TABLE settle.away RENAME TO claims`)
	w.awaitItems("a", "plain", "+k")
	w.wantNoAttemptSpent()
}

func TestClaimedKeyReachesNeitherPostgreSQLNorTheLog(t *testing.T) {
	const secret = "ada@example.com"
	w := newWorld(t)
	var sent, leaked atomic.Bool
	proxy, url := w.ProxyDatabase(t)
	proxy.Intercept(func(_ testenv.Direction, chunk []byte) testenv.Action {
		sent.CompareAndSwap(false, bytes.Contains(chunk, []byte("claim email")))
		leaked.CompareAndSwap(false, bytes.Contains(chunk, []byte(secret)))
		return testenv.Pass
	})
	var log bytes.Buffer
	s := running(lists(func(ctx *handlers.Context, _ list, _ string) error { return ctx.Claim("email", secret) }))
	s.database, s.Logger = url, slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	r := w.start(s)
	w.Ask("list.add.holder", itemBody("x"))
	verdict := string(must.Get(json.Marshal(w.Ask("list.add.rival", itemBody("x")))))
	w.Check(r.Stop())
	if !strings.Contains(verdict, "already taken") || strings.Contains(verdict, "holder") || strings.Contains(verdict+log.String(), secret) {
		t.Errorf("the verdict is %s, and the log:\n%s", verdict, log.String())
	}
	equal(t, "the claim was seen, and its key", []bool{sent.Load(), leaked.Load()}, true, false)
}

func TestOneOfManyHandlersCreatesAnAggregate(t *testing.T) {
	w := newWorld(t, testenv.Partitions(4))
	for _, id := range numbers(40) {
		w.add(id, id)
	}
	for range 2 {
		var a *handlers.Aggregate[list]
		a = lists(func(ctx *handlers.Context, _ list, item string) error {
			created, err := a.Create(ctx, "new")
			if err == nil {
				created.Append(added{item})
			}
			return err
		})
		w.start(running(a))
	}
	w.Drain()
	equal(t, "items, events and rejections", []int{len(w.items("new")), w.Count("settle.events"), w.Count("settle.journal WHERE outcome = 'rejected'")}, 1, 2, 39)
}
