package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/store/postgres"
)

func (e *exam) erasures(ctx context.Context) (string, error) {
	records, err := erasure.Records(ctx, e.pool, postgres.Schema(e.Namespace))
	records = slices.DeleteFunc(records, func(r erasure.Record) bool { return r.FinishedAt != nil })
	if len(records) > 0 {
		e.found(Warning, "Unless one is running, run `consumer forget --resume`.", "erasures that are unfinished: %d, the oldest since %s",
			len(records), records[0].RequestedAt.UTC().Format(time.RFC3339))
	}
	return "none is unfinished", err
}
