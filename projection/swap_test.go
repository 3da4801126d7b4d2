package projection_test

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/projection"
)

const selectUsersParts = `SELECT part, make FROM settle.table_parts('users'::regclass, 't') WHERE step > 1`

// administer runs SQL in which @ stands for the namespace.
func (r rig) administer(sql string) {
	r.t.Helper()
	r.exec(strings.ReplaceAll(sql, "@", r.Namespace))
}

// migrate builds a release's tables beside the live ones.
func (r rig) migrate(models ...handlers.Part) error {
	store := r.store(models...)
	if err := store.Prepare(r.t.Context()); err != nil {
		return err
	}
	return store.BuildAhead(r.t.Context(), nil)
}

// deploy makes a release's inline models live, while no replica runs.
func (r rig) deploy(models ...handlers.Part) {
	r.t.Helper()
	r.must(r.migrate(models...))
	survey, err := r.store(models...).Survey(r.t.Context())
	r.must(err)
	r.must(survey.TakeOver(r.t.Context()))
}

func (r rig) rebuildUsers(m *projection.Model) error {
	return r.store(m).Rebuild(r.t.Context(), "users", subscription.RebuildOptions{})
}

func TestARollbackKeepsAnAdditionThatTheReleaseDeclared(t *testing.T) {
	t.Parallel()
	const additions = `;
		CREATE UNIQUE INDEX one_email ON users (email);
		ALTER TABLE users ADD CONSTRAINT short CHECK (length(email) < 9), ENABLE ROW LEVEL SECURITY;
		CREATE POLICY everyone ON users USING (true)`
	r := newRig(t)
	first, second := users(projection.Inline, looseUsers), users(projection.Inline, looseUsers+additions)
	r.Serve(app(first))()
	r.exec(additions)
	parts := r.rows(selectUsersParts)
	r.deploy(second)
	r.deploy(first)
	r.expect(selectCopies, "(1,t) (2,f)")
	r.expect(selectUsersParts, parts)

	r.deploy(second)
	r.exec(`DROP INDEX one_email`)
	r.deploy(first)
	r.expect(`SELECT to_regclass('one_email') IS NULL`, "(t)")
}

func TestChangesToDeclaredPartsAreCarriedOverOrRefused(t *testing.T) {
	t.Parallel()
	const tables = `
		CREATE TABLE plans (id serial PRIMARY KEY, since timestamptz DEFAULT '2026-01-01 00:00Z');
		CREATE TABLE users (
			id text PRIMARY KEY, email varchar(20) NOT NULL, plan integer REFERENCES plans, age integer DEFAULT 1,
			CONSTRAINT short CHECK (length(email) < 9), CONSTRAINT adult CHECK (age > 0));
		CREATE POLICY everyone ON users USING (true)`
	release := func(changes ...string) *projection.Model {
		return users(projection.Inline, strings.NewReplacer(changes...).Replace(tables))
	}
	r := newRig(t)
	r.Serve(app(release()))()
	r.administer(`
		CREATE ROLE @_owner SUPERUSER; CREATE ROLE @_reader;
		ALTER DEFAULT PRIVILEGES FOR ROLE @_owner GRANT SELECT, DELETE ON TABLES TO @_reader;
		GRANT SELECT (id) ON users TO @_reader;
		ALTER TABLE users DROP CONSTRAINT adult, DROP CONSTRAINT short, ADD CONSTRAINT short CHECK (length(email) < 5);
		ALTER POLICY everyone ON users USING (email <> 'hidden')`)
	r.DatabaseURL += "&timezone=Asia/Tokyo&role=" + r.Namespace + "_owner"
	parts := r.rows(selectUsersParts)
	r.must(r.rebuildUsers(release()))
	r.expect(selectUsersParts, parts)
	r.deploy(release("age integer", "age bigint", "2026", "2027"))
	r.expect(selectUsersParts, parts)
	r.deploy(release())
	r.expect(selectUsersParts, parts)

	expectError(t, r.migrate(release("< 9", "< 7")), "constraint short on users")
	for want, change := range map[string][2]string{
		"the column email":         {`email TYPE varchar(40)`, `email TYPE varchar(20)`},
		"NOT NULL of column email": {`email DROP NOT NULL`, `email SET NOT NULL`},
		"default of column age":    {`age SET DEFAULT 2`, `age SET DEFAULT 1`},
	} {
		r.exec(`DROP POLICY IF EXISTS everyone ON users; ALTER TABLE users ALTER ` + change[0])
		expectError(t, r.rebuildUsers(release()), want)
		r.exec(`ALTER TABLE users ALTER ` + change[1])
	}
	r.exec(`ALTER TABLE users ALTER email TYPE text`)
	r.deploy(release("varchar(20)", "text", "< 9", "< 5"))

	// A rebuild mends a table that has lost a column, and what went with it.
	r.exec(`ALTER TABLE users DROP email`)
	r.must(r.rebuildUsers(release("varchar(20)", "text", "< 9", "< 5")))
	r.expect(`SELECT count(*) FROM pg_constraint WHERE conrelid = 'users'::regclass AND conname = 'short'`, "(1)")
}

