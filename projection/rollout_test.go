package projection_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

const (
	looseUsers  = `CREATE TABLE users (id text PRIMARY KEY, email text NOT NULL)`
	uniqueUsers = `CREATE TABLE users (id text PRIMARY KEY, email text NOT NULL UNIQUE)`
	widerUsers  = `CREATE TABLE users (id text PRIMARY KEY, email text NOT NULL UNIQUE, plan text)`

	selectCopies = `SELECT id, live FROM settle.model_copies`
)

// users takes the note of each event for its aggregate's address.
func users(kind declare, tables string) *projection.Model {
	m := kind("users", tables)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		w.Row("users", e.AggregateID).Set("email", e.Data.Note)
	})
	return m
}

func (r rig) claim(user, address string) error {
	_, err := r.Client.Send(r.t.Context(), client.Command{Aggregate: "counter", Name: "count", AggregateID: user, Body: count{Note: address}})
	return err
}

// start is Serve for a replica that may never be ready.
func (r rig) start(app *settle.App, adjust ...func(*settle.Options)) (ready *atomic.Bool, stop func()) {
	ready = new(atomic.Bool)
	options := settle.Options{
		Namespace: r.Namespace, DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Relay: true, Build: "next", Partitions: 3,
		OnReady: func() { ready.Store(true) },
	}
	new(logBook).attach(&options)
	for _, change := range adjust {
		change(&options)
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := settle.Run(ctx, app, options); err != nil {
			r.t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	r.t.Cleanup(stop)
	return ready, stop
}

// status waits until the one model's status, as a build sees it, meets a condition.
func (r rig) status(m handlers.Part, condition func(subscription.Status) bool) (status subscription.Status) {
	r.t.Helper()
	store := r.store(m)
	testenv.Eventually(r.t, "the model's status", func() bool {
		statuses, err := store.List(r.t.Context())
		r.must(err)
		status = statuses[0]
		return condition(status)
	})
	return status
}

func blocked(s subscription.Status) bool { return s.State == subscription.Blocked }

func TestAUniqueAddressIsKeptThroughARolloutAndARollback(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	taken := 0
	check := func() {
		t.Helper()
		for range 3 {
			taken++
			r.must(r.claim(fmt.Sprint("user", taken), fmt.Sprint(taken)))
			r.expect(`SELECT count(*) FROM users`, fmt.Sprintf("(%d)", taken))
			require.Error(t, r.claim(fmt.Sprint("thief", taken), "1"))
		}
	}
	stopOld := r.Serve(app(users(projection.Inline, uniqueUsers)))
	for _, tables := range []string{widerUsers, uniqueUsers} {
		check()
		stopNew := r.Serve(app(users(projection.Inline, tables)))
		check()
		r.expect(`SELECT count(DISTINCT owner) FROM settle.leases WHERE role = 'consumer'`, "(1)")
		stopOld()
		check()
		r.expect(`SELECT count(*) FROM pg_attribute WHERE attrelid = 'users'::regclass AND attname = 'plan'`, fmt.Sprintf("(%d)", strings.Count(tables, "plan")))
		stopOld = stopNew
	}
	r.expect(selectCopies, "(1,t) (2,f)") // the rollback only caught up
}

func TestRolloutsUnderLoad(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		changed := kind("totals", strings.Replace(totalsTable, "last bigint", "latest bigint, last bigint", 1))
		projection.On(changed, func(w *projection.Writer, e event.Of[counted]) {
			addToTotals(w, e)
			w.Row("totals", e.AggregateID).Set("latest", e.Data.N)
		})
		r := newRig(t)
		stopOld := r.Serve(app())
		for i, next := range []*settle.App{app(totals(kind)), app(changed), app(totals(kind))} {
			more, stop := r.flow()
			more()
			stopNew := r.Serve(next)
			more()
			if i == 1 {
				require.ErrorIs(t, r.rebuild(changed), subscription.ErrRollout)
				r.expect(`SELECT count(*) FROM pg_attribute WHERE attrelid = 'totals'::regclass AND attname = 'latest'`, "(0)")
			}
			stopOld()
			more()
			stop()
			r.expectExact()
			stopOld = stopNew
		}
	})
}

