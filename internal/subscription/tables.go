package subscription

import (
	"context"
	"encoding/json"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	setPath     = `set_config('search_path', `
	beforePath  = `::text || coalesce(', ' || nullif(current_setting('search_path'), ''), ''), true)`
	prependPath = `SELECT ` + setPath + `$1` + beforePath
	resetPath   = `SET LOCAL search_path TO DEFAULT`
)

// ReadSchema names the schema of a namespace's read models. It is apart from
// Settle's own, so that names cannot clash and readers can be given it alone.
func ReadSchema(schema postgres.Schema) string { return schema.Name() + "_read" }

// A table is one of a model's. The JSON form is stored.
type table struct {
	Name string   `json:"name"`
	Key  []string `json:"key"` // the columns of its primary key
}

func encodeTables(tables []table) string {
	data, _ := json.Marshal(tables) // strings always encode
	return string(data)
}

// Everything in a schema depends on it, except what belongs to a table. The
// xmin leaves out what another transaction has created meanwhile.
const selectCreated = `
	SELECT d.objid::bigint, pg_describe_object(d.classid, d.objid, 0), coalesce(c.relkind::text, ''), coalesce(c.relname::text, ''),
	       ARRAY(SELECT a.attname::text
	             FROM pg_constraint k, unnest(k.conkey) WITH ORDINALITY AS part (number, i), pg_attribute a
	             WHERE k.conrelid = c.oid AND k.contype = 'p' AND (a.attrelid, a.attnum) = (c.oid, part.number) ORDER BY i)
	FROM pg_depend d LEFT JOIN pg_class c ON d.classid = 'pg_class'::regclass AND c.oid = d.objid
	WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = (SELECT oid FROM pg_namespace WHERE nspname = $1::text)
	  AND d.xmin = pg_current_xact_id()::xid AND d.objid::bigint <> ALL ($2::bigint[])
	ORDER BY d.objid`

type object struct {
	ID          int64
	Description string
	Kind        string // as in pg_class; empty if it is no relation
	Name        string
	Key         []string
}

// createTables runs a model's declaration in a schema, and returns the tables
// that it made. Only those are ever dropped. Tx must not be a savepoint.
func createTables(ctx context.Context, tx pgx.Tx, schema string, s *engine.Subscriber) ([]table, error) {
	created := func(except []int64) ([]object, error) {
		rows, _ := tx.Query(ctx, selectCreated, schema, except)
		return pgx.CollectRows(rows, pgx.RowToStructByPos[object])
	}
	before, err := created([]int64{})
	if err != nil {
		return nil, err
	}
	if _, err := tx.Exec(ctx, prependPath, quote(schema)); err != nil {
		return nil, err
	}
	// A simple-protocol query may hold many statements.
	if _, err := tx.Conn().PgConn().Exec(ctx, s.Tables+"\n;"+resetPath).ReadAll(); err != nil {
		return nil, classify("create the tables of read model "+s.Name, err)
	}
	objects, err := created(postgres.Column(before, func(o *object) int64 { return o.ID }))
	if err != nil {
		return nil, err
	}
	var tables []table
	for _, o := range objects {
		switch o.Kind {
		case "r", "p":
			tables = append(tables, table{Name: o.Name, Key: o.Key})
		case "S": // of a serial or identity column, which goes where its table goes
		default:
			return nil, newerr.InvalidState("read model %s may declare only tables and their indexes, not %s", s.Name, o.Description)
		}
	}
	if len(tables) == 0 {
		return nil, newerr.InvalidState("read model %s creates no table in schema %s: name its tables without a schema, and leave out IF NOT EXISTS", s.Name, schema)
	}
	return tables, nil
}

// createSchema needs no privilege if the schema exists.
func createSchema(ctx context.Context, tx pgx.Tx, name string) error {
	var exists bool
	err := tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1::text)`, name).Scan(&exists)
	if err == nil && !exists {
		err = execDDL(ctx, tx, "CREATE SCHEMA "+quote(name))
	}
	return err
}

// execDDL keeps a statement that runs once out of the cache of prepared ones.
func execDDL(ctx context.Context, tx pgx.Tx, sql string) error {
	_, err := tx.Conn().PgConn().Exec(ctx, sql).ReadAll()
	return err
}
