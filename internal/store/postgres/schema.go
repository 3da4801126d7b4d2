// Package postgres is Settle's adapter to PostgreSQL: the pool, the schema that
// statements run in, and the classes of the server's errors.
package postgres

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/internal/wire"
)

// A Schema is the PostgreSQL schema of a namespace.
type Schema wire.Namespace

// ParseSchema checks a namespace and returns its schema.
func ParseSchema(namespace string) (Schema, error) {
	n, err := wire.ParseNamespace(namespace)
	return Schema(n), err
}

// Name returns the schema's name, unquoted.
func (s Schema) Name() string { return string(s) }

// SQL points a statement that is written for the schema "settle" at s. Naming
// the schema in each statement, and not in search_path, works in a caller's
// transaction and through a connection pooler.
func (s Schema) SQL(statement string) string {
	return strings.ReplaceAll(statement, "settle.", `"`+string(s)+`".`)
}

// A Querier is a pool, a connection or a transaction.
type Querier interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults
}

// PinPlans makes the rest of a transaction, or of a batch outside one, use
// index scans and plans that are made once. Without it, a statement first
// prepared on an empty table can go on scanning that table as it fills.
const PinPlans = `SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
	set_config('plan_cache_mode', 'force_generic_plan', true)`

// NewPinnedBatch returns a batch that starts with [PinPlans].
func NewPinnedBatch() *pgx.Batch {
	b := &pgx.Batch{}
	b.Queue(PinPlans)
	return b
}
