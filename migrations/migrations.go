// Package migrations creates and upgrades Settle's PostgreSQL schema.
//
// The consumer and the relay do this at start. Call [Apply] yourself if you use
// only the eventstore or outbox packages, or hand [SQL] to whoever provisions
// your database.
package migrations

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

//go:embed *.sql
var files embed.FS

// oldestCompatible is the oldest schema version whose builds can still work
// once every migration here is applied. Migrations that only add leave it alone,
// so that the previous release keeps running during a rollout.
const oldestCompatible = 18

// A history is what one build knows of the schema.
type history struct {
	steps            []string // the SQL of each version, from version 1
	oldestCompatible int
}

func thisBuild() history {
	h := history{oldestCompatible: oldestCompatible}
	names, _ := fs.Glob(files, "*.sql") // the pattern is well formed
	for _, name := range names {
		text, _ := files.ReadFile(name) // the name came from files
		h.steps = append(h.steps, string(text))
	}
	return h
}

const createVersions = `CREATE TABLE settle.schema_versions (
    version           integer PRIMARY KEY,
    oldest_compatible integer NOT NULL,
    applied_at        timestamptz NOT NULL DEFAULT now()
);
`

// Apply brings the namespace's schema up to date, in one transaction. Any
// number of processes may call it at once. A schema that is up to date needs no
// privilege beyond reading it. The empty namespace means "settle".
func Apply(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	return thisBuild().apply(ctx, pool, namespace)
}

func (h history) apply(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	schema, err := postgres.ParseSchema(namespace)
	if err != nil {
		return err
	}
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtextextended('settle migrations ' || $1, 0))`, schema.Name()); err != nil {
			return err
		}
		found, err := inspect(ctx, tx, schema)
		if err != nil {
			return err
		}
		if found.version >= len(h.steps) {
			return found.check(schema, len(h.steps))
		}
		// A simple-protocol query may hold many statements.
		_, err = tx.Conn().PgConn().Exec(ctx, h.script(schema, found)).ReadAll()
		return err
	})
	return postgres.Classify("migrate", err)
}

// Check returns an error that says what to do unless this build can work with
// the namespace's schema as it is. It changes nothing.
func Check(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	return thisBuild().check(ctx, pool, namespace)
}

func (h history) check(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	schema, err := postgres.ParseSchema(namespace)
	if err != nil {
		return err
	}
	found, err := inspect(ctx, pool, schema)
	if err != nil {
		return postgres.Classify("read the schema version", err)
	}
	return found.check(schema, len(h.steps))
}

// SQL returns the script that [Apply] would run on a schema at the given
// version, 0 meaning an empty database. Run it in one transaction.
// A schema's version is the highest in its table schema_versions.
func SQL(namespace string, from int) (string, error) {
	return thisBuild().sql(namespace, from)
}

func (h history) sql(namespace string, from int) (string, error) {
	schema, err := postgres.ParseSchema(namespace)
	if err != nil {
		return "", err
	}
	if from < 0 || from > len(h.steps) {
		return "", fmt.Errorf("this build knows schema versions 0 to %d, not %d", len(h.steps), from)
	}
	return h.script(schema, installed{exists: from > 0, version: from}), nil
}

func (h history) script(schema postgres.Schema, from installed) string {
	var sql strings.Builder
	if !from.exists {
		fmt.Fprintf(&sql, "CREATE SCHEMA IF NOT EXISTS %s;\n", pgx.Identifier{schema.Name()}.Sanitize())
	}
	if from.version == 0 {
		sql.WriteString(createVersions)
	}
	for i, text := range h.steps[from.version:] {
		fmt.Fprintf(&sql, "\n%s\nINSERT INTO settle.schema_versions VALUES (%d, %d);\n", text, from.version+i+1, h.oldestCompatible)
	}
	return schema.SQL(sql.String())
}

// installed is what a database says about its schema.
type installed struct {
	exists           bool
	version          int
	oldestCompatible int
}

func inspect(ctx context.Context, db postgres.Querier, schema postgres.Schema) (installed, error) {
	var (
		found     installed
		versioned bool
		encoding  string
	)
	// The catalog tables are read with this statement's snapshot, so they show
	// a migration that ended while we waited for the lock.
	err := db.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1),
		       EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_versions'),
		       current_setting('server_encoding')`, schema.Name()).Scan(&found.exists, &versioned, &encoding)
	if err != nil {
		return found, err
	}
	if encoding != "UTF8" {
		return found, newerr.InvalidState("the database's encoding is %s: create it with ENCODING 'UTF8'", encoding)
	}
	if versioned {
		err = db.QueryRow(ctx, schema.SQL(`
			SELECT coalesce(max(version), 0), coalesce(max(oldest_compatible), 0) FROM settle.schema_versions`),
		).Scan(&found.version, &found.oldestCompatible)
	}
	return found, err
}

func (found installed) check(schema postgres.Schema, known int) error {
	switch {
	case found.version == 0:
		return newerr.InvalidState("the database has no Settle schema %q: run `consumer migrate`, or check --namespace and DATABASE_URL", schema.Name())
	case found.version < known:
		return newerr.InvalidState("schema %q is at version %d and this build needs %d: run `consumer migrate`", schema.Name(), found.version, known)
	case found.oldestCompatible > known:
		return newerr.InvalidState("schema %q is at version %d, which needs a build that knows version %d or later, and this one knows %d: deploy a newer build",
			schema.Name(), found.version, found.oldestCompatible, known)
	}
	return nil
}
