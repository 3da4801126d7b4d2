package obligation

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

// Waiting sums up the open deliveries to one reaction.
type Waiting struct {
	Reaction string
	Count    int64
	Since    time.Time // when the oldest one's event was recorded
	Reason   string    // of the latest failure; empty if none of them has failed
}

// QueueWaiting reads a Waiting for each reaction that has open deliveries.
func QueueWaiting(b *pgx.Batch, schema postgres.Schema, into *[]Waiting) {
	b.Queue(schema.SQL(`
		SELECT reaction, count(*), min(created_at) AT TIME ZONE 'UTC',
		       coalesce((max(ARRAY[to_char(failed_at AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS'), reason]) FILTER (WHERE reason IS NOT NULL))[2], '')
		FROM settle.obligations WHERE reaction IS NOT NULL GROUP BY reaction`),
	).Query(postgres.CollectInto(into, pgx.RowToStructByPos[Waiting]))
}

// CountSentDeliveries returns how many messages of the command stream are deliveries to reactions.
func CountSentDeliveries(ctx context.Context, db postgres.Querier, schema postgres.Schema) (int64, error) {
	return postgres.SelectValue[int64](ctx, db, "count the deliveries to reactions",
		schema.SQL(`SELECT count(sequence) FROM settle.obligations WHERE reaction IS NOT NULL`))
}
