package waiting

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/waits"
)

// askedAtOnce is how many waits one transaction marks, and puts on record.
const askedAtOnce = 2000

// A Result says for how many waits a try has been asked, or would be.
type Result struct {
	DryRun   bool `json:"dry_run"`
	Count    int  `json:"count"`
	Retrying int  `json:"retrying"` // of Count: those whose try spends an attempt
	Held     int  `json:"held"`     // of Count: those that are paused or have no consumer, and are tried when that ends
}

// TryNow asks for one try of each wait that matches a filter. The consumers hear of it within a second. The try
// counts like any other, and a reaction's limits on calls still hold. After an error, the result has what was done until then.
func (s Service) TryNow(ctx context.Context, f Filter, by action.By, dryRun bool) (Result, error) {
	result, began := Result{DryRun: dryRun}, time.Now()
	if err := by.Check(); err != nil {
		return result, err
	}
	for cursor := ""; ; {
		page, err := s.List(ctx, f, cursor, askedAtOnce)
		if err == nil && !dryRun && len(page.Waits) > 0 {
			err = s.ask(ctx, by, page.Waits)
		}
		if err != nil {
			return result, err
		}
		result.add(page.Waits)
		if page.Next == "" || page.Waits[askedAtOnce-1].Since.After(began) { // new failures could keep it going
			return result, nil
		}
		cursor = page.Next
	}
}

func (r *Result) add(list []Wait) {
	r.Count += len(list)
	for i := range list {
		if list[i].State == waits.Retrying {
			r.Retrying++
		}
		if list[i].HeldBy != "" {
			r.Held++
		}
	}
}

func (s Service) ask(ctx context.Context, by action.By, list []Wait) error {
	store := action.Store(s)
	parts := postgres.Column(list, func(w *Wait) int32 { return w.place.Part })
	numbers := postgres.Column(list, func(w *Wait) int64 { return w.place.Number })
	lanes := postgres.Column(list, func(w *Wait) []byte { return w.place.Lane })
	return store.Transact(ctx, "ask for a try", func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, store.Schema().SQL(`
			WITH asked AS (SELECT * FROM unnest($1::integer[], $2::bigint[], $3::bytea[]) AS a (part, number, lane)),
			commands AS (
				UPDATE settle.waits w SET asked_at = clock_timestamp(), heard = false
				FROM asked a WHERE (w.partition, w.sequence) = (a.part, a.number))
			UPDATE settle.held_events h SET due_at = now() FROM asked a
			WHERE (h.copy, h.stream, h.version) = (-a.part, CASE WHEN a.part < 0 THEN convert_from(a.lane, 'UTF8') END COLLATE "C", a.number)
			  AND h.due_at > now()`), parts, numbers, lanes)
		if err != nil {
			return err
		}
		return store.Put(ctx, tx, action.TryNow, by, postgres.Column(list, subjectOf)...)
	})
}

func subjectOf(w *Wait) action.Subject {
	return action.Subject{Aggregate: w.Aggregate, AggregateID: w.AggregateID, MessageID: w.CommandID, Target: fmt.Sprintf("%s %s", w.Kind, w.Handler)}
}
