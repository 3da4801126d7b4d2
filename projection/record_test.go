package projection_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
)

// waitsFor is SQL for whether a session waits for an advisory lock that is named after a table.
func waitsFor(table string) string {
	return `EXISTS (SELECT FROM pg_locks WHERE classid = 'settle.` + table + `'::regclass AND NOT granted)`
}

// stall makes each statement that meets a trigger's event, such as "INSERT ON t", wait until release is called.
func (r rig) stall(event string) (reached, release func()) {
	const lock = `pg_advisory_xact_lock('settle.streams'::regclass::oid::integer, 1)`
	r.exec(`CREATE FUNCTION settle.stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM ` + lock + `; RETURN NULL; END $$;
		CREATE TRIGGER stall AFTER ` + event + ` FOR EACH ROW EXECUTE FUNCTION settle.stall()`)
	tx := r.begin(`SELECT ` + lock)
	return func() { r.await(`SELECT `+waitsFor("streams"), "(t)") }, func() { r.must(tx.Rollback(r.t.Context())) }
}

func TestASwapWaitsForTheRelaysClaim(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(totals(projection.Inline)), func(o *settle.Options) { o.Relay = false })
	r.Send("counter", "count", "a", count{N: 1, Times: 1500})
	r.Send("counter", "count", "b", count{N: 1, Times: 1500})
	stop()

	// The first commit shows only after the relay has claimed the second.
	r.exec(`CREATE TABLE settle.late AS SELECT * FROM settle.event_outbox ORDER BY id LIMIT 1;
		DELETE FROM settle.event_outbox WHERE id = (SELECT id FROM settle.late)`)
	claiming, commitClaim := r.stall(`INSERT ON settle.event_log`)
	r.start(app(totals(projection.Inline)))
	claiming()
	r.exec(`INSERT INTO settle.event_outbox OVERRIDING SYSTEM VALUE SELECT * FROM settle.late`)

	var reading atomic.Bool
	claimed := make(chan struct{})
	m := projection.Inline("totals", totalsTable)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		reading.Store(true)
		<-claimed
		addToTotals(w, e)
	})
	store, done := r.store(m), make(chan error, 1)
	go func() { done <- store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}) }()
	testenv.Eventually(t, "the swap", func() bool { return reading.Load() || r.rows(`SELECT `+waitsFor("subscriptions")) == "(t)" })
	commitClaim()
	r.await(`SELECT streams[1] FROM settle.event_log WHERE last_position = 1500`, "(counter/b)")
	close(claimed)
	r.must(testenv.Receive(t, "the rebuild", done))
	r.expectExact()
}

const cappedTotals = `CREATE TABLE totals (id text PRIMARY KEY, sum bigint NOT NULL CHECK (sum < 100), last bigint NOT NULL)`

func capped() *projection.Model {
	m := projection.Async("totals", cappedTotals)
	projection.On(m, addToTotals)
	return m
}

// holdFirst serves a model that has a dead letter for counter/a@1, and counter/a@2 behind it.
func (r rig) holdFirst(m *projection.Model) (stop func()) {
	stop = r.Serve(app(m))
	r.Send("counter", "count", "a", count{N: 100})
	r.Send("counter", "count", "a", count{N: 1})
	r.Send("counter", "count", "b", count{N: 1})
	r.Wait()
	r.expect(selectLetters, "(totals-on-counter/a,storage)")
	return stop
}

func skipEvent(r rig, store subscription.Store, version int64) error {
	id := subscription.EventID{Stream: event.ParseStreamID("counter/a"), Version: version}
	return store.Skip(r.t.Context(), "totals", []subscription.EventID{id}, "olga", "")
}

// eachOmission runs a test for both ways to leave counter/a@1 out.
func eachOmission(t *testing.T, test func(t *testing.T, r rig, omit func() error)) {
	t.Parallel()
	for _, way := range []string{"skip", "discard"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			store := r.store(capped())
			test(t, r, func() error {
				if way == "skip" {
					return skipEvent(r, store, 1)
				}
				letters := deadletter.New(deadletter.Config{Namespace: wire.Namespace(r.Namespace), Pool: store.Pool, Registry: store.Registry})
				return letters.Run(t.Context(), &deadletter.Operation{Request: deadletter.Request{Verb: deadletter.Discard, Filter: deadletter.Filter{All: true}, Actor: "olga"}})
			})
		})
	}
}

func (r rig) expectOmitted() {
	r.t.Helper()
	r.expect(`SELECT * FROM totals`, "(a,1,2) (b,1,1)")
	r.expect(`SELECT stream, version, actor FROM settle.skipped_events`, "(counter/a,1,olga)")
	r.expect(`SELECT status FROM settle.dead_letters`, "(discarded)")
}

