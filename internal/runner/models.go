package runner

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/journal"
	"github.com/settle/settle/internal/subscription"
)

// An Inline queues statements of its own, after those of the registry's read models.
// They run in the events' transaction, with the streams' heads locked. It may be
// called more than once for an event, and only one of those calls is committed.
type Inline func(b *pgx.Batch, events []event.Record) error

// writeModels runs the application's statements in a round trip of their own,
// so that a failure can be told from one of Settle's.
func (r *Runner) writeModels(ctx context.Context, tx *transaction, w *writes) error {
	if len(w.events)+len(w.projected) == 0 {
		return nil
	}
	if !tx.begun { // no head was locked, so the gate has not answered yet
		if err := tx.send(ctx, "begin", tx.batch()); err != nil {
			return err
		}
	}
	b := tx.batch()
	if err := r.queueModels(b, tx.models, w); err != nil {
		return errors.Repository(errors.CodeModel, "write read models", err)
	}
	if b.Len() == 0 {
		return nil
	}
	return tx.send(ctx, "write read models", b)
}

func (r *Runner) queueModels(b *pgx.Batch, models *subscription.Gate, w *writes) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	if err := models.QueueWrites(b, w.events, w.projected); err != nil || r.config.Inline == nil || len(w.events) == 0 {
		return err
	}
	return r.config.Inline(b, w.events)
}

// Event implements [engine.EventEnv].
func (e env) Event(_ context.Context, in engine.Input) (*engine.Delivery, error) {
	defer e.call.waitForStorage()()
	ctx, cancel := context.WithTimeout(e.round.ctx, statementTimeout)
	defer cancel()
	return e.round.deliveries.Get(ctx, e.round.runner.config.Pool, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
}
