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
		r.expect(`SELECT count(*) FROM pg_namespace WHERE starts_with(nspname, '`+r.Namespace+` copy')`, "(1)")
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
	firstPage := func(build string, options subscription.RebuildOptions) (done int64) {
		store.Build = build
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		options.Progress = func(p subscription.Progress) {
			done = p.Done
			if done > 0 {
				cancel()
			}
		}
		if err := store.Rebuild(ctx, "totals", options); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v, want an interruption", err)
		}
		return done
	}
	got := fmt.Sprint(
		firstPage("one", subscription.RebuildOptions{}), firstPage("one", subscription.RebuildOptions{}),
		firstPage("one", subscription.RebuildOptions{Restart: true}), firstPage("another", subscription.RebuildOptions{}))
	if want := "2000 4000 2000 2000"; got != want {
		t.Errorf("the first pages ended at %s, want %s", got, want)
	}
	r.Send("counter", "count", "a", count{N: 9})
	r.expectExact()
	r.exec(`DELETE FROM totals`)
	r.must(store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}))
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

	// More of them than one swap applies.
	r.Send("counter", "count", "b", count{N: 1, Times: 5001})
	r.must(r.rebuild(totals(projection.Inline)))
	r.expect(`SELECT * FROM totals`, "(a,23,5) (b,5001,5001)")
	r.Serve(app(totals(projection.Inline)))
	r.expectExact()
}

func TestAFailedRebuildLeavesTheLiveTablesAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	r.Send("counter", "count", "a", count{N: 1, Times: 50})
	r.Wait()
	for text, mistake := range map[string]string{
		`"counter/a@37"`:                       `SELECT 1 / ($1::bigint - 37)`,
		"writes to " + r.Namespace + ".outbox": r.sql(`SELECT settle.enqueue('news', $1::bigint::text::bytea)`),
		"_read.totals, so it cannot":           `UPDATE ` + r.Namespace + `_read.totals SET sum = $1`,
		`"nowhere" does not exist`:             `DELETE FROM nowhere WHERE id = $1`,
	} {
		m := projection.Inline("totals", totalsTable)
		projection.On(m, func(w *projection.Writer, e event.Of[counted]) { w.Exec(mistake, e.Version) })
		store := r.store(m)
		store.Build = text // or the next rebuild would go on with these tables
		expectError(t, store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}), text)
		r.expect(`SELECT problem IS NOT NULL FROM settle.model_copies WHERE NOT live`, "(t)")
		r.expectExact()
	}

	r.exec(`CREATE VIEW ` + r.Namespace + `_read.report AS SELECT * FROM totals`)
	expectError(t, r.rebuild(totals(projection.Inline)), "view", "report")
	r.exec(`DROP VIEW report`)
	r.must(r.rebuild(totals(projection.Inline)))
	r.expect(`SELECT problem IS NOT NULL FROM settle.model_copies`, "(f)")
	r.expectExact()
}

func TestARebuildOutwaitsSlowCommits(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))()
	store := r.store(totals(projection.Inline))
	commit, err := store.Pool.Begin(t.Context())
	r.must(err)
	defer func() { _ = commit.Rollback(context.Background()) }()
	_, err = commit.Exec(t.Context(), r.sql(`SELECT FROM settle.pass_gate(NULL)`))
	r.must(err)

	done := make(chan error, 1)
	go func() { done <- store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}) }()
	r.await(`SELECT count(*) FROM pg_locks WHERE classid = 'settle.subscriptions'::regclass AND waitstart < now() - interval '700ms'`, "(1)")
	r.must(commit.Rollback(t.Context()))
	r.must(testenv.Receive(t, "the rebuild", done))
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