func TestCommentsAndIndexesNeedNoNewTables(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		r.Serve(app(users(kind, uniqueUsers)))
		r.must(r.claim("ann", "x"))
		next := users(kind, "-- who has which address\n"+strings.Replace(uniqueUsers, "id text", "/* the /* user's */ id; */ ID  text", 1)+`;
			CREATE INDEX by_length ON users (length(email)) WHERE email <> ';';
			CREATE INDEX ON users (email, id);
			COMMENT ON TABLE users IS 'Addresses'`)
		r.Serve(app(next))
		r.must(r.store(next).BuildAhead(t.Context(), nil))
		r.expect(`SELECT count(*), obj_description('users'::regclass) FROM pg_index WHERE indrelid = 'users'::regclass AND indisvalid`, "(4,Addresses)")
		r.expect(selectCopies, "(1,t)")

		// They are the declaration's, so they go when it drops them.
		r.must(r.store(users(kind, uniqueUsers)).Rebuild(t.Context(), "users", subscription.RebuildOptions{}))
		r.expect(`SELECT count(*) FROM pg_index WHERE indrelid = 'users'::regclass`, "(2)")
	})
}

func TestAConstraintThatTheHistoryBreaksStallsTheRollout(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		stopOld := r.Serve(app(users(kind, looseUsers)))
		r.must(r.claim("ann", "x"))
		r.must(r.claim("bob", "x"))
		strict := users(kind, uniqueUsers)
		ready, _ := r.start(app(strict))
		require.Contains(t, r.status(strict, blocked).Problem, `"counter/bob@1"`)
		expectError(t, r.store(strict).BuildAhead(t.Context(), nil), `"counter/bob@1"`, "users_email_key")
		r.must(r.claim("carl", "y"))
		r.await(`SELECT * FROM users`, "(ann,x) (bob,x) (carl,y)")
		require.False(t, ready.Load())

		stopOld()
		store := r.store(strict)
		if r.rows(`SELECT kind FROM settle.subscriptions`) == "(inline)" {
			testenv.Eventually(t, "the standstill to name the event", func() bool {
				standstill, err := subscription.ReadStandstill(t.Context(), r.Pool, store.Schema)
				r.must(err)
				return standstill != nil && strings.Contains(fmt.Sprint(standstill.Reasons), "counter/bob@1")
			})
		}
		skip := func(text string) error {
			id, err := subscription.ParseEventID(text)
			r.must(err)
			return store.Skip(t.Context(), "users", []subscription.EventID{id}, "olga", "a duplicate")
		}
		expectError(t, skip("counter/ann@1"), "is not held")
		r.must(skip("counter/bob@1"))
		r.must(r.claim("dave", "z"))
		r.Wait()
		r.must(store.Rebuild(t.Context(), "users", subscription.RebuildOptions{}))
		r.expect(`SELECT * FROM users`, "(ann,x) (carl,y) (dave,z)")
		r.expect(`SELECT stream, version, actor, note FROM settle.skipped_events`, `(counter/bob,1,olga,"a duplicate")`)
		r.status(strict, func(s subscription.Status) bool { return s.State == subscription.Live && s.Problem == "" })
	})
}

func TestAClashThatLaterEventsResolvedStopsNoBuild(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		stop := r.Serve(app(users(kind, looseUsers)))
		r.Send("counter", "count", "bob", count{Note: "x", Times: 1998})
		for _, c := range [][2]string{
			{"ann", "a"}, {"ann", "x"}, {"ann", "y"}, // the clash is the last event of a page
			{"carl", "a"},                              // it needs Ann's events first
			{"dave", "d"}, {"eve", "d"}, {"dave", "e"}, // the other aggregate gives way
			{"fay", "f"}, {"gus", "g"}, {"fay", "g"}, {"gus", "f"}, // an exchange
			{"hal", "h"}, {"ida", "i"}, {"jo", "j"}, {"hal", "i"}, {"ida", "j"}, {"jo", "k"}, {"jo", "h"}, // a ring
		} {
			r.must(r.claim(c[0], c[1]))
		}
		stop()
		r.Serve(app(users(kind, uniqueUsers)))
		r.Wait()
		r.expect(`SELECT * FROM users`, "(ann,y) (bob,x) (carl,a) (dave,e) (eve,d) (fay,g) (gus,f) (hal,i) (ida,j) (jo,h)")
		r.expect(selectCopies, "(1,f) (2,t)")
		r.expect(`SELECT id FROM settle.dead_letters`, "")
	})
}