func TestTablesThatWereBuiltAheadLeaveAnOmittedEventOut(t *testing.T) {
	eachOmission(t, func(t *testing.T, r rig, omit func() error) {
		stop := r.holdFirst(capped())
		var applied atomic.Int64
		mended := projection.Async("totals", totalsTable)
		projection.On(mended, func(w *projection.Writer, e event.Of[counted]) { applied.Add(1); addToTotals(w, e) })
		r.must(r.store(mended).BuildAhead(t.Context(), nil))
		r.must(omit())
		r.Wait()
		stop()

		// Starting again takes no privilege, and happens once.
		r.exec(fmt.Sprintf(`CREATE ROLE %[1]s_service; GRANT USAGE ON SCHEMA %[1]s, %[1]s_read, "%[1]s copy 2" TO %[1]s_service;
			GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA %[1]s, %[1]s_read, "%[1]s copy 2" TO %[1]s_service`, r.Namespace))
		stop = r.Serve(app(mended), func(o *settle.Options) {
			o.DatabaseURL, o.SkipMigrate = o.DatabaseURL+"&role="+r.Namespace+"_service", true
		})
		r.await(selectCopies, "(1,f) (2,t)")
		r.expectOmitted()
		if got := applied.Load(); got != 3+2 {
			t.Errorf("the new tables were given %d events, want 3 and then 2", got)
		}

		// The old tables never applied the event, so a rollback keeps their rows.
		stop()
		r.exec(`UPDATE "` + r.Namespace + ` copy 1".totals SET last = 7`)
		r.Serve(app(capped()))
		r.await(`SELECT * FROM totals`, "(a,1,7) (b,1,7)")
	})
}

func TestTablesThatStartAgainHaveTheirDeclaredRows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.holdFirst(capped())()
	seeded := projection.Async("totals", totalsTable+`; INSERT INTO totals VALUES ('b', 10, 0)`)
	projection.On(seeded, addToTotals)
	store := r.store(seeded)
	r.must(store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{Progress: func(p subscription.Progress) {
		if p.Done > 0 {
			r.must(skipEvent(r, store, 1))
		}
	}}))
	r.expect(`SELECT * FROM totals`, "(a,1,2) (b,11,1)")
}

func TestARebuildLeavesOutWhatWasOmittedDuringAPause(t *testing.T) {
	eachOmission(t, func(t *testing.T, r rig, omit func() error) {
		var mended atomic.Bool
		m := totalsFailingAt100(&mended)
		r.holdFirst(m)() // a model that no replica runs takes no turn, like a paused one
		mended.Store(true)
		r.must(omit())
		r.must(r.rebuild(m))
		r.expectOmitted()
	})
}

func TestAnOmissionCannotSlipIntoASwap(t *testing.T) {
	eachOmission(t, func(t *testing.T, r rig, omit func() error) {
		r.holdFirst(capped())()
		omitting, commitOmission := r.stall(`UPDATE ON settle.held_events`)
		store := r.store(totals(projection.Async))
		var both sync.WaitGroup
		var omitted, rebuilt error
		both.Go(func() { omitted = omit() })
		omitting()
		both.Go(func() { rebuilt = store.Rebuild(t.Context(), "totals", subscription.RebuildOptions{}) })
		r.await(`SELECT count(*) > 1 FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted AND query LIKE '%`+r.Namespace+`%'`, "(t)")
		commitOmission()
		both.Wait()
		r.must(omitted)
		r.must(rebuilt)
		r.expectOmitted()
	})
}

func TestAnEventThatIsBeingAppliedCannotBeSkipped(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.holdFirst(capped())()
	store := r.store(capped())
	r.must(skipEvent(r, store, 1))
	applying, commitTurn := r.stall(`INSERT ON totals`)
	worked, skipped := make(chan error, 1), make(chan error, 1)
	go func() { worked <- r.work(capped()) }()
	applying()
	go func() { skipped <- skipEvent(r, store, 2) }()
	testenv.Eventually(t, "the skip to end or wait", func() bool {
		return len(skipped) > 0 || r.rows(`SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid' AND query LIKE '%`+r.Namespace+`%'`) != ""
	})
	commitTurn()
	r.must(testenv.Receive(t, "the turn", worked))
	expectError(t, testenv.Receive(t, "the skip", skipped), "is not held")
	r.expectOmitted()
}

func TestARollbackLeavesOutWhatTheNewTablesSkipped(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		stop := r.Serve(app(users(kind, looseUsers)))
		r.must(r.claim("ann", "x"))
		r.must(r.claim("bob", "x"))
		r.Wait()
		stop()
		store := r.store(users(kind, uniqueUsers))
		expectError(t, store.BuildAhead(t.Context(), nil), `"counter/bob@1"`)
		r.must(store.Skip(t.Context(), "users", []subscription.EventID{{Stream: event.ParseStreamID("counter/bob"), Version: 1}}, "olga", ""))
		r.must(store.Rebuild(t.Context(), "users", subscription.RebuildOptions{}))
		r.Serve(app(users(kind, looseUsers)))
		r.await(`SELECT id FROM settle.model_copies WHERE live`, "(1)")
		r.expect(`SELECT * FROM users`, "(ann,x)")
	})
}
