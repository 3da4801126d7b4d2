package postgres

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// defaultConns covers a consumer's batches, its heartbeat, and loads and
	// operators' queries beside them. The URL's pool_max_conns overrides it.
	defaultConns   = 16
	connectTimeout = 5 * time.Second
)

// Open returns a pool for the URL. The pool connects when first used, to a server that
// takes writes, and fits its connections to that server: see [tuner]. The
// program is listed in pg_stat_activity as application, unless the URL names it.
func Open(ctx context.Context, url, application string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, fmt.Errorf("DATABASE_URL: %w", err) // pgx masks the password
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultConns
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = connectTimeout
	}
	if config.ConnConfig.RuntimeParams["application_name"] == "" {
		config.ConnConfig.RuntimeParams["application_name"] = application
	}
	config.PingTimeout, config.ConnConfig.OnNotice = time.Second, noteUnconfirmed
	RequireWritable(config)
	(&tuner{modeChosen: strings.Contains(url, "default_query_exec_mode")}).install(config)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	return pool, Classify("open the pool", err)
}

// RequireWritable makes a pool pass over servers that take no writes, such as a former
// primary that has come back as a standby. The user's own target_session_attrs wins.
func RequireWritable(config *pgxpool.Config) {
	if config.ConnConfig.ValidateConnect == nil && !choosesServer(config) {
		config.ConnConfig.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
}

func choosesServer(config *pgxpool.Config) bool {
	return strings.Contains(config.ConnString(), "target_session_attrs") || os.Getenv("PGTARGETSESSIONATTRS") != ""
}

// AllowStandby is for tools that may only have to read. It closes a pool from [Open] that has found no
// server which takes writes, and returns one that takes any. The user's own target_session_attrs wins.
func AllowStandby(ctx context.Context, pool *pgxpool.Pool) *pgxpool.Pool {
	config := pool.Config()
	if choosesServer(config) {
		return pool
	}
	config.ConnConfig.ValidateConnect = nil
	standby, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		panic(err) // only a size below one is refused
	}
	pool.Close()
	return standby
}
