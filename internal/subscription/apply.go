package subscription

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// maxLargeBytes bounds the data of the large events that a turn has in memory, apart from the last one.
const maxLargeBytes = 8 << 20

// An EventID names an event by its place in its stream.
type EventID struct {
	Stream  event.StreamID `json:"stream"`
	Version int64          `json:"version"`
}

// String returns the form that `projections skip` takes.
func (id EventID) String() string { return fmt.Sprintf("%s@%d", id.Stream, id.Version) }

// A change is what the model makes of one event: writes, or an error.
type change struct {
	eventlog.Entry
	writes []engine.Write
	err    error
}

func (c *change) id() EventID { return EventID{c.Stream, c.Version} }

// project runs the model on a first part of the events, which has at least one. The
// model runs in a goroutine of its own, which is abandoned if it does not return.
func (t *turn) project(ctx context.Context, events []eventlog.Entry) ([]change, error) {
	for i, size := 0, 0; i < len(events); i++ {
		if events[i].Data != nil {
			continue
		}
		whole, err := eventlog.Whole(ctx, t.tx, t.Schema, events[i].Record)
		if err != nil {
			return nil, err
		}
		events[i].Record, size = whole, size+len(whole.Data)
		if size > maxLargeBytes {
			events = events[:i+1]
		}
	}
	running, abandon := context.WithCancel(ctx)
	defer abandon()
	results := make(chan change, len(events))
	go t.run(running, events, results)

	changes := make([]change, 0, len(events))
	ticker := time.NewTicker(min(time.Second, t.timeout()/4+1))
	defer ticker.Stop()
	for seen, since := 0, time.Now(); ; {
		select {
		case c, more := <-results:
			if !more {
				return changes, ctx.Err()
			}
			changes = append(changes, c)
		case <-ctx.Done():
			return nil, ctx.Err()
		case now := <-ticker.C:
			if len(changes) > seen {
				seen, since = len(changes), now
			}
			if now.Sub(since) >= t.timeout() && len(results) == 0 && seen < len(events) {
				late := newerr.Handler(errors.CodeTimeout, fmt.Errorf("read model %s did not return within %s", t.model.Name, t.timeout()))
				return append(changes, change{Entry: events[seen], err: late}), nil
			}
			if err := execDDL(ctx, t.tx, `SELECT`); err != nil { // a silent transaction is taken for a frozen process's
				return nil, err
			}
		}
	}
}

// run sends each event's change to results, until the turn's time is up, and closes it.
func (t *turn) run(ctx context.Context, events []eventlog.Entry, results chan<- change) {
	var (
		current *eventlog.Entry
		w       engine.Writes // one for all events, since it numbers them
	)
	defer func() {
		if current != nil {
			results <- change{Entry: *current, err: newerr.Handler(errors.CodePanic, fmt.Errorf("read model %s called runtime.Goexit", t.model.Name))}
		}
		close(results)
	}()
	for i := range events {
		current = &events[i]
		err := t.model.Project(&w, &current.Record)
		results <- change{Entry: *current, writes: w.Take(), err: err}
		current = nil
		if ctx.Err() != nil || time.Now().After(t.deadline) {
			return
		}
	}
}

// writeNext writes as many changes from the start as go together, and returns how
// many that is. If the first one fails by itself, it returns 0 and sets its err.
func (t *turn) writeNext(ctx context.Context, changes []change) (int, error) {
	for {
		group := changes[:min(t.group, len(changes))]
		for i := range group {
			if known := t.fatal[group[i].id()]; known != nil {
				group[i].err = known
			}
			if group[i].err != nil {
				group = group[:i]
				break
			}
		}
		if len(group) == 0 {
			return 0, nil
		}
		failure, err := t.write(ctx, writesOf(group))
		switch {
		case failure == nil && err == nil:
			t.group = min(2*t.group, t.maxGroup)
			return len(group), nil
		case failure == nil:
			return 0, err
		case err != nil && len(group) == 1:
			t.fatal[group[0].id()] = failure
			return 0, errAgain
		case err != nil, len(group) > 1 && postgres.State(failure) == stateCancelled: // the turn has no connection, or no time
			t.maxGroup = len(group) / 2
			return 0, errAgain
		case len(group) == 1:
			group[0].err = failure
			return 0, nil
		}
		t.group = len(group) / 2
	}
}

func writesOf(changes []change) []engine.Write {
	writes := make([]engine.Write, 0, len(changes))
	for i := range changes {
		writes = append(writes, changes[i].writes...)
	}
	return writes
}

// write makes all the writes or none. It returns a failure if they are at fault,
// and an error if the transaction cannot go on. It can return both, since pgx
// closes the connection over an argument that it cannot encode.
func (t *turn) write(ctx context.Context, writes []engine.Write) (failure, err error) {
	t.savepoints++
	t.statements = t.statements || slices.ContainsFunc(writes, func(w engine.Write) bool { return w.Table == "" })
	if err := execDDL(ctx, t.tx, `SAVEPOINT events`); err != nil {
		return nil, err
	}
	failure = t.send(ctx, writes)
	switch state := postgres.State(failure); {
	case failure == nil:
		return nil, nil
	case state == stateCancelled && ctx.Err() == nil: // by the statement's time limit
	case errors.IsRetryable(classify("", failure)):
		return nil, failure
	}
	return modelFailure(failure), execDDL(ctx, t.tx, `ROLLBACK TO events; RELEASE events`)
}

func (t *turn) send(ctx context.Context, writes []engine.Write) (err error) {
	defer func() {
		if p := recover(); p != nil { // in an argument's own encoder
			_ = t.tx.Conn().Close(ctx) // it may be in mid-message
			err = newerr.Repository(errors.CodeModel, "read model "+t.model.Name, fmt.Errorf("panic: %v", p))
		}
	}()
	b := &pgx.Batch{}
	if err := t.target(t.copy).queue(b, writes); err != nil {
		return err
	}
	b.Queue(`RELEASE events`)
	return t.tx.SendBatch(ctx, b).Close()
}

// modelFailure gives the code model to a statement that names a missing table or lacks a grant.
func modelFailure(err error) error {
	if isBadStatement(err) {
		return newerr.Repository(errors.CodeModel, "", err)
	}
	return classify("", err)
}

// checkConfined fails if a copy that is not live has written to another table, such
// as the outbox. That would repeat an effect.
func (t *turn) checkConfined(ctx context.Context) error {
	if t.copy.Live || !t.statements {
		return nil
	}
	var stray *string
	err := t.tx.QueryRow(ctx, `
		SELECT min(n.nspname || '.' || c.relname)
		FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE l.pid = pg_backend_pid() AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND c.relkind IN ('r', 'p')
		  AND n.nspname <> 'pg_catalog' AND NOT starts_with(n.nspname, $1::text || ' copy ')
		  AND NOT (n.nspname = $1::text AND c.relname IN ('held_events', 'model_copies'))`, t.Schema.Name()).Scan(&stray)
	if err == nil && stray != nil {
		return refuse("read model %s writes to %s, so it cannot be rebuilt: it may write only its own tables, named without a schema", t.model.Name, *stray)
	}
	return err
}
