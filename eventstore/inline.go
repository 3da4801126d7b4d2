package eventstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

// checkNoInlineModel refuses events that a live inline read model handles, since a
// Store cannot run the model. No other model can go live until tx ends.
func (s *Store) checkNoInlineModel(ctx context.Context, tx pgx.Tx, events []event.Record) error {
	if len(events) == 0 {
		return nil
	}
	var model, name string
	err := tx.QueryRow(ctx, s.schema.SQL(`
		SELECT model.name, appended FROM settle.pass_gate(NULL) model, unnest($1::text[]) AS appended
		WHERE coalesce(appended = ANY (model.events), true) LIMIT 1`),
		postgres.Column(events, func(e *event.Record) string { return e.Stream.Aggregate + "." + e.Type })).Scan(&model, &name)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return nil
	case err != nil:
		return postgres.Classify(opAppend, err)
	}
	return newerr.Repository(errors.CodeInvalidState, opAppend, fmt.Errorf(
		"the inline read model %s would miss the event %s: send a command instead, or declare the model with projection.Async", model, name))
}
