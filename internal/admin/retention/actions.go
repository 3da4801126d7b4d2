package retention

import (
	"context"
	"time"
)

// batchActions is how many records of operators' actions one batch deletes.
const batchActions = 5000

// pruneActions deletes the records of what operators did before a time, and adds them to count.
func (p Pruner) pruneActions(ctx context.Context, before time.Time, count *int64) error {
	const op, due = "prune the operators' actions", `FROM settle.operator_actions WHERE acted_at < $1::timestamptz`
	p.Step = nil // they are too few to show progress for
	if p.DryRun {
		return p.batch(ctx, op, `SELECT count(*) `+due, []any{before}, count)
	}
	for n := int64(batchActions); n == batchActions; *count += n {
		err := p.batch(ctx, op, `
			WITH gone AS (DELETE FROM settle.operator_actions WHERE id IN (SELECT id `+due+` ORDER BY id LIMIT $2::integer) RETURNING 1)
			SELECT count(*) FROM gone`, []any{before, batchActions}, &n)
		if err != nil {
			return err
		}
	}
	return nil
}