func TestAnIndexAddedInPlaceDoesNotTakeOverAnAdministrators(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(users(projection.Inline, looseUsers)))()
	r.exec(`CREATE UNIQUE INDEX by_email ON users (email)`)
	next := users(projection.Inline, looseUsers+`; CREATE INDEX by_email ON users (email)`)
	r.must(r.migrate(next))
	expectError(t, r.rebuildUsers(next), "index by_email on users")
	expectError(t, r.migrate(users(projection.Inline, looseUsers+`; CREATE INDEX by_email ON users (email, id)`)), "by_email")
}

func TestANameThatIsTakenIsRefusedBeforeTheSwap(t *testing.T) {
	t.Parallel()
	contacts := func(more string) *projection.Model {
		m := projection.Inline("contacts", `CREATE TABLE contacts (id serial, email text); CREATE INDEX by_email ON contacts (email);`+more)
		projection.On(m, func(*projection.Writer, event.Of[counted]) {})
		return m
	}
	indexed := func(name string) *projection.Model {
		return users(projection.Inline, looseUsers+`; CREATE UNIQUE INDEX `+name+` ON users (email)`)
	}
	r := newRig(t)
	first := users(projection.Inline, looseUsers)
	r.Serve(app(contacts(""), first))()
	expectError(t, r.migrate(contacts(""), indexed("by_email")), `"by_email"`)
	expectError(t, r.migrate(contacts(""), indexed("contacts_id_seq")), `"contacts_id_seq"`)
	expectError(t, r.migrate(contacts(`CREATE UNIQUE INDEX twice ON contacts (id)`), indexed("twice")), `"twice"`)
	expectError(t, r.migrate(indexed("in_place"), contacts(`CREATE INDEX in_place ON contacts (id)`)), `"in_place"`)
	r.administer(`CREATE TYPE @_read.plans AS ENUM ()`)
	expectError(t, r.migrate(contacts(`CREATE TABLE plans ()`), first), `"plans"`)

	// A name is free if its table leaves in the same swap, and may be taken while a copy is kept.
	r.deploy(indexed("by_email"))
	r.administer(`CREATE SEQUENCE @_read.contacts_id_seq`)
	expectError(t, r.migrate(contacts(""), first), `"contacts_id_seq"`)
	r.exec(`DROP SEQUENCE contacts_id_seq`)
	r.deploy(contacts(""), first)
}

