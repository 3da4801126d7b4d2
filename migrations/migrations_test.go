package migrations_test

import (
	"context"
	"fmt"
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func ExampleApply() {
	env, done := testenv.ForExample(testenv.Bare())
	defer done()
	ctx, pool := context.Background(), env.Pool

	if err := migrations.Apply(ctx, pool, "billing"); err != nil {
		log.Panic(err)
	}
	fmt.Println(migrations.Check(ctx, pool, "billing"))
	// Output: <nil>
}

func wantRefusal(t *testing.T, err error, says string) {
	t.Helper()
	if err == nil || errors.IsRetryable(err) || !strings.Contains(err.Error(), says) {
		t.Fatalf("got %v, want a refusal that says %q", err, says)
	}
}

func TestReplicasMigrateTogether(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	namespace := string(env.Namespace)
	wantRefusal(t, migrations.Check(t.Context(), env.Pool, namespace), "run `consumer migrate`")
	var replicas errgroup.Group
	for range 8 {
		replicas.Go(func() error { return migrations.Apply(t.Context(), env.Pool, namespace) })
	}
	if err := errors.Join(replicas.Wait(), migrations.Check(t.Context(), env.Pool, namespace)); err != nil {
		t.Fatal(err)
	}
}

const addColumn = `ALTER TABLE settle.streams ADD region text NOT NULL DEFAULT 'eu';`

// inUse returns a namespace at this build's version, with a row in it.
func inUse(t *testing.T) (env *testenv.Env, namespace string) {
	t.Helper()
	env = testenv.New(t)
	_, err := env.Pool.Exec(t.Context(), env.Schema.SQL(`INSERT INTO settle.streams VALUES ('account/a', 3)`))
	require.NoError(t, err)
	return env, string(env.Namespace)
}

func TestLaterBuildUpgradesTheSchema(t *testing.T) {
	t.Parallel()
	later := migrations.Later(addColumn, `UPDATE settle.streams SET region = region || '-west';`)
	for name, upgrade := range map[string]func(context.Context, *testenv.Env) error{
		"applied": func(ctx context.Context, env *testenv.Env) error {
			return later.Apply(ctx, env.Pool, string(env.Namespace))
		},
		"printed": func(ctx context.Context, env *testenv.Env) error {
			script, err := later.SQL(string(env.Namespace), migrations.Later().Version())
			if err == nil {
				_, err = env.Pool.Exec(ctx, script)
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, namespace := inUse(t)
			wantRefusal(t, later.Check(t.Context(), env.Pool, namespace), fmt.Sprintf("this build needs %d: run `consumer migrate`", later.Version()))
			require.NoError(t, upgrade(t.Context(), env))
			require.NoError(t, later.Check(t.Context(), env.Pool, namespace))
			require.NoError(t, later.Apply(t.Context(), env.Pool, namespace))

			var region string
			require.NoError(t, env.Pool.QueryRow(t.Context(), env.Schema.SQL(`SELECT region FROM settle.streams`)).Scan(&region))
			require.Equal(t, "eu-west", region, "each step runs once, in order")
			require.NoError(t, migrations.Apply(t.Context(), env.Pool, namespace), "this build goes on working during the rollout")
		})
	}
}

func TestFailedUpgradeLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	env, namespace := inUse(t)
	require.ErrorContains(t, migrations.Later(addColumn, `SELECT 1/0;`).Apply(t.Context(), env.Pool, namespace), "division by zero")
	mended := migrations.Later(addColumn)
	wantRefusal(t, mended.Check(t.Context(), env.Pool, namespace), "run `consumer migrate`")
	require.NoError(t, mended.Apply(t.Context(), env.Pool, namespace))
}

func TestSchemaThatIsTooNewIsRefused(t *testing.T) {
	t.Parallel()
	env, namespace := inUse(t)
	require.NoError(t, migrations.Later(`DROP TABLE settle.snapshots;`).Breaking().Apply(t.Context(), env.Pool, namespace))
	wantRefusal(t, migrations.Apply(t.Context(), env.Pool, namespace), "deploy a newer build")
	wantRefusal(t, migrations.Check(t.Context(), env.Pool, namespace), "deploy a newer build")
}

func TestPrintedScriptGivesTheSchema(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	const namespace = "user" // a reserved word
	script, err := migrations.SQL(namespace, 0)
	if err != nil {
		t.Fatal(err)
	}
	tx, err := env.Pool.Begin(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer tx.Rollback(t.Context()) //nolint:errcheck // The schema is only tried.
	var tables int
	if _, err = tx.Exec(t.Context(), script); err == nil {
		err = tx.QueryRow(t.Context(), `SELECT count(*) FROM pg_tables WHERE schemaname = 'user' AND tablename IN ('journal', 'outbox')`).Scan(&tables)
	}
	if err != nil || tables != 2 {
		t.Fatal(tables, err)
	}
	if _, err := migrations.SQL(`a"; --`, 0); err == nil {
		t.Error("a bad namespace was accepted")
	}
}

func TestHeldCommandsGetHoldsOfTheirOwn(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	namespace := string(env.Namespace)
	env.Exec(fmt.Sprintf(`DROP SCHEMA IF EXISTS %s, %[1]s_read CASCADE`, namespace))
	require.NoError(t, migrations.First().Apply(t.Context(), env.Pool, namespace))
	env.Exec(`
		INSERT INTO settle.outbox (held, message_id, topic, key, headers, body)
		SELECT true, '', topic, key, '{}', '' FROM unnest(ARRAY['mail', $1, $1, $1, 'mail'], ARRAY['a', 'a', 'a', 'b', 'b']) AS m (topic, key)`,
		namespace+".cmd.order.pay.7")
	env.Exec(`INSERT INTO settle.outbox_holds VALUES ('a', 1, 1, 'too large', NULL), ('b', 4, 1, 'full', now())`)

	require.NoError(t, migrations.Apply(t.Context(), env.Pool, namespace))
	require.Equal(t, []string{"a: 1 of 1, f", "commands to a: 2 of 2, t", "commands to b: 4 of 1, t", "b: 5 of 1, t"}, testenv.Query[string](env, `
		SELECT format('%s: %s of %s, %s', key, outbox_id, (SELECT count(*) FROM settle.outbox WHERE hold = h.key), retry_at IS NOT NULL)
		FROM settle.outbox_holds h ORDER BY outbox_id`))
}
