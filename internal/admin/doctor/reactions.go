package doctor

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/postgres"
)

func (e *exam) reactions(ctx context.Context) (string, error) {
	var all []obligation.Waiting
	b := &pgx.Batch{}
	obligation.QueueWaiting(b, postgres.Schema(e.Namespace), &all)
	err := e.pool.SendBatch(ctx, b).Close()
	for _, w := range all {
		if w.Reason != "" {
			e.found(Warning, "Run `consumer waiting --handler "+w.Reaction+"`.", "%s has %d events waiting, the oldest for %s. The latest reason: %s",
				w.Reaction, w.Count, time.Since(w.Since).Round(time.Second), w.Reason)
		}
	}
	return "no delivery is failing", err
}
