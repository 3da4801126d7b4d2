package consumer

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/subscription"
)

// writeModels runs the application's statements in a round trip of their own,
// so that a failure can be told from one of Settle's.
func (r *Runner) writeModels(ctx context.Context, tx *transaction, w *writes) error {
	if len(w.events) == 0 && w.deliveries.Empty() {
		return nil
	}
	if !tx.begun { // no head was locked, so the gate has not answered yet
		if err := tx.send(ctx, "begin", tx.batch()); err != nil {
			return err
		}
	}
	if err := tx.models.Admit(w.deliveries); err != nil {
		return err
	}
	b := tx.batch()
	if err := queueModels(b, tx.models, w); err != nil {
		return newerr.Repository(errors.CodeModel, "write read models", err)
	}
	if b.Len() == 0 {
		return nil
	}
	err := tx.send(ctx, "write read models", b)
	if len(w.projected) > 0 {
		return subscription.NoOutage(err)
	}
	return err
}

func queueModels(b *pgx.Batch, models *subscription.Gate, w *writes) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	return models.QueueWrites(b, w.events, w.projected)
}

// Event implements [engine.EventEnv].
func (e env) Event(_ context.Context, in engine.Input) (*engine.Delivery, error) {
	defer e.call.waitForStorage()()
	ctx, cancel := context.WithTimeout(e.round.ctx, statementTimeout)
	defer cancel()
	return e.round.deliveries.Get(ctx, e.round.runner.config.Pool, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
}
