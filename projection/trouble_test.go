package projection_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

// work does what a replica with the model m does in the background, once.
func (r rig) work(m *projection.Model) error {
	store := r.store(m)
	survey, err := store.Survey(r.t.Context())
	r.must(err)
	return survey.Work(r.t.Context(), store.Models()[0], false, nil)
}

// probe starts a replica, and returns a function that waits until its readiness probe says a text. "<nil>" is ready.
func (r rig) probe(app *settle.App) (await func(text string)) {
	options := settle.Options{Namespace: r.Namespace, DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Build: "next", Partitions: 3}
	new(logBook).attach(&options)
	service, err := settle.New(app, options)
	r.must(err)
	done := make(chan error)
	go func() { done <- service.Run(r.t.Context()) }()
	r.t.Cleanup(func() { r.must(<-done) })
	return func(text string) {
		r.t.Helper()
		testenv.Eventually(r.t, "the probe to say "+text, func() bool { return strings.Contains(fmt.Sprint(service.Ready()), text) })
	}
}

// begin runs a statement in a transaction that stays open.
func (r rig) begin(statement string) pgx.Tx {
	tx, err := r.store().Pool.Begin(r.t.Context())
	r.must(err)
	r.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(r.t.Context(), r.sql(statement))
	r.must(err)
	return tx
}

func TestAnEventOfANewerBuildIsNotOvertaken(t *testing.T) {
	t.Parallel()
	latest := func() *projection.Model {
		m := projection.Async("latest", `CREATE TABLE latest (id bigint PRIMARY KEY, n bigint)`)
		projection.On(m, func(w *projection.Writer, e event.Of[counted]) { w.Row("latest", 1).Set("n", e.Data.N) })
		return m
	}
	r := newRig(t)
	r.Serve(app(latest()))()
	r.Serve(app())
	for i, id := range []string{"a", "b", "c", "d", "e"} {
		r.Send("counter", "count", id, count{N: int64(i + 1)})
	}
	r.await(`SELECT max(last_position) FROM settle.event_log`, "(5)")
	r.exec(`UPDATE settle.events SET schema_version = 2 WHERE stream = 'counter/b';
		UPDATE settle.events SET data = '{"n":"four"}' WHERE stream = 'counter/d';
		INSERT INTO settle.event_shapes VALUES ('counter', 'counted', 1, '{"type":"object","fields":{"n":{"type":"string"}}}', '', 'counter/d', 1, now())`)
	expectError(t, r.work(latest()), `"counter/b@1"`)
	r.expect(`SELECT n FROM latest`, "(1)")

	r.exec(`UPDATE settle.events SET schema_version = 1 WHERE stream = 'counter/b'`) // as a build that knows it sees it
	expectError(t, r.work(latest()), `"counter/d@1"`)
	r.expect(`SELECT n FROM latest`, "(3)")

	// No such build comes back.
	skipped := subscription.EventID{Stream: event.ParseStreamID("counter/d"), Version: 1}
	r.must(r.store(latest()).Skip(t.Context(), "latest", []subscription.EventID{skipped}, "olga", "rolled back"))
	r.must(r.work(latest()))
	r.expect(`SELECT n, problem, (SELECT count(*) FROM settle.held_events) FROM latest, settle.model_copies`, "(5,,0)")
}

func TestAReaderCannotUseTheOwnersFunctions(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))()
	r.exec(strings.ReplaceAll(`CREATE ROLE @_check; GRANT USAGE ON SCHEMA @ TO @_check; GRANT SELECT ON ALL TABLES IN SCHEMA @ TO @_check`, "@", r.Namespace))
	r.expect(`SELECT proname FROM pg_proc WHERE prosecdef AND pronamespace = '`+r.Namespace+`'::regnamespace`, "(carry_over) (drop_copy) (empty_copy) (move_copy)")
	for _, call := range []string{"carry_over(1)", "move_copy(1, false)", "drop_copy(1)", "empty_copy(1)"} {
		tx := r.begin(`SET LOCAL ROLE ` + r.Namespace + `_check`)
		_, err := tx.Exec(t.Context(), r.sql(`SELECT settle.`+call))
		expectError(t, err, "42501")
		r.must(tx.Rollback(t.Context()))
	}
}

