package postgres

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// A setting is a session setting, and how its value must begin for pgx to read and write values rightly.
type setting struct{ name, value string }

// pinned are the settings that the server reports to its client. Poolers keep those for each
// client, and no others. Setting DateStyle to ISO leaves the order of day and month as it is.
var pinned = []setting{{"client_encoding", "UTF8"}, {"standard_conforming_strings", "on"}, {"DateStyle", "ISO"}}

// selectOddText names the first setting under which pgx would misread a value that travels as text, if there is one.
const selectOddText = `
	SELECT CASE
		WHEN current_setting('bytea_output') <> 'hex' THEN 'bytea_output = hex'
		WHEN current_setting('IntervalStyle') <> 'postgres' THEN 'IntervalStyle = postgres'
		WHEN current_setting('extra_float_digits')::integer < 1 THEN 'extra_float_digits = 1'
		WHEN current_setting('array_nulls') <> 'on' THEN 'array_nulls = on'
		ELSE '' END`

// A tuner fits a pool's connections to the server, and to any pooler before it.
type tuner struct {
	modeChosen bool        // the URL has a default_query_exec_mode
	describe   atomic.Bool // new connections use cache_describe, which needs no prepared statement and sends values in binary
}

const unfitKey = "settle.unfit" // marks a connection whose mode has turned out not to work

func (t *tuner) install(config *pgxpool.Config) {
	config.BeforeConnect = func(_ context.Context, config *pgx.ConnConfig) error {
		if t.describe.Load() {
			config.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
		}
		return nil
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		useColumnCodecs(conn.TypeMap())
		ctx, cancel := context.WithTimeout(ctx, connectTimeout)
		defer cancel()
		works, err := t.modeWorks(ctx, conn)
		if err == nil && !works {
			t.describe.Store(true)
			conn.PgConn().CustomData()[unfitKey] = true
		}
		return err
	}
	// A reload of the server's configuration can change a setting at any time, so each use looks.
	config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
		if conn.PgConn().CustomData()[unfitKey] != nil {
			return false, nil
		}
		for _, s := range pinned {
			if s.holds(conn) {
				continue
			}
			if err := conn.PgConn().Exec(ctx, "SET "+s.name+" = '"+s.value+"'").Close(); err != nil {
				return false, err
			}
		}
		return true, nil
	}
}

func (s setting) holds(conn *pgx.Conn) bool {
	return strings.HasPrefix(conn.PgConn().ParameterStatus(s.name), s.value)
}

// modeWorks reports whether the connection's way of running queries suits what it is connected to.
func (t *tuner) modeWorks(ctx context.Context, conn *pgx.Conn) (bool, error) {
	switch mode := conn.Config().DefaultQueryExecMode; {
	case sendsText(mode):
		odd, err := selectText(ctx, conn, selectOddText)
		return odd == "", err
	case mode == pgx.QueryExecModeCacheDescribe, mode == pgx.QueryExecModeCacheStatement && t.modeChosen:
		return true, nil
	default:
		backend, err := selectText(ctx, conn, `SELECT pg_backend_pid()`)
		if direct := backend == fmt.Sprint(conn.PgConn().PID()); direct || err != nil { // a pooler makes its own ids up
			return true, err
		}
		if mode == pgx.QueryExecModeDescribeExec { // it relies on one server connection across two round trips
			return false, nil
		}
		return keepsStatements(ctx, conn)
	}
}

func sendsText(mode pgx.QueryExecMode) bool {
	return mode == pgx.QueryExecModeExec || mode == pgx.QueryExecModeSimpleProtocol
}

// keepsStatements reports whether a pooler looks after prepared statements. One that does gives them names of its own.
func keepsStatements(ctx context.Context, conn *pgx.Conn) (bool, error) {
	link, name := conn.PgConn(), "settle_"+rand.Text()
	if err := link.Exec(ctx, "BEGIN").Close(); err != nil {
		return false, err
	}
	if _, err := link.Prepare(ctx, name, "SELECT 1", nil); err != nil {
		return false, err
	}
	found, err := selectText(ctx, conn, `SELECT count(*) FROM pg_prepared_statements WHERE name = '`+name+`'`)
	return found == "0", errors.Join(err, link.Deallocate(ctx, name), link.Exec(ctx, "ROLLBACK").Close())
}

// selectText runs a query of one value in the simple protocol, which works whatever the settings are.
func selectText(ctx context.Context, conn *pgx.Conn, sql string) (string, error) {
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil {
		return "", err
	}
	return string(results[0].Rows[0][0]), nil
}

// CheckSession returns a permanent error that names the setting, if values would be garbled on
// a pool's connections. Only a pool that [Open] has not made can fail.
func CheckSession(ctx context.Context, pool *pgxpool.Pool) error {
	const op = "check the session's settings"
	var needed string
	err := pool.AcquireFunc(ctx, func(c *pgxpool.Conn) (err error) {
		settings := pinned[:1] // the others matter only to values that travel as text
		if sendsText(c.Conn().Config().DefaultQueryExecMode) {
			settings = pinned
			needed, err = selectText(ctx, c.Conn(), selectOddText)
		}
		for _, s := range settings {
			if !s.holds(c.Conn()) {
				needed = s.name + " = " + s.value
			}
		}
		return err
	})
	if err == nil && needed != "" {
		return newerr.Storage(errors.Permanent, op, fmt.Errorf("the pool's connections to PostgreSQL need %s; set that for the role, or let Settle connect from a URL", needed))
	}
	return Classify(op, err)
}
