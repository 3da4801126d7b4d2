package runner

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// An Inline queues the statements that keep read models in step with events.
// They run in the events' transaction, with the streams' heads locked. It may be
// called more than once for an event, and only one of those calls is committed.
type Inline func(b *pgx.Batch, events []event.Record) error

// A modelError is a failure of the application's statements, not of Settle's.
type modelError struct{ error }

func (e *modelError) Unwrap() error { return e.error }

// writeModels runs the application's statements in a round trip of their own,
// so that a failure can be told from one of Settle's.
func (r *Runner) writeModels(ctx context.Context, tx *transaction, w *writes) error {
	if r.config.Inline == nil || len(w.events) == 0 {
		return nil
	}
	b := tx.batch()
	if err := r.queueModels(b, w.events); err != nil {
		return &modelError{errors.Repository(errors.CodeModel, "write read models", err)}
	}
	if b.Len() == 0 {
		return nil
	}
	if err := tx.send(ctx, "write read models", b); err != nil {
		return &modelError{err}
	}
	return nil
}

func (r *Runner) queueModels(b *pgx.Batch, events []event.Record) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	return r.config.Inline(b, events)
}
