package lease

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"pgregory.net/rapid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestSharesAreEvenAndComplete(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		takers := make([]uuid.UUID, rapid.IntRange(1, 6).Draw(t, "takers"))
		for i := range takers {
			takers[i][0] = byte(i + 1)
		}
		slots := make([]slot, rapid.IntRange(1, 20).Draw(t, "slots"))
		for i := range slots {
			slots[i].owner = rapid.SampledFrom(append(takers, uuid.Nil)).Draw(t, "owner")
		}
		shares := func() (all []int) {
			for _, me := range takers {
				all = append(all, fairShare(me, takers, slots))
			}
			return all
		}
		first := shares()
		var balanced []slot
		for i, share := range first {
			balanced = append(balanced, slices.Repeat([]slot{{owner: takers[i]}}, share)...)
		}
		if len(balanced) != len(slots) || slices.Max(first)-slices.Min(first) > 1 {
			t.Fatalf("%d slots are shared as %v", len(slots), first)
		}
		if slots = balanced; !slices.Equal(shares(), first) {
			t.Fatalf("%v moves on to %v", first, shares())
		}
	})
}

func TestMembersShareSlotsAndHandThemOn(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	var (
		mu     sync.Mutex
		owners [7][]int // of each slot, at this moment
	)
	start := func(member int) (stop func()) {
		ctx, cancel := context.WithCancel(context.Background())
		var done sync.WaitGroup
		done.Go(func() {
			NewKeeper(env.Pool, env.Schema, Config{Role: "test", Slots: len(owners), Logger: env.Logger}).Run(ctx, func(ctx context.Context, l Lease) {
				mu.Lock()
				if owners[l.Slot] = append(owners[l.Slot], member); len(owners[l.Slot]) > 1 || l.Unclean > 0 {
					t.Errorf("%+v has the owners %v", l, owners[l.Slot])
				}
				mu.Unlock()
				<-ctx.Done()
				mu.Lock()
				owners[l.Slot] = nil
				mu.Unlock()
			})
		})
		stop = func() { cancel(); done.Wait() }
		t.Cleanup(stop)
		return stop
	}
	await := func(want ...int) {
		t.Helper()
		testenv.Eventually(t, "even shares", func() bool {
			mu.Lock()
			defer mu.Unlock()
			counts := make([]int, 3)
			for _, member := range slices.Concat(owners[:]...) {
				counts[member]++
			}
			return slices.Equal(counts, want)
		})
	}
	stopFirst := start(0)
	await(7, 0, 0)
	stopSecond := start(1)
	start(2)
	await(3, 2, 2)
	stopFirst()
	stopSecond()
	await(0, 0, 7)
}

// member joins, and returns the one slot as it then stands.
func member(t *testing.T, env *testenv.Env, ttl time.Duration) (*Keeper, slot) {
	t.Helper()
	k := NewKeeper(env.Pool, env.Schema, Config{Role: "test", Slots: 1, Logger: env.Logger})
	if err := k.join(t.Context()); err != nil {
		t.Fatal(err)
	}
	r, err := k.heartbeat(t.Context(), ttl, false, "")
	if err != nil {
		t.Fatal(err)
	}
	k.admitted = r.server
	return k, r.slots[0]
}

func take(t *testing.T, k *Keeper, s slot, want bool) Lease {
	t.Helper()
	l, won, err := k.acquire(t.Context(), s)
	if err != nil || won != want {
		t.Fatalf("won: %v, %v", won, err)
	}
	return l
}

func fence(t *testing.T, env *testenv.Env, db postgres.Querier, l Lease) errors.Code {
	b := &pgx.Batch{}
	Fence(&postgres.Calls{}, l).Queue(b, env.Schema)
	return errors.CodeOf(postgres.Classify("", db.SendBatch(t.Context(), b).Close()))
}

func begin(t *testing.T, env *testenv.Env) pgx.Tx {
	t.Helper()
	tx, err := env.Pool.Begin(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

func TestSuccessorEndsTheTransactionsOfAnExpiredOwnerOnly(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	old, s := member(t, env, time.Hour)
	held := take(t, old, s, true)
	tx := begin(t, env)
	successor, s := member(t, env, time.Hour)
	fence(t, env, tx, held)
	take(t, successor, s, false)
	if code := fence(t, env, tx, held); code != "" {
		t.Fatalf("a live owner's transaction got %s", code)
	}

	if _, err := old.heartbeat(t.Context(), 0, false, ""); err != nil {
		t.Fatal(err)
	}
	if won := take(t, successor, s, true); won.Epoch != held.Epoch+1 || won.Unclean != 1 {
		t.Fatalf("took %+v from %+v", won, held)
	}
	if err := tx.Commit(t.Context()); err == nil {
		t.Error("the old owner's transaction committed")
	}
	if code := fence(t, env, env.Pool, held); code != errors.CodeLockExpired {
		t.Errorf("the old owner got %q", code)
	}
}

func TestLeaseThatCannotBeWritten(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	k, s := member(t, env, time.Hour)
	lockRow := func() pgx.Tx {
		tx := begin(t, env)
		if _, err := tx.Exec(t.Context(), env.Schema.SQL(`SELECT FROM settle.leases FOR UPDATE`)); err != nil {
			t.Fatal(err)
		}
		return tx
	}
	tx := lockRow()
	if _, _, err := k.acquire(t.Context(), s); errors.CodeOf(err) != errors.CodeLockAcquireFailed {
		t.Fatalf("acquire: %v", err)
	}
	_ = tx.Rollback(t.Context())
	held := take(t, k, s, true)
	lockRow()
	if err := within(t.Context(), func(ctx context.Context) error { return k.release(ctx, held) }); errors.CodeOf(err) != errors.CodeLockReleaseFailed {
		t.Fatalf("release: %v", err)
	}
}

func TestAMemberThatIsNotAdmittedLeavesItsShareToTheOthers(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	var admitted atomic.Bool
	run := func(admit func(context.Context) error) *Keeper {
		k := NewKeeper(env.Pool, env.Schema, Config{Role: "test", Slots: 2, Logger: env.Logger, TTL: 2 * time.Second, Admit: admit})
		testenv.Serve(t, func(ctx context.Context) error {
			k.Run(ctx, func(ctx context.Context, _ Lease) { <-ctx.Done() })
			return nil
		})
		return k
	}
	refused := run(func(context.Context) error {
		if admitted.Load() {
			return nil
		}
		return errors.New("not yet")
	})
	env.AwaitRows(1, `settle.members`)
	env.AwaitRows(2, `settle.leases WHERE owner = $1`, run(nil).Member())
	admitted.Store(true)
	env.AwaitRows(1, `settle.leases WHERE owner = $1`, refused.Member())
}
