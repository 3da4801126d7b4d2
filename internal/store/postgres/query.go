package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// Select runs one query under [PinPlans], and returns its rows. An error is
// classified as that of op.
func Select[T any](ctx context.Context, db Querier, op string, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	var found []T
	b := NewPinnedBatch()
	b.Queue(sql, args...).Query(CollectInto(&found, scan))
	err := db.SendBatch(ctx, b).Close()
	return found, Classify(op, err)
}

// SelectValue is [Select] for one row of one column.
func SelectValue[T any](ctx context.Context, db Querier, op, sql string, args ...any) (value T, err error) {
	b := NewPinnedBatch()
	b.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(&value) })
	err = db.SendBatch(ctx, b).Close()
	return value, Classify(op, err)
}

// CollectInto returns the callback of a queued query that stores its rows.
func CollectInto[T any](into *[]T, scan pgx.RowToFunc[T]) func(pgx.Rows) error {
	return func(rows pgx.Rows) (err error) {
		*into, err = pgx.CollectRows(rows, scan)
		return err
	}
}
