package action

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Store is the database of the namespace that an operator works on. It needs no running process.
type Store struct {
	Pool      *pgxpool.Pool
	Namespace wire.Namespace
}

// Schema returns the namespace's schema.
func (s Store) Schema() postgres.Schema { return postgres.Schema(s.Namespace) }

// Query runs a query that is planned for its arguments, so that a filter which is not set costs nothing.
func Query[T any](ctx context.Context, s Store, op string, scan pgx.RowToFunc[T], sql string, args pgx.NamedArgs) (found []T, err error) {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true)`)
	b.Queue(s.Schema().SQL(sql), args).Query(postgres.CollectInto(&found, scan))
	err = s.Pool.SendBatch(ctx, b).Close()
	return found, postgres.Classify(op, err)
}

// Transact runs a transaction that gives way to consumers and relays, and tries it again if it had to.
func (s Store) Transact(ctx context.Context, op string, work func(pgx.Tx) error) error {
	const attempts = 20
	gaveWay := func(err error) bool { return errors.CodeOf(err) == errors.CodeLockBusy || postgres.IsContention(err) }
	return wait.Retry(ctx, backoff.WithMaxRetries(wait.Backoff(20*time.Millisecond, time.Second), attempts), gaveWay, func() error {
		return postgres.Classify(op, pgx.BeginTxFunc(ctx, s.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `
				SELECT set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true),
				       set_config('lock_timeout', '200ms', true), set_config('idle_in_transaction_session_timeout', '10s', true)`)
			if err != nil {
				return err
			}
			return work(tx)
		}))
	})
}
