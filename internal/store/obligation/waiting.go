package obligation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

// Waiting sums up the open obligations of one reaction, or those of no reaction.
type Waiting struct {
	Reaction      string  `json:"reaction,omitempty"`
	Count         int64   `json:"count"`
	Sent          int64   `json:"sent"`    // of Count, those that are in the command stream
	Failing       int64   `json:"failing"` // of Count, those that have failed and will be tried again
	OldestSeconds float64 `json:"oldest_seconds"`
	Reason        string  `json:"reason,omitempty"` // of the latest failure
}

// Summarize returns a Waiting for each reaction that has open obligations, by name,
// after the one for all other obligations, if there are any.
func Summarize(ctx context.Context, db postgres.Querier, schema postgres.Schema) ([]Waiting, error) {
	rows, _ := db.Query(ctx, schema.SQL(`
		SELECT coalesce(reaction, ''), count(*), count(sequence), count(reason), greatest(extract(epoch FROM now() - min(created_at)), 0)::float8,
		       coalesce((max(ARRAY[to_char(failed_at AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS'), reason]) FILTER (WHERE reason IS NOT NULL))[2], '')
		FROM settle.obligations GROUP BY 1 ORDER BY 1`))
	waiting, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Waiting])
	return waiting, postgres.Classify("count the obligations", err)
}
