package replay

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// trade decides count ledger commands over some accounts. Tick may move the clock.
func (r *rig) trade(random *rand.Rand, accounts, count int, tick func()) {
	account := func() string { return fmt.Sprint("a", random.IntN(accounts)) }
	for i := range count {
		switch tick(); {
		case i < accounts:
			r.decide(fmt.Sprint("account/a", i), "open", `{"owner":"o"}`)
		case i%3 == 0:
			r.decide("account/"+account(), "deposit", `{"amount":100}`)
		case i%3 == 1:
			r.decide("account/"+account(), "transfer", fmt.Sprintf(`{"to":%q,"amount":%d}`, account(), 1+random.IntN(90)))
		default:
			r.decide("account/"+account(), "withdraw", fmt.Sprintf(`{"amount":%d}`, 1+random.IntN(90)))
		}
	}
}

func seeded(t testing.TB) *rand.Rand {
	seed := rand.Uint64()
	t.Logf("seed %d", seed)
	return rand.New(rand.NewPCG(seed, 0))
}

func allMatch(t *testing.T, report *Report, want int) {
	t.Helper()
	seen := map[int64]bool{}
	for _, r := range report.Results {
		if seen[r.Seq] = true; r.Status != ExactMatch {
			t.Fatalf("%s: %s %q", r.Title(), r.Status, r.Lines())
		}
	}
	if report.Total != want || len(seen) != want {
		t.Fatalf("got %d results for %d decisions, want %d", report.Total, len(seen), want)
	}
}

func TestEachDecisionIsReplayedOnceWhateverTheClocksDid(t *testing.T) {
	t.Parallel()
	r, random := newRig(t, ledger.Aggregate()), seeded(t)
	r.trade(random, 3, 1500, func() {
		switch random.IntN(300) {
		case 0:
			r.now = r.now.Add(1000 * time.Hour)
		case 1, 2, 3:
			r.now = r.now.Add(-70 * time.Millisecond)
		}
		if r.sent > 600 && r.sent < 800 { // more than a page at one instant
			r.now = r.now.Add(-time.Millisecond)
		}
	})
	stored := r.entries
	source := r.source()
	source.pageSize = 50
	for _, s := range []Selection{
		{},
		{Aggregate: "account"},
		{Aggregate: "acc"},
		{Aggregate: "account", AggregateID: "a1"},
		{Command: "transfer"},
		{CommandID: "c1400"},
		{Since: stored[700].Time},
		{Since: stored[1].Time, Until: stored[1].Time.Add(time.Second)},
	} {
		want := 0
		for _, e := range stored {
			if s.matches(e) {
				want++
			}
		}
		allMatch(t, collect(t, r.registry, "v1", Options{}, source, s), want)
	}
	allMatch(t, collect(t, r.registry, "v1", Options{CacheBytes: 1}, source, Selection{Command: "transfer", Until: stored[100].Time}),
		collect(t, r.registry, "v1", Options{}, source, Selection{Command: "transfer", Until: stored[100].Time}).Total)
}

// A meter counts what a run reads of a source's events.
type meter struct {
	Source
	reads, count int
}

func (m *meter) events(ctx context.Context, ranges []eventsql.Range) ([][]event.Record, bool, error) {
	found, truncated, err := m.Source.events(ctx, ranges)
	m.reads++
	for _, events := range found {
		m.count += len(events)
	}
	return found, truncated, err
}

func TestHistoryIsFoldedAsItGoes(t *testing.T) {
	t.Parallel()
	const commands = 6000
	r, random := newRig(t, ledger.Aggregate()), seeded(t)
	r.trade(random, 2, commands, func() {
		if r.sent%10 == 9 { // replicas whose clocks disagree
			r.now = r.now.Add(time.Duration(r.sent/10%2*30-15) * time.Millisecond)
		}
	})
	events, last := len(r.events), r.entries[commands-1]
	source := r.source()
	source.pageSize = 500

	m := &meter{Source: source}
	allMatch(t, collect(t, r.registry, "v1", Options{}, m, Selection{}), commands)
	if m.count > 3*events || m.reads > 100 {
		t.Errorf("read %d events in %d statements, and there are %d", m.count, m.reads, events)
	}
	allMatch(t, collect(t, r.registry, "v1", Options{}, source, Selection{CommandID: last.CommandID}), 1)
}

