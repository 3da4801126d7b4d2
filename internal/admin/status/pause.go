package status

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Hold says whether an operator has paused the service, or one reaction or read model.
type Hold struct {
	Name     string    `json:"name,omitempty"` // of the reaction or read model
	Paused   bool      `json:"paused"`
	PausedAt time.Time `json:"paused_at,omitzero"`
	PausedBy string    `json:"paused_by,omitempty"`
}

// A HoldChange is the result of [Pause] or [Resume].
type HoldChange struct {
	Hold
	Changed bool `json:"changed"`

	// StillPaused has the reactions, sources and read models whose own pauses outlast a resume of the service.
	StillPaused []Hold `json:"still_paused,omitempty"`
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

// Pause stops every consumer from starting work, from its next heartbeat on: all
// work if name is empty, and otherwise that of one reaction, source or async read model.
// Work waits and spends no attempts, and the relay goes on. Changed is false
// if there was a pause already, which then stands.
func Pause(ctx context.Context, db postgres.Querier, namespace wire.Namespace, name, actor string) (HoldChange, error) {
	actor = wire.Printable(actor, wire.MaxIDBytes)
	if name == "" {
		return change(ctx, db, namespace, name, `UPDATE settle.service SET paused_at = now(), paused_by = $1::text WHERE paused_at IS NULL`, actor)
	}
	if err := checkPausable(ctx, db, postgres.Schema(namespace), name); err != nil {
		return HoldChange{}, err
	}
	return change(ctx, db, namespace, name, `INSERT INTO settle.paused_subscriptions (name, paused_by) VALUES ($1::text, $2::text) ON CONFLICT DO NOTHING`, name, actor)
}

// Resume undoes [Pause]. Changed is false if there was no such pause.
func Resume(ctx context.Context, db postgres.Querier, namespace wire.Namespace, name string) (HoldChange, error) {
	if name == "" {
		return change(ctx, db, namespace, name, `UPDATE settle.service SET paused_at = NULL, paused_by = NULL WHERE paused_at IS NOT NULL`)
	}
	if err := checkPausable(ctx, db, postgres.Schema(namespace), name); err != nil {
		return HoldChange{}, err
	}
	return change(ctx, db, namespace, name, `DELETE FROM settle.paused_subscriptions WHERE name = $1::text`, name)
}

// checkPausable returns a not_found error unless name is a reaction, a source or an async model, or is paused.
func checkPausable(ctx context.Context, db postgres.Querier, schema postgres.Schema, name string) error {
	rows, _ := db.Query(ctx, schema.SQL(`
		SELECT name FROM settle.subscriptions WHERE kind <> 'inline' UNION SELECT name FROM settle.sources
		UNION SELECT name FROM settle.paused_subscriptions ORDER BY name`))
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || slices.Contains(names, name) {
		return postgres.Classify("list the reactions and read models", err)
	}
	return newerr.Repository(errors.CodeNotFound, "", fmt.Errorf(
		"%.80q is no reaction, source or async read model; the service has %s. An inline model is part of each commit, and pauses only with the service",
		name, cmp.Or(strings.Join(names, ", "), "none")))
}

func change(ctx context.Context, db postgres.Querier, namespace wire.Namespace, name, update string, args ...any) (hold HoldChange, err error) {
	schema := postgres.Schema(namespace)
	b := &pgx.Batch{}
	b.Queue(schema.SQL(`WITH changed AS (`+update+` RETURNING 1) SELECT EXISTS (SELECT FROM changed)`), args...).
		QueryRow(func(row pgx.Row) error { return row.Scan(&hold.Changed) })
	if name == "" {
		b.Queue(schema.SQL(selectHold)).QueryRow(hold.scan)
		queueHolds(b, schema, &hold.StillPaused)
	} else {
		b.Queue(schema.SQL(`SELECT max(paused_at), coalesce(max(paused_by), '') FROM settle.paused_subscriptions WHERE name = $1::text`), name).QueryRow(hold.scan)
	}
	hold.Name = name
	err = db.SendBatch(ctx, b).Close()
	if hold.Paused {
		hold.StillPaused = nil
	}
	return hold, postgres.Classify("change the pause", err)
}

// queueHolds reads the pauses of reactions and read models.
func queueHolds(b *pgx.Batch, schema postgres.Schema, holds *[]Hold) {
	b.Queue(schema.SQL(`SELECT name, true, paused_at, paused_by FROM settle.paused_subscriptions ORDER BY name`)).Query(postgres.CollectInto(holds, pgx.RowToStructByPos[Hold]))
}