func TestAnExchangeKeepsEveryDigitOfItsRows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(users(projection.Inline, looseUsers)))
	for _, c := range [][2]string{{"fay", "f"}, {"gus", "g"}, {"fay", "g"}, {"gus", "f"}} {
		r.must(r.claim(c[0], c[1]))
	}
	stop()
	scored := users(projection.Inline, `CREATE TABLE users (id text PRIMARY KEY, email text UNIQUE, score float8 DEFAULT 0.1::float8 + 0.2::float8)`)
	r.Serve(app(scored), func(o *settle.Options) { o.DatabaseURL += "&extra_float_digits=0" })
	r.Wait()
	r.expect(`SELECT id, email, score = 0.1::float8 + 0.2::float8 FROM users`, "(fay,g,t) (gus,f,t)")
}

func TestAFailedBuildIsForgottenWithTheReleaseThatMendsIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(users(projection.Inline, looseUsers)))
	r.must(r.claim("ann", "x"))
	r.must(r.claim("bob", "x"))
	_, stopStrict := r.start(app(users(projection.Inline, uniqueUsers)))
	r.status(users(projection.Inline, uniqueUsers), blocked)
	stopStrict()
	mended := users(projection.Inline, looseUsers).Version(2)
	r.Serve(app(mended))
	stop()
	status := r.status(mended, func(s subscription.Status) bool { return s.State == subscription.Live })
	require.Empty(t, status.Problem)
	require.Nil(t, status.RebuildLeft)
}

func TestARemovedInlineModelComesBackWhereItStopped(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, app := range []*settle.App{app(totals(projection.Inline)), app()} {
		stop := r.Serve(app, func(o *settle.Options) { o.Relay = false })
		r.Send("counter", "count", "a", count{N: 1})
		stop()
	}
	r.expect(`SELECT to_regclass('totals') IS NULL`, "(t)")
	stop := r.Serve(app(totals(projection.Inline)))
	r.expectExact()
	r.expect(selectCopies, "(1,t)")

	store := r.store()
	_, err := store.Drop(t.Context(), "totals")
	expectError(t, err, "running replica")
	stop()
	_, err = store.Drop(t.Context(), "totals")
	r.must(err)
	r.expect(`SELECT to_regclass('totals') IS NULL, (SELECT count(*) FROM settle.subscriptions)`, "(t,0)")
}

func TestAModelChangesItsKindVersionAndEvents(t *testing.T) {
	t.Parallel()
	type rung struct{}
	bell := handlers.NewAggregate[struct{}]("bell")
	handlers.On[struct{}, rung](bell, "rung", nil)
	further := totals(projection.Inline).Version(2)
	projection.On(further, func(*projection.Writer, event.Of[rung]) {})
	r := newRig(t)
	for i, m := range []*projection.Model{totals(projection.Inline), totals(projection.Async), totals(projection.Inline), totals(projection.Inline).Version(2), further} {
		stop := r.Serve(app(bell, m))
		r.Send("counter", "count", "a", count{N: 1})
		r.expectExact()
		r.expect(`SELECT id FROM settle.model_copies WHERE live`, fmt.Sprintf("(%c)", "12134"[i]))
		stop()
	}
	r.exec(`UPDATE settle.model_copies SET used_at = now() - interval '8 days' WHERE id <> 3`)
	r.must(r.store().DropUnused(t.Context()))
	r.expect(selectCopies, "(3,f) (4,t)")
	r.expect(`SELECT count(*) FROM pg_tables WHERE tablename = 'totals' AND starts_with(schemaname, '`+r.Namespace+`')`, "(2)")
}

