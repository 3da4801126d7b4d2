package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/settle/settle/event"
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

// ForEach returns the callback of a queued query that scans each row into targets, and then calls use.
func ForEach(targets []any, use func() error) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, targets, use)
		return err
	}
}

// Stream returns the target that scans a column with a stream's name into id. NULL gives the zero id.
func Stream(id *event.StreamID) pgtype.TextScanner { return (*streamTarget)(id) }

type streamTarget event.StreamID

func (s *streamTarget) ScanText(name pgtype.Text) error {
	*s = streamTarget(event.ParseStreamID(name.String))
	return nil
}
