package eventlog

import (
	"context"
	"fmt"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// MaxBulkData is the most data that an event may have to be read along with
// others. A larger one is read alone, when its turn comes.
const MaxBulkData = 16 << 10

// Whole returns a loaded event with its data, however large.
func Whole(ctx context.Context, db postgres.Querier, schema postgres.Schema, e event.Record) (event.Record, error) {
	const maxFieldBytes = 1 << 30 // PostgreSQL's
	if e.Data != nil {
		return e, nil
	}
	err := Load(ctx, db, schema, []*event.Record{&e}, maxFieldBytes)
	return e, err
}

// Pick loads those of the logged events that have one of the names.
func Pick(ctx context.Context, db postgres.Querier, schema postgres.Schema, logged []Entry, names []engine.EventName, maxData int) ([]Entry, error) {
	wanted, sources := map[engine.EventName]bool{}, map[string]bool{}
	for _, name := range names {
		wanted[name], sources[name.Aggregate] = true, true
	}
	var records []*event.Record
	for i := range logged {
		if sources[logged[i].Stream.Aggregate] {
			records = append(records, &logged[i].Record)
		}
	}
	if len(records) == 0 {
		return nil, nil
	}
	if err := Load(ctx, db, schema, records, maxData); err != nil {
		return nil, err
	}
	picked := make([]Entry, 0, len(records))
	for i := range logged {
		switch e := &logged[i]; {
		case wanted[engine.NameOf(&e.Record)]:
			picked = append(picked, *e)
		case e.Type == "" && sources[e.Stream.Aggregate]:
			return nil, Missing(&e.Record)
		}
	}
	return picked, nil
}

// Missing returns the error for a loaded event that does not exist.
func Missing(e *event.Record) error {
	return Deleted(fmt.Sprintf("event %d of %q", e.Version, e.Stream))
}