// The owner migrates before the rollout, and not before the rollback.
func TestSwapsNeedNoPrivilegeAndKeepWhatAdministratorsAdded(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		first, second := users(kind, uniqueUsers), users(kind, widerUsers)
		r.Serve(app(first))()
		administer := func(sql string) { r.exec(strings.ReplaceAll(sql, "@", r.Namespace)) }
		administer(`CREATE ROLE @_service; CREATE ROLE @_reader;
			GRANT USAGE ON SCHEMA @, @_read TO @_service;
			GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA @, @_read TO @_service;
			GRANT USAGE ON ALL SEQUENCES IN SCHEMA @ TO @_service;
			GRANT SELECT (id), DELETE ON users TO @_reader;
			CREATE INDEX by_hand ON users (lower(email));
			ALTER TABLE users ADD CONSTRAINT short CHECK (length(email) < 9), ENABLE ROW LEVEL SECURITY;
			CREATE POLICY service ON users TO @_service USING (true);
			CREATE POLICY reader ON users FOR SELECT TO @_reader USING (email = 'public')`)
		asService := func(o *settle.Options) {
			o.DatabaseURL, o.SkipMigrate = o.DatabaseURL+"&role="+r.Namespace+"_service", true
		}
		const selectParts = `SELECT make FROM settle.table_parts('users'::regclass, 't') WHERE step > 1`

		stopFirst := r.Serve(app(first), asService)
		r.must(r.claim("ann", "x"))
		ready, stopSecond := r.start(app(second), asService)
		require.Contains(t, r.status(second, blocked).Problem, "consumer migrate")
		for want, change := range map[string][2]string{
			"view " + r.Namespace + "_read.report": {`CREATE VIEW @_read.report AS SELECT * FROM users`, `DROP VIEW report`},
			"column extra":                         {`ALTER TABLE users ADD extra text`, `ALTER TABLE users DROP extra`},
			"trigger quiet": {
				`CREATE TRIGGER quiet BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()`,
				`DROP TRIGGER quiet ON users`,
			},
		} {
			administer(change[0])
			expectError(t, r.store(second).BuildAhead(t.Context(), nil), want)
			administer(change[1])
		}
		parts := r.rows(selectParts)
		r.must(r.store(second).BuildAhead(t.Context(), nil))
		testenv.Eventually(t, "the new replica to be ready", ready.Load)
		stopFirst()
		r.await(selectCopies, "(1,f) (2,t)")
		r.expect(selectParts, parts)
		r.must(r.claim("bob", "y"))

		administer(`REVOKE DELETE ON users FROM @_reader; DROP INDEX by_hand; ALTER POLICY reader ON users USING (false); CREATE INDEX later ON users (upper(id))`)
		parts = r.rows(selectParts)
		r.Serve(app(first), asService)
		stopSecond()
		r.await(selectCopies, "(1,t) (2,f)")
		r.expect(selectParts, parts)
		r.must(r.claim("carl", "z"))
		r.await(`SELECT * FROM users`, "(ann,x) (bob,y) (carl,z)")
	})
}

func TestNoCommitPassesTheGateWithOtherInlineModels(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(users(projection.Inline, uniqueUsers)))()
	pass := func(parts ...handlers.Part) error {
		store, b := r.store(parts...), postgres.NewPinnedBatch()
		subscription.QueueGate(b, store.Schema, store.Registry)
		return store.Pool.SendBatch(t.Context(), b).Close()
	}
	r.must(pass(users(projection.Inline, uniqueUsers), totals(projection.Async)))
	for _, parts := range [][]handlers.Part{nil, {users(projection.Inline, widerUsers)}, {users(projection.Inline, uniqueUsers), totals(projection.Inline)}} {
		require.True(t, postgres.IsOutage(pass(parts...)))
	}
}
