package subscription

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// pageEvents is how many positions one transaction of a rebuild covers.
const pageEvents = 2000

// page applies the next events, and reports whether many more are waiting.
func (r *rebuild) page(ctx context.Context, tx pgx.Tx, position int64) (more bool, err error) {
	var end int64
	if err := tx.QueryRow(ctx, r.Schema.SQL(eventlog.SelectEnd)).Scan(&end); err != nil {
		return false, err
	}
	end = max(end, position)
	through := min(position+pageEvents, end)
	logged, err := eventlog.Positions(ctx, tx, r.Schema, eventlog.Logged, position, through)
	if err != nil {
		return false, err
	}
	if err := r.apply(ctx, tx, logged); err != nil {
		return false, err
	}
	r.progress.Done, r.progress.Total = through-r.origin, end-r.origin
	_, err = tx.Exec(ctx, r.Schema.SQL(`UPDATE settle.rebuilds SET position = $2::bigint WHERE subscription = $1::integer`), r.id, through)
	return through < end, err
}

func (r *rebuild) apply(ctx context.Context, tx pgx.Tx, logged []eventlog.Entry) error {
	events, err := eventlog.Pick(ctx, tx, r.Schema, logged, r.model.Events(), eventlog.MaxBulkData)
	if err != nil || len(events) == 0 {
		return err
	}
	// As in a live commit, a statement can also read the other models' tables.
	if _, err := tx.Exec(ctx, prependPath, quote(r.scratch.schema)+", "+quote(ReadSchema(r.Schema))); err != nil {
		return err
	}
	if err := r.write(ctx, tx, events); err != nil {
		return err
	}
	return r.checkConfined(ctx, tx)
}

// write halves events that fail together, until they succeed or the culprit
// stands alone. Folding can break a constraint that each event keeps.
func (r *rebuild) write(ctx context.Context, tx pgx.Tx, events []eventlog.Entry) error {
	err := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return r.writeTogether(ctx, tx, events) })
	if err == nil {
		return nil
	}
	err = classify(fmt.Sprintf("event %d of %q", events[0].Version, events[0].Stream), err)
	if len(events) == 1 || errors.IsRetryable(err) {
		return err
	}
	if err := r.write(ctx, tx, events[:len(events)/2]); err != nil {
		return err
	}
	return r.write(ctx, tx, events[len(events)/2:])
}

func (r *rebuild) writeTogether(ctx context.Context, tx pgx.Tx, events []eventlog.Entry) error {
	var w engine.Writes
	for i := range events {
		e, err := eventlog.Whole(ctx, tx, r.Schema, events[i].Record)
		if err == nil {
			err = r.model.Project(&w, &e)
		}
		if err != nil {
			return err
		}
		if len(e.Data) <= eventlog.MaxBulkData && i < len(events)-1 {
			continue
		}
		b := postgres.NewPinnedBatch()
		if err := r.scratch.queue(b, w.List); err != nil {
			return err
		}
		if err := tx.SendBatch(ctx, b).Close(); err != nil {
			return err
		}
		w.List = nil
	}
	return nil
}

// checkConfined fails if the model's statements wrote to a table that is not one
// of the new ones, such as the outbox. That would repeat an effect.
func (r *rebuild) checkConfined(ctx context.Context, tx pgx.Tx) error {
	var stray *string
	err := tx.QueryRow(ctx, `
		SELECT min(n.nspname || '.' || c.relname)
		FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE l.pid = pg_backend_pid() AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND c.relkind IN ('r', 'p')
		  AND n.nspname NOT IN ($1::text, 'pg_catalog')`, r.scratch.schema).Scan(&stray)
	if err == nil && stray != nil {
		return refuse("read model %s writes to %s, so it cannot be rebuilt: it may write only its own tables, named without a schema", r.model.Name, *stray)
	}
	return err
}
