package projection_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

func (r rig) rebuild(m *projection.Model) error {
	return r.store(m).Rebuild(r.t.Context(), "totals", subscription.RebuildOptions{})
}

func TestRebuildsRaceWithCommandsAndEachOther(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		r.Serve(app(totals(kind)))
		r.Serve(app(totals(kind)))
		store := r.store(totals(kind))
		for range 3 {
			more, stop := r.flow()
			more()
			r.exec(`UPDATE totals SET sum = sum + 1000`)
			var rebuilds errgroup.Group
			for range 2 {
				rebuilds.Go(func() error { return store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}) })
			}
			r.must(rebuilds.Wait())
			more()
			stop()
			r.expectExact()
		}
		r.expect(`SELECT nspname FROM pg_namespace WHERE nspname LIKE '`+r.Namespace+` rebuild%'`, "")
	})
}

func TestAnInterruptedRebuildGoesOnWhereItStopped(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	r.Send("counter", "count", "a", count{N: 1, Times: 4500})
	r.Send("counter", "count", "large", count{N: 2, Note: strings.Repeat("x", 100_000)})
	r.Wait()
	store := r.store(totals(projection.Inline))
	firstPage := func(options subscription.RebuildOptions) (done int64) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		options.Progress = func(p subscription.Progress) { done = p.Done; cancel() }
		if err := store.Rebuild(ctx, "totals", options); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v, want an interruption", err)
		}
		return done
	}
	got := fmt.Sprint(
		firstPage(subscription.RebuildOptions{}), firstPage(subscription.RebuildOptions{}),
		firstPage(subscription.RebuildOptions{Restart: true}), firstPage(subscription.RebuildOptions{Build: "another"}))
	if want := "2000 4000 2000 2000"; got != want {
		t.Errorf("the first pages ended at %s, want %s", got, want)
	}
	r.Send("counter", "count", "a", count{N: 9})
	r.expectExact()
	r.exec(`DELETE FROM totals`)
	r.must(store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{Build: "another"}))
	r.expectExact()
}

func TestAnInlineRebuildCoversEventsThatAwaitTheRelay(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(totals(projection.Inline)))
	r.Send("counter", "count", "a", count{N: 1, Times: 3})
	r.Wait()
	stop()
	r.Serve(app(totals(projection.Inline)), func(o *settle.Options) { o.Relay = false })
	r.Send("counter", "count", "a", count{N: 10, Times: 2})
	r.exec(`DELETE FROM totals`)
	r.must(r.rebuild(totals(projection.Inline)))
	r.expect(`SELECT * FROM totals`, "(a,23,5)")

	// Too many of them to apply while commands wait: the rebuild waits for a relay.
	r.Send("counter", "count", "b", count{N: 1, Times: 5001})
	var waited atomic.Bool
	done, store := make(chan error, 1), r.store(totals(projection.Inline))
	go func() {
		done <- store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{Progress: func(p subscription.Progress) {
			waited.CompareAndSwap(false, p.Waiting != nil && strings.Contains(p.Waiting.Error(), "relay"))
		}})
	}()
	testenv.Eventually(t, "the rebuild to wait", waited.Load)
	r.Serve(app(totals(projection.Inline)))
	r.must(testenv.Receive(t, "the rebuild", done))
	r.expectExact()
}

// The event is decided for the old tables, and committed after the swap.
func TestADeliveryThatARebuildOvertakesDoesNothing(t *testing.T) {
	t.Parallel()
	entered, release := make(chan struct{}, 10), make(chan struct{})
	slow := projection.Async("totals", totalsTable)
	projection.On(slow, func(w *projection.Writer, e event.Of[counted]) {
		entered <- struct{}{}
		<-release
		addToTotals(w, e)
	})
	r := newRig(t)
	r.Serve(app(slow))
	r.Send("counter", "count", "a", count{N: 1, Times: 2})
	testenv.Receive(t, "the delivery", entered)
	r.must(r.rebuild(totals(projection.Async)))
	close(release)
	r.Send("counter", "count", "a", count{N: 5})
	r.expectExact()
}

