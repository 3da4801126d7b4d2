package action

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
)

const (
	// Shown is how many of its items a [Result] has.
	Shown = 100

	// changedAtOnce is how many items one transaction changes.
	changedAtOnce = 500
)

// An Item is a timer or a held message.
type Item interface {
	// Identify returns the item's id, and what the record says about it.
	Identify() (int64, Subject)
}

// A Result says what a change has done, or what a dry run would.
type Result[T Item] struct {
	DryRun bool `json:"dry_run"`
	Count  int  `json:"count"`
	Items  []T  `json:"items"` // the first [Shown]

	// Gone has the ids that were chosen, and are no longer there to be changed.
	Gone []int64 `json:"gone,omitempty"`
}

// A Plan is the items that a filter has matched at one moment. What matches later is left alone.
type Plan[T Item] struct {
	Result[T] // of a dry run
	IDs       []int64
}

// NewPlan takes the ids that an operator has named, if any, those that match, and the first of their items.
func NewPlan[T Item](named, ids []int64, first []T) Plan[T] {
	return Plan[T]{IDs: ids, Result: Result[T]{DryRun: true, Count: len(ids), Items: first, Gone: without(named, ids)}}
}

func without(all, some []int64) []int64 {
	some = slices.Sorted(slices.Values(some))
	return slices.DeleteFunc(slices.Clone(all), func(id int64) bool {
		_, found := slices.BinarySearch(some, id)
		return found
	})
}

// A Change is a statement that changes those of the items in $1 which are still there, and returns them.
type Change[T Item] struct {
	Verb      Verb
	Statement string
	Scan      pgx.RowToFunc[T]
}

// Apply carries out a plan, and puts each item on record in the transaction that changes it.
// After an error, the result has what was done until then.
func (c Change[T]) Apply(ctx context.Context, s Store, plan Plan[T], by By) (Result[T], error) {
	result := Result[T]{Items: []T{}, Gone: slices.Clone(plan.Gone)}
	if err := by.Check(); err != nil {
		return result, err
	}
	for ids := range slices.Chunk(plan.IDs, changedAtOnce) {
		var (
			items   []T
			changed []int64
		)
		err := s.Transact(ctx, "change the outbox", func(tx pgx.Tx) (err error) {
			rows, _ := tx.Query(ctx, s.Schema().SQL(c.Statement), ids)
			items, err = pgx.CollectRows(rows, c.Scan)
			if err != nil {
				return err
			}
			subjects := make([]Subject, len(items))
			changed = make([]int64, len(items))
			for i, item := range items {
				changed[i], subjects[i] = item.Identify()
			}
			return s.Put(ctx, tx, c.Verb, by, subjects...)
		})
		if err != nil {
			return result, err
		}
		result.Count += len(items)
		result.Items = append(result.Items, items[:min(len(items), Shown-len(result.Items))]...)
		result.Gone = append(result.Gone, without(ids, changed)...)
	}
	return result, nil
}