func TestARebuildKeepsACommandsEventsTogether(t *testing.T) {
	t.Parallel()
	type seated struct{ Seat string }
	type swap struct{ Mine, Theirs string }
	guest := handlers.NewAggregate[struct{}]("guest")
	handlers.On[struct{}, seated](guest, "seated", nil)
	handlers.CreateOrHandle(guest, "swap", func(ctx *handlers.Context, _ struct{}, c swap) (handlers.Events, error) {
		other, err := guest.LoadOrCreate(ctx, "bob")
		if err != nil {
			return nil, err
		}
		other.Append(seated{c.Theirs})
		return handlers.Events{seated{c.Mine}}, nil
	})
	m := projection.Inline("seats", `CREATE TABLE seats (id text PRIMARY KEY, seat text UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	projection.On(m, func(w *projection.Writer, e event.Of[seated]) { w.Row("seats", e.AggregateID).Set("seat", e.Data.Seat) })
	r := newRig(t)
	r.Serve(app(guest, m))
	r.Send("guest", "swap", "ann", swap{Mine: "1", Theirs: "2"})
	r.Send("counter", "count", "a", count{Times: 1997})
	r.Send("guest", "swap", "ann", swap{Mine: "2", Theirs: "1"}) // a page ends between its events
	r.Wait()
	r.must(r.store(guest, m).Rebuild(t.Context(), "seats", subscription.RebuildOptions{}))
	r.expect(`SELECT * FROM seats`, "(ann,2) (bob,1)")
}

func TestABuildEndsAlthoughEventsKeepComing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	turns := 0
	r.must(r.store(totals(projection.Inline).Version(2)).BuildAhead(t.Context(), func(subscription.Progress) {
		turns++
		require.Less(t, turns, 10)
		r.Send("counter", "count", "a", count{N: 1})
		r.await(`SELECT max(last_position) FROM settle.event_log`, fmt.Sprintf("(%d)", turns))
	}))
}

func TestAnInternalErrorHoldsOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	m := projection.Async("totals", totalsTable)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		if e.Data.Note != "" {
			w.Exec(`DO $$ BEGIN RAISE SQLSTATE '` + e.Data.Note + `'; END $$`)
		}
		addToTotals(w, e)
	})
	r := newRig(t)
	r.Serve(app(m))()
	r.Serve(app())
	for _, state := range []string{"XX000", "55000", ""} {
		r.Send("counter", "count", "a"+state, count{N: 1, Note: state})
	}
	r.await(`SELECT max(last_position) FROM settle.event_log`, "(3)")
	r.must(r.work(m))
	r.expect(`SELECT id FROM totals`, "(a)")
	r.expect(selectLetters, "(totals-on-counter/a55000,storage) (totals-on-counter/aXX000,storage)")
}

func TestAMissingTableIsNoEventsFault(t *testing.T) {
	t.Parallel()
	bySQL := projection.Async("totals", totalsTable)
	projection.On(bySQL, func(w *projection.Writer, e event.Of[counted]) {
		w.Exec(`INSERT INTO totals VALUES ($1, $2, $3)`, e.AggregateID, e.Data.N, e.Version)
	})
	for _, m := range []*projection.Model{totals(projection.Async), bySQL} {
		r := newRig(t)
		r.Serve(app(m))()
		r.Serve(app())
		r.exec(`ALTER TABLE totals RENAME TO away`)
		r.Send("counter", "count", "a", count{N: 1})
		r.await(`SELECT max(last_position) FROM settle.event_log`, "(1)")
		expectError(t, r.work(m), "does not exist")
		r.expect(`SELECT position, problem LIKE '%does not exist%' FROM settle.model_copies`, "(0,t)")
		r.exec(`ALTER TABLE away RENAME TO totals`)
		r.must(r.work(m))
		r.expect(`SELECT * FROM totals`, "(a,1,1)")
		r.expect(selectLetters, "")
	}
}

func TestAnotherAggregatesDeadLetterStopsNoErasure(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Async)))
	r.Send("counter", "count", "broken", count{N: -1})
	r.Send("counter", "count", "ann", count{N: 7})
	r.Wait()
	r.exec(`UPDATE settle.events SET data = '{"n":0}' WHERE stream = 'counter/ann'`)
	r.must(r.store(totals(projection.Async)).Renew(t.Context(), []string{"counter.counted"}, nil))
	r.expect(`SELECT * FROM totals`, "(ann,0,1)")
	r.await(selectLetters, "(totals-on-counter/broken,storage)")
}

func TestAStandbyIsReadyOnlyWhileItCouldTakeOver(t *testing.T) {
	t.Parallel()
	for name, obstruct := range map[string]func(rig) (tx pgx.Tx, complaint string){
		"its tables are far behind": func(r rig) (pgx.Tx, string) {
			tx := r.begin(`SELECT FROM settle.model_copies WHERE NOT live FOR NO KEY UPDATE`)
			r.Send("counter", "count", "a", count{Times: 2500})
			return tx, "catching up"
		},
		"a report reads the live tables": func(r rig) (pgx.Tx, string) {
			tx := r.begin(`SELECT FROM ` + r.Namespace + `_read.totals`)
			return tx, fmt.Sprint("process ", tx.Conn().PgConn().PID())
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.Serve(app(totals(projection.Inline)))
			await := r.probe(app(totals(projection.Inline).Version(2)))
			await("<nil>")
			tx, complaint := obstruct(r)
			await(complaint)
			r.must(tx.Rollback(t.Context()))
			await("<nil>")
		})
	}
}

func TestNoAdditionIsDroppedSilently(t *testing.T) {
	t.Parallel()
	renamed := projection.Inline("users", `CREATE TABLE people (id text PRIMARY KEY)`)
	projection.On(renamed, func(w *projection.Writer, e event.Of[counted]) { w.Row("people", e.AggregateID) })
	const tables = `CREATE TABLE users (id text PRIMARY KEY, email text)`
	changed := users(projection.Inline, tables).Version(2)
	r := newRig(t)
	r.Serve(app(users(projection.Inline, tables)))()
	for _, c := range []struct {
		next            *projection.Model
		add, drop, want string
	}{
		{renamed, `CREATE INDEX by_hand ON users (email)`, `DROP INDEX by_hand`, "index by_hand"},
		{renamed, `ALTER TABLE users ENABLE ROW LEVEL SECURITY`, `ALTER TABLE users DISABLE ROW LEVEL SECURITY`, "row security"},
		{renamed, `GRANT SELECT ON users TO PUBLIC`, `REVOKE SELECT ON users FROM PUBLIC`, "grant of SELECT"},
		{changed, `CREATE RULE keep AS ON DELETE TO users DO INSTEAD NOTHING`, `DROP RULE keep ON users`, "rule keep"},
		{changed, `ALTER TABLE users REPLICA IDENTITY FULL`, `ALTER TABLE users REPLICA IDENTITY DEFAULT`, "replica identity"},
		{changed, `ALTER TABLE users ALTER email SET NOT NULL`, `ALTER TABLE users ALTER email DROP NOT NULL`, "NOT NULL of column email"},
		{changed, `ALTER TABLE users ALTER email SET DEFAULT ''`, `ALTER TABLE users ALTER email DROP DEFAULT`, "default of column email"},
	} {
		r.exec(c.add)
		expectError(t, r.store(c.next).BuildAhead(t.Context(), nil), c.want)
		r.exec(c.drop)
		r.must(r.store(c.next).BuildAhead(t.Context(), nil))
	}
}

func TestARebuildRepeatsNoTriggersEffect(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app())()
	r.exec(`CREATE TABLE settle.audit ();
		CREATE FUNCTION settle.note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO settle.audit DEFAULT VALUES; RETURN NULL; END $$`)
	m := projection.Inline("totals", totalsTable+r.sql(`; CREATE TRIGGER audit AFTER INSERT ON totals FOR EACH ROW EXECUTE FUNCTION settle.note_change()`))
	projection.On(m, addToTotals)
	r.Serve(app(m))
	r.Send("counter", "count", "a", count{N: 1})
	expectError(t, r.rebuild(m), "writes to "+r.Namespace+".audit")
	r.expect(`SELECT count(*) FROM settle.audit`, "(1)")
}

func TestAnAdditionThatDoesNotFitLogsNoValue(t *testing.T) {
	t.Parallel()
	r, log := newRig(t), &logBook{}
	r.Serve(app(users(projection.Inline, looseUsers)))
	r.must(r.claim("ann@example.com", "1"))
	r.exec(`CREATE INDEX by_hand ON users ((email::integer))`)
	next := projection.Inline("users", looseUsers).Version(2)
	projection.On(next, func(w *projection.Writer, e event.Of[counted]) { w.Row("users", 1).Set("email", e.AggregateID) })
	r.start(app(next), log.attach)
	log.await(t, "SE002")
	require.NotContains(t, log.String(), "ann@example.com")
	require.Contains(t, r.status(next, blocked).Problem, "by_hand")
}