func TestAFailedRebuildLeavesTheLiveTablesAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	r.Send("counter", "count", "a", count{N: 1, Times: 50})
	r.Wait()
	for text, mistake := range map[string]string{
		`event 37 of "counter/a"`:              `SELECT 1 / ($1::bigint - 37)`,
		"writes to " + r.Namespace + ".outbox": r.sql(`SELECT settle.enqueue('news', $1::bigint::text::bytea)`),
		"_read.totals, so it cannot":           `UPDATE ` + r.Namespace + `_read.totals SET sum = $1`,
		`"nowhere" does not exist`:             `DELETE FROM nowhere WHERE id = $1`,
	} {
		m := projection.Inline("totals", totalsTable)
		projection.On(m, func(w *projection.Writer, e event.Of[counted]) { w.Exec(mistake, e.Version) })
		expectError(t, r.rebuild(m), text)
		r.expect(`SELECT problem IS NOT NULL FROM settle.subscriptions`, "(t)")
		r.expectExact()
	}

	r.exec(`CREATE VIEW ` + r.Namespace + `_read.report AS SELECT * FROM totals`)
	expectError(t, r.rebuild(totals(projection.Inline)), "view", "report")
	r.exec(`DROP VIEW report`)
	r.must(r.rebuild(totals(projection.Inline)))
	r.expect(`SELECT problem IS NOT NULL FROM settle.subscriptions`, "(f)")
	r.expectExact()
}

func TestARebuildKeepsAccessAndWaitsForReaders(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	r.exec(strings.ReplaceAll(`CREATE ROLE @reader; CREATE ROLE @owner; GRANT SELECT ON totals TO @reader;
		ALTER TABLE totals OWNER TO @owner, ENABLE ROW LEVEL SECURITY`, "@", r.Namespace))
	const selectAccess = `SELECT relowner, relacl, relrowsecurity FROM pg_class WHERE oid = 'totals'::regclass`
	access := r.rows(selectAccess)
	reader, err := r.Pool.Begin(t.Context())
	r.must(err)
	defer func() { _ = reader.Rollback(context.Background()) }()
	_, err = reader.Exec(t.Context(), `SELECT FROM totals`)
	r.must(err)

	var waited atomic.Bool
	done, store := make(chan error, 1), r.store(totals(projection.Inline))
	go func() {
		done <- store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{Progress: func(p subscription.Progress) {
			waited.CompareAndSwap(false, p.Waiting != nil)
		}})
	}()
	testenv.Eventually(t, "the swap to give way", waited.Load)
	r.Send("counter", "count", "a", count{N: 1})
	r.must(reader.Rollback(t.Context()))
	r.must(testenv.Receive(t, "the rebuild", done))
	r.expect(selectAccess, access)
	r.expectExact()
}

func TestRollouts(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		changed := kind("totals", strings.Replace(totalsTable, "last bigint", "latest bigint, last bigint", 1))
		projection.On(changed, func(w *projection.Writer, e event.Of[counted]) {
			addToTotals(w, e)
			w.Row("totals", e.AggregateID).Set("latest", e.Data.N)
		})
		r := newRig(t)
		stopOld := r.Serve(app())
		for _, step := range []struct {
			name string
			app  *settle.App
		}{{"added", app(totals(kind))}, {"changed", app(changed)}, {"rolled back", app(totals(kind))}} {
			t.Log(step.name)
			more, stop := r.flow()
			more()
			stopNew := r.Serve(step.app)
			r.await(`SELECT count(DISTINCT owner) FROM settle.leases WHERE role = 'consumer'`, "(2)")
			more()
			if step.name == "changed" && !errors.Is(r.rebuild(changed), subscription.ErrRollout) {
				t.Error("a rebuild did not wait for the old replica")
			}
			stopOld()
			more()
			stop()
			r.expectExact()
			stopOld = stopNew
		}
	})
}

func TestABuildWithoutAnInlineModelLeavesItToBeRebuilt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, app := range []*settle.App{app(totals(projection.Inline)), app()} {
		stop := r.Serve(app)
		r.Send("counter", "count", "a", count{N: 1})
		stop()
	}
	r.expect(`SELECT sum, stale FROM totals, settle.subscriptions`, "(1,t)")
	stop := r.Serve(app(totals(projection.Inline)))
	r.expectExact()

	store := r.store()
	_, err := store.Drop(t.Context(), "totals")
	expectError(t, err, "running replica")
	stop()
	_, err = store.Drop(t.Context(), "totals")
	r.must(err)
	r.expect(`SELECT to_regclass('totals') IS NULL, (SELECT count(*) FROM settle.subscriptions)`, "(t,0)")
}

func TestAModelChangesItsKindAndVersion(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for i, m := range []*projection.Model{totals(projection.Inline), totals(projection.Async), totals(projection.Inline), totals(projection.Inline).Version(2)} {
		stop := r.Serve(app(m))
		r.Send("counter", "count", "a", count{N: 1})
		r.expectExact()
		r.expect(`SELECT generation FROM settle.subscriptions`, fmt.Sprintf("(%d)", i+1))
		stop()
	}
}
