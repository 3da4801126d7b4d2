package postgres

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// defaultConns covers a consumer's batches, its heartbeat, and loads and
	// operators' queries beside them. The URL's pool_max_conns overrides it.
	defaultConns   = 16
	connectTimeout = 5 * time.Second
)

// Open returns a pool for the URL. The pool connects when first used. The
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
	config.PingTimeout = time.Second
	config.AfterConnect = func(_ context.Context, conn *pgx.Conn) error {
		useColumnCodecs(conn.TypeMap())
		return nil
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	return pool, Classify("open the pool", err)
}
