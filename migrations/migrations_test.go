package migrations_test

import (
	"context"
	"fmt"
	"log"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/testenv"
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

func TestSchemaOfAnotherBuild(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	namespace := string(env.Namespace)
	exec := func(sql string) {
		t.Helper()
		if _, err := env.Pool.Exec(t.Context(), env.Schema.SQL(sql)); err != nil {
			t.Fatal(err)
		}
	}
	exec(`INSERT INTO settle.schema_versions VALUES (998, 1)`)
	if err := migrations.Apply(t.Context(), env.Pool, namespace); err != nil {
		t.Fatalf("a newer schema that only adds was refused: %v", err)
	}
	exec(`INSERT INTO settle.schema_versions VALUES (999, 999)`)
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
