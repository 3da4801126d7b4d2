package doctor

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/migrations"
)

const (
	oldestPostgres, newestPostgres = 15, 18

	longTransactionMinutes = 30
)

func (e *exam) connectPostgres(ctx context.Context) (string, error) {
	pool, err := e.Postgres(ctx)
	if err != nil {
		e.found(Problem, "Check DATABASE_URL, and that the server is up.", "%v", err)
		return "", nil
	}
	// Behind a pooler, only the client knows whether its own connection is encrypted.
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return "", err
	}
	defer conn.Release()
	var major int
	var readOnly bool
	err = conn.QueryRow(ctx, `SELECT current_setting('server_version_num')::integer / 10000, current_setting('transaction_read_only')::boolean`).
		Scan(&major, &readOnly)
	if err != nil {
		return "", err
	}
	e.pool = pool
	supported := fmt.Sprintf("Use PostgreSQL %d to %d.", oldestPostgres, newestPostgres)
	switch {
	case major < oldestPostgres:
		e.found(Problem, supported, "PostgreSQL %d is too old", major)
	case major > newestPostgres:
		e.found(Warning, supported, "this build has not been tested on PostgreSQL %d", major)
	}
	if readOnly {
		e.found(Problem, "Point DATABASE_URL at the primary, and turn default_transaction_read_only off.", "the connection is read-only")
	}
	if link, plain := conn.Conn().PgConn().Conn().(*net.TCPConn); plain && isRemote(link.RemoteAddr().String()) {
		e.found(Warning, "Add sslmode=verify-full to DATABASE_URL, unless the network encrypts it.", "the connection is not encrypted")
	}
	return fmt.Sprintf("PostgreSQL %d", major), nil
}

func isRemote(addr string) bool {
	host, _, err := net.SplitHostPort(addr)
	return err == nil && !net.ParseIP(host).IsLoopback()
}

// mustBeOn lists the settings that do harm when off.
var mustBeOn = []struct {
	name  string
	level Level
	harm  string
}{
	{"fsync", Problem, "a power cut can lose acked commands and corrupt the database"},
	{"synchronous_commit", Problem, "a crash can lose commands that have been acked"},
	{"full_page_writes", Warning, "a power cut can corrupt the database, unless the file system writes pages atomically"},
	{"autovacuum", Warning, "the outbox tables will grow without end"},
}

func (e *exam) postgresSettings(ctx context.Context) (string, error) {
	b := &pgx.Batch{}
	for _, s := range mustBeOn {
		b.Queue(`SELECT current_setting($1::text) = 'off'`, s.name).QueryRow(e.foundIf(s.level,
			fmt.Sprintf("Set %s = on, and see that no setting of the role or the database overrides it.", s.name), s.name+" is off: "+s.harm))
	}
	b.Queue(`SELECT EXISTS (SELECT FROM pg_stat_replication)
		AND (current_setting('synchronous_standby_names') = '' OR current_setting('synchronous_commit') = 'local')`,
	).QueryRow(e.foundIf(Warning, "Name a standby in synchronous_standby_names, with synchronous_commit = on.",
		"replication is asynchronous: a failover can lose commands that have been acked"))
	b.Queue(`SELECT coalesce(sum(numbackends), 0) > 0.8 * current_setting('max_connections')::integer FROM pg_stat_database`).
		QueryRow(e.foundIf(Warning, "Raise max_connections, lower pool_max_conns in DATABASE_URL, or use PgBouncer.",
			"over 80% of max_connections are in use, and a rollout needs more"))
	b.Queue(`SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'
		AND xact_start < now() - make_interval(mins => $1::integer))`, longTransactionMinutes,
	).QueryRow(e.foundIf(Warning, "Find it in pg_stat_activity, and end it.",
		fmt.Sprintf("a transaction has been open for over %d minutes, which keeps the outbox from being vacuumed", longTransactionMinutes)))
	return "commits are durable", e.pool.SendBatch(ctx, b).Close()
}

// foundIf records a finding if the row holds true.
func (e *exam) foundIf(level Level, fix, message string) func(pgx.Row) error {
	return func(row pgx.Row) error {
		var holds bool
		err := row.Scan(&holds)
		if holds {
			e.found(level, fix, "%s", message)
		}
		return err
	}
}

func (e *exam) schema(ctx context.Context) (string, error) {
	err := migrations.Check(ctx, e.pool, string(e.Namespace))
	if errors.CodeOf(err) == errors.CodeInvalidState {
		e.found(Problem, "Do as the message says. `consumer migrate --print` gives the SQL for someone else to run.", "%v", err)
		return "", nil
	}
	e.migrated = err == nil
	return "this build can work with it", err
}

// grants checks the privileges of deploy/grants.sql. It names tables by their oids,
// which works without access to the schema.
func (e *exam) grants(ctx context.Context) (string, error) {
	rows, _ := e.pool.Query(ctx, `
		SELECT 'USAGE on schema ' || nspname FROM pg_namespace
		WHERE nspname IN ($1::text, $1::text || '_read') AND NOT has_schema_privilege(oid, 'USAGE')
		UNION ALL
		SELECT string_agg(wanted, ', ') || ' on ' || nspname || '.' || relname
		FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, unnest(CASE
			WHEN relkind = 'v' OR (nspname::text, relname::text) = ($1::text, 'schema_versions') THEN '{SELECT}'
			WHEN nspname = $1::text AND relname IN ('events', 'event_log', 'journal') THEN '{SELECT,INSERT}'
			ELSE '{SELECT,INSERT,UPDATE,DELETE}' END::text[]) AS wanted
		WHERE nspname IN ($1::text, $1::text || '_read') AND relkind IN ('r', 'p', 'v') AND NOT has_table_privilege(c.oid, wanted)
		GROUP BY nspname, relname
		ORDER BY 1 DESC`, string(e.Namespace)) // CollectRows returns the error
	missing, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if len(missing) > 0 {
		e.found(Problem, "Run deploy/grants.sql as the schema's owner.", "this role lacks %s", some(missing))
	}
	return "this role lacks nothing on the tables that exist", err
}

// some lists the first few of many.
func some(items []string) string {
	const most = 5
	if len(items) > most {
		return fmt.Sprintf("%s; and %d more", strings.Join(items[:most], "; "), len(items)-most)
	}
	return strings.Join(items, "; ")
}