func TestAnErasureEmptiesTheKeptTablesAndARollbackFillsThem(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		r := newRig(t)
		first, second := app(users(kind, uniqueUsers+`; GRANT SELECT ON users TO PUBLIC; CREATE POLICY everyone ON users FOR SELECT USING (true)`), totals(projection.Inline)), users(kind, widerUsers)
		stop := r.Serve(first)
		r.must(r.claim("ann", "secret"))
		r.Wait()
		stop()
		r.administer(`CREATE ROLE @_service;
			GRANT USAGE ON SCHEMA @, @_read TO @_service;
			GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA @, @_read TO @_service;
			GRANT USAGE ON ALL SEQUENCES IN SCHEMA @ TO @_service;
			CREATE INDEX by_hand ON totals (sum)`)
		stop = r.Serve(app(second))
		r.await(selectCopies, "(1,f) (2,f) (3,t)")
		stop()

		r.exec(`UPDATE settle.events SET data = '{"n":0,"note":"blank"}';
			INSERT INTO settle.held_events (copy, stream, version, reason) VALUES (1, 'counter/ann', 1, 'secret');
			INSERT INTO settle.omitted_events VALUES (1, 'counter/ann', 1)`)
		r.must(r.store(second).Renew(t.Context(), []string{"counter.counted"}, nil))
		require.Equal(t, "(1,f) (2,f) (4,t)", r.rows(selectCopies))
		r.expect(`SELECT query_to_xml('TABLE ' || t.id, false, true, '')::text FROM settle.model_copies c, settle.copy_tables(c.id) t WHERE NOT live`, `("") ("")`)
		r.expect(`SELECT copy FROM settle.held_events UNION ALL SELECT copy FROM settle.omitted_events`, "")

		r.Serve(first, func(o *settle.Options) {
			o.DatabaseURL, o.SkipMigrate = o.DatabaseURL+"&role="+r.Namespace+"_service", true
		})
		r.await(selectCopies, "(1,t) (2,t) (4,f)")
		r.expect(`SELECT *, to_regclass('by_hand') IS NOT NULL FROM users`, "(ann,blank,t)")
		r.expectExact()
	})
}

// keep returns a rig whose copy 1 has ann's row, and is kept for a rollback.
func keep(t *testing.T, tables string) rig {
	r := newRig(t)
	stop := r.Serve(app(users(projection.Inline, tables)))
	r.must(r.claim("ann", "secret"))
	r.Wait()
	stop()
	r.deploy(users(projection.Inline, widerUsers))
	return r
}

func TestARollbackAfterAnErasureHasTheDeclaredRows(t *testing.T) {
	t.Parallel()
	for name, seed := range map[string]string{
		"insert":  `CREATE TABLE plans (id integer); INSERT INTO plans VALUES (7)`,
		"as":      `CREATE TABLE plans (id) AS VALUES (7)`,
		"restart": `CREATE TABLE plans (id serial); ALTER SEQUENCE plans_id_seq RESTART 7`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tables := uniqueUsers + ";" + seed
			r := keep(t, tables)
			r.exec(`UPDATE settle.events SET data = '{"n":0,"note":"blank"}'`)
			rollback, err := r.store(users(projection.Inline, tables)).Survey(t.Context()) // it has begun before the erasure
			r.must(err)
			r.must(r.store(users(projection.Inline, widerUsers)).Renew(t.Context(), []string{"counter.counted"}, nil))
			r.must(rollback.TakeOver(t.Context()))
			if name == "restart" {
				r.exec(`INSERT INTO plans DEFAULT VALUES`)
			}
			r.expect(`SELECT * FROM users, plans`, "(ann,blank,7)")
		})
	}
}

func TestEmptyingACopyRunsNoTriggerAsTheOwner(t *testing.T) {
	t.Parallel()
	const parted = `CREATE TABLE users (id text PRIMARY KEY, email text) PARTITION BY LIST (id); CREATE TABLE others PARTITION OF users DEFAULT`
	for name, table := range map[string]string{"declared": `"@ copy 1".others`, "attached": `@_read.attached`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := keep(t, parted)
			if name == "attached" {
				r.administer(`CREATE TABLE ` + table + ` PARTITION OF "@ copy 1".users FOR VALUES IN ('bob')`)
			}
			r.administer(`CREATE ROLE @_service; GRANT USAGE ON SCHEMA @ TO @_service; GRANT UPDATE ON settle.model_copies TO @_service;
				CREATE FUNCTION settle.tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'the trigger ran as %', current_user; END $$;
				CREATE TRIGGER tell BEFORE TRUNCATE ON ` + table + ` EXECUTE FUNCTION settle.tell()`)
			empty := func(level pgx.TxIsoLevel) error {
				return pgx.BeginTxFunc(t.Context(), r.Pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) error {
					_, err := tx.Exec(t.Context(), r.sql(`SET LOCAL ROLE `+r.Namespace+`_service; SELECT settle.empty_copy(1)`))
					return err
				})
			}
			expectError(t, empty(pgx.RepeatableRead), "READ COMMITTED")
			r.must(empty(pgx.ReadCommitted))
			r.deploy(users(projection.Inline, parted))
			r.expect(`SELECT * FROM users`, "(ann,secret)")
		})
	}
}
