package status

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Hold says whether an operator has paused the service.
type Hold struct {
	Paused   bool      `json:"paused"`
	PausedAt time.Time `json:"paused_at,omitzero"`
	PausedBy string    `json:"paused_by,omitempty"`
}

const selectHold = `SELECT paused_at, coalesce(paused_by, '') FROM settle.service`

func (h *Hold) scan(row pgx.Row) error {
	var at *time.Time
	err := row.Scan(&at, &h.PausedBy)
	h.Paused = at != nil
	if h.Paused {
		h.PausedAt = at.UTC()
	}
	return err
}

// Pause stops every consumer from starting work, from its next heartbeat on.
// Commands wait in the stream and spend no attempts, and the relay goes on. It
// reports false if the service was paused already, and that pause then stands.
func Pause(ctx context.Context, db postgres.Querier, namespace wire.Namespace, actor string) (hold Hold, changed bool, err error) {
	return change(ctx, db, namespace, "pause", `UPDATE settle.service SET paused_at = now(), paused_by = $1::text WHERE paused_at IS NULL`,
		wire.Printable(actor, wire.MaxIDBytes))
}

// Resume undoes [Pause]. It reports false if the service was not paused.
func Resume(ctx context.Context, db postgres.Querier, namespace wire.Namespace) (hold Hold, changed bool, err error) {
	return change(ctx, db, namespace, "resume", `UPDATE settle.service SET paused_at = NULL, paused_by = NULL WHERE paused_at IS NOT NULL`)
}

func change(ctx context.Context, db postgres.Querier, namespace wire.Namespace, op, update string, args ...any) (hold Hold, changed bool, err error) {
	schema := postgres.Schema(namespace)
	b := &pgx.Batch{}
	b.Queue(schema.SQL(`WITH changed AS (`+update+` RETURNING 1) SELECT EXISTS (SELECT FROM changed)`), args...).
		QueryRow(func(row pgx.Row) error { return row.Scan(&changed) })
	b.Queue(schema.SQL(selectHold)).QueryRow(hold.scan)
	err = db.SendBatch(ctx, b).Close()
	return hold, changed, postgres.Classify(op, err)
}