func TestLargeRowsAreReadInBoundedPages(t *testing.T) {
	t.Parallel()
	const size, count = 400 << 10, 50
	r := newRig(t, tallies(func(_ *handlers.Context, _ tally, c note) (handlers.Events, error) { return notes("%q", c.Text), nil }))
	for i := range count {
		r.decide(fmt.Sprint("tally/", i%2), "note", `{"text":"`+strings.Repeat("x", size)+`"}`)
	}
	source := r.source()
	err := source.decisions(t.Context(), Selection{}, must.Get(source.measure(t.Context(), Selection{})), func(page []journal.Entry) error {
		if (len(page)-1)*size > pageBytes {
			t.Errorf("a page has %d decisions", len(page))
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	if found, truncated, err := source.events(t.Context(), []eventsql.Range{{Stream: event.ParseStreamID("tally/0"), Through: count}}); !truncated || len(found[0]) == count/2 {
		t.Errorf("got %d events: %v", len(found[0]), err)
	}
	allMatch(t, r.replay("v1", Options{}), count)
}

func TestCacheStaysWithinItsLimit(t *testing.T) {
	t.Parallel()
	registry := registryOf(t, noting("1"))
	c := &newHistory(registry, nil, 10_000).cache
	for i := range 1000 {
		f := c.get(event.StreamID{Aggregate: "tally", ID: fmt.Sprint(i)})
		f.latest = registry.Empty(f.stream)
		c.reweigh(f)
	}
	if c.weight > c.limit || len(c.folds) > 10_000/foldOverhead || c.folds[event.ParseStreamID("tally/999")] == nil {
		t.Errorf("%d streams weigh %d", len(c.folds), c.weight)
	}
}

func TestBrokenHistoryFailsOnlyWhatRestsOnIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	for _, id := range []string{"gap", "gap", "gap", "odd", "odd", "odd", "fine", "fine"} {
		r.decide("tally/"+id, "note", ``)
	}
	r.exec(`DELETE FROM settle.events WHERE stream = 'tally/gap' AND version = 2;
		UPDATE settle.events SET type = 'unknown' WHERE stream = 'tally/odd' AND version = 1`)
	const broken = "replay_failed [unreadable_history]"
	expect(t, r.replay("v2", Options{}), exactMatch, broken, broken, "mismatch [other_build]", broken, broken, exactMatch, exactMatch)
}

func TestSnapshotsAreNotTrusted(t *testing.T) {
	t.Parallel()
	r := newRig(t, ledger.Aggregate())
	r.decide("account/a", "open", `{"owner":"A"}`)
	r.decide("account/a", "deposit", `{"amount":1}`)
	r.exec(`INSERT INTO settle.snapshots VALUES ('account/a', 1, '` + r.registry.Shape("account") + `', '{"balance":1000}')`)
	expect(t, collect(t, r.registry, "v1", Options{}, r.source(), Selection{CommandID: "c2"}), exactMatch)
}

func TestDecisionsAddedMeanwhileAreLeftOut(t *testing.T) {
	t.Parallel()
	r := newRig(t, ledger.Aggregate())
	began := r.now
	r.trade(seeded(t), 3, 200, func() {})
	source := r.source()
	source.pageSize = 10
	summary := must.Get(must.Get(New(r.registry, "v1", Options{})).Run(t.Context(), source, Selection{}, Observer{Start: func(int) {
		r.now = began // even from a replica whose clock is behind
		for range 50 {
			r.decide("account/a1", "deposit", `{"amount":1}`)
		}
		r.source()
	}}))
	if summary.Totals != (Totals{Total: 200, ExactMatch: 200}) {
		t.Errorf("got %+v", summary.Totals)
	}
}

// A pooler in transaction mode allows no session state, and with some no named statements.
func TestAReadOnlyRoleWithNoSessionState(t *testing.T) {
	t.Parallel()
	r := newRig(t, ledger.Aggregate())
	r.trade(seeded(t), 3, 100, func() {})
	role := "reader_" + r.Schema.Name()
	r.exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD 'p'; GRANT USAGE ON SCHEMA %[2]s TO %[1]s;
		GRANT SELECT ON settle.journal, settle.events TO %[1]s`, role, r.Schema.Name()))
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeExec, pgx.QueryExecModeCacheDescribe} {
		config := must.Get(pgxpool.ParseConfig(r.DatabaseURL))
		config.ConnConfig.User, config.ConnConfig.Password, config.ConnConfig.DefaultQueryExecMode = role, "p", mode
		var leaks atomic.Int64
		config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			var n int64
			err := conn.QueryRow(ctx, `SELECT (SELECT count(*) FROM pg_settings WHERE source = 'session') + (SELECT count(*) FROM pg_cursors WHERE name <> '')`).Scan(&n)
			leaks.Add(n)
			return true, err
		}
		pool := must.Get(pgxpool.NewWithConfig(t.Context(), config))
		t.Cleanup(pool.Close)
		allMatch(t, collect(t, r.registry, "v1", Options{}, NewDatabase(pool, r.Schema), Selection{Since: time.Unix(0, 0)}), 100)
		if leaks.Load() > 0 {
			t.Error("a setting or a cursor outlived its transaction")
		}
	}
}

func TestACutConnectionCostsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, ledger.Aggregate())
	r.trade(seeded(t), 3, 300, func() {})
	r.source()
	proxy, address := r.ProxyDatabase(t)
	var cutJournal, cutEvents atomic.Bool
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		has := func(text string) bool { return direction == testenv.ToClient && strings.Contains(string(chunk), text) }
		if has("transfer") && !cutJournal.Swap(true) || has("withdrawn") && !cutEvents.Swap(true) {
			return testenv.CutBefore
		}
		return testenv.Pass
	})
	pool := must.Get(pgxpool.New(t.Context(), address))
	defer pool.Close()
	allMatch(t, collect(t, r.registry, "v1", Options{}, NewDatabase(pool, r.Schema), Selection{}), 300)
	if !cutJournal.Load() || !cutEvents.Load() {
		t.Error("the connection was not cut")
	}
}

func TestCollectKeepsFindingsFirst(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	for range 5 {
		r.decide("tally/a", "note", ``)
	}
	r.exec(`UPDATE settle.events SET data = '{}' WHERE version = 5`)
	report := must.Get(must.Get(New(r.registry, "v2", Options{})).Collect(t.Context(), r.source(), Selection{}, 2))
	expect(t, report, exactMatch, "mismatch [other_build]")
	if !report.Truncated || report.Total != 5 {
		t.Errorf("got %+v", report)
	}
}

func BenchmarkReplay(b *testing.B) {
	const commands = 50_000
	r := newRig(b, ledger.Aggregate())
	r.trade(rand.New(rand.NewPCG(1, 0)), 5000, commands, func() {})
	source, replayer := r.source(), must.Get(New(r.registry, "v1", Options{}))
	b.ReportAllocs()
	for b.Loop() {
		if s := must.Get(replayer.Run(b.Context(), source, Selection{}, Observer{})); s.ExactMatch != commands {
			b.Fatalf("got %+v", s.Totals)
		}
	}
	b.ReportMetric(commands*float64(b.N)/b.Elapsed().Seconds(), "decisions/s")
}
