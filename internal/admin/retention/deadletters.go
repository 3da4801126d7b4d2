package retention

import (
	"context"
	"time"

	"github.com/settle/settle/internal/store/postgres"
)

// batchLetters is how many dead letters one batch looks at.
const batchLetters = 500

// pruneDeadLetters deletes the letters that were closed before a time, with
// their actions, and adds them to count.
func (p Pruner) pruneDeadLetters(ctx context.Context, before time.Time, count *int64) error {
	var first, last, total int64
	err := p.Pool.QueryRow(ctx, p.schema().SQL(`
		SELECT coalesce(min(id), 1), coalesce(max(id), 0), count(*) FROM settle.dead_letters WHERE closed_at < $1::timestamptz`),
		before).Scan(&first, &last, &total)
	if err != nil {
		return postgres.Classify("look for old dead letters", err)
	}
	p.begin("Deleting dead letters", int((total+batchLetters-1)/batchLetters))

	// The DELETE checks each row again, in case it has changed since it was found.
	const closed = `status IN ('resolved', 'discarded') AND closed_at < $3::timestamptz`
	treated := `DELETE FROM settle.dead_letters WHERE id IN (SELECT id FROM due) AND ` + closed + ` RETURNING 1`
	if p.DryRun {
		treated = `SELECT FROM due`
	}
	statement := `
		WITH due AS MATERIALIZED (
			SELECT id FROM settle.dead_letters WHERE id BETWEEN $1::bigint AND $2::bigint AND ` + closed + ` ORDER BY id LIMIT $4::integer
		), treated AS (` + treated + `)
		SELECT coalesce((SELECT max(id) FROM due), $2::bigint) + 1, (SELECT count(*) FROM treated)`
	for first <= last {
		var n int64
		if err := p.batch(ctx, "prune dead letters", statement, []any{first, last, before, batchLetters}, &first, &n); err != nil {
			return err
		}
		*count += n
	}
	return nil
}
