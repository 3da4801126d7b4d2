package subscription

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
)

// maxLargeBytes bounds the data of the large events that a turn has in memory, apart from the last one or its command.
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

// needsNewerBuild reports whether an event has failed only because it has a version or a form that this build does not know.
func (t *turn) needsNewerBuild(ctx context.Context, c *change) (bool, error) {
	if _, unknown := errors.AsType[*engine.Unknown](c.err); unknown || c.err == nil {
		return unknown, nil
	}
	return releases.Store{DB: t.tx, Schema: t.Schema, Registry: t.Registry}.Superseded(ctx, c.err)
}

// beforeUnknown returns the changes before the first event that needs a newer build, and notes that event.
func (t *turn) beforeUnknown(ctx context.Context, changes []change) ([]change, error) {
	for i := range changes {
		switch newer, err := t.needsNewerBuild(ctx, &changes[i]); {
		case err != nil:
			return nil, err
		case newer:
			t.unknown = new(changes[i])
			for i > 0 && t.together(&changes[i-1].Entry, &changes[i].Entry) {
				i--
			}
			return changes[:i], nil
		}
	}
	return changes, nil
}

// project runs the model on a first part of the events, which has at least one. The
// model runs in a goroutine of its own, which is abandoned if it does not return.
func (t *turn) project(ctx context.Context, events []eventlog.Entry) ([]change, error) {
	for i, size := 0, 0; i < len(events); i++ {
		if size > maxLargeBytes && !t.together(&events[i-1], &events[i]) {
			events = events[:i]
			break
		}
		if events[i].Data != nil {
			continue
		}
		whole, err := eventlog.Whole(ctx, t.tx, t.Schema, events[i].Record)
		if err != nil {
			return nil, err
		}
		events[i].Record, size = whole, size+len(whole.Data)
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
			if err := execDDL(ctx, t.tx, `SELECT`); err != nil { // or the idle transaction would be ended, as if this process had frozen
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
		err := t.model.Project(&w, &current.Record, nil)
		results <- change{Entry: *current, writes: w.Take(), err: err}
		current = nil
		inside := i+1 < len(events) && t.together(&events[i], &events[i+1])
		if ctx.Err() != nil || !inside && time.Now().After(t.deadline) {
			return
		}
	}
}

// writeNext writes as many changes from the start as go together, and returns how
// many that is. If the first one fails by itself, it returns 0 and sets its err.
func (t *turn) writeNext(ctx context.Context, changes []change) (int, error) {
	for {
		group := t.nextGroup(changes)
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
		if failure != nil {
			t.splitCommand(group)
		}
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
	if err := execDDL(ctx, t.tx, `SAVEPOINT events`); err != nil {
		return nil, err
	}
	failure = t.send(ctx, writes)
	switch {
	case failure == nil:
		return nil, nil
	case errors.IsRetryable(classify("", failure)) && (ctx.Err() != nil || !dataCanCause(failure)):
		return nil, failure
	}
	err = execDDL(ctx, t.tx, `ROLLBACK TO events; RELEASE events`)
	if err == nil && (isBadStatement(failure) || postgres.IsOutage(failure)) && !t.canWrite(ctx) {
		return nil, failure
	}
	return modelFailure(failure), err
}

// dataCanCause reports whether a failure that may pass can also be an event's own: a statement's
// time limit, an object in the wrong state, or an internal error, as extensions report bad input.
func dataCanCause(failure error) bool {
	state := postgres.State(failure)
	return !postgres.IsFatal(failure) && (state == stateCancelled || state == stateNotReady || strings.HasPrefix(state, classInternal))
}

// canWrite reports whether the copy's tables exist, and this role may write them. Otherwise no event is to blame.
func (t *turn) canWrite(ctx context.Context) (can bool) {
	err := t.tx.QueryRow(ctx, `
		SELECT bool_and(has_table_privilege(name, privilege))
		FROM unnest($1::text[]) AS name, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege`, t.target(t.copy).qualifiedNames()).Scan(&can)
	return err == nil && can
}

func (t *turn) send(ctx context.Context, writes []engine.Write) (err error) {
	defer func() {
		if p := recover(); p != nil { // in an argument's own encoder
			_ = t.tx.Conn().Close(ctx) // a message to the server may be half sent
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
// as the outbox, by a statement or a trigger. That would repeat an effect.
func (t *turn) checkConfined(ctx context.Context) error {
	if t.copy.Live || t.savepoints == 0 {
		return nil
	}
	var stray *string
	err := t.tx.QueryRow(ctx, `
		SELECT min(n.nspname || '.' || c.relname)
		FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE l.pid = pg_backend_pid() AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND c.relkind IN ('r', 'p')
		  AND n.nspname <> 'pg_catalog' AND NOT starts_with(n.nspname, $1::text || ' copy ')
		  AND NOT (n.nspname = $1::text AND c.relname IN ('held_events', 'omitted_events', 'model_copies'))`, t.Schema.Name()).Scan(&stray)
	if err == nil && stray != nil {
		return newerr.InvalidState("read model %s writes to %s, so it cannot be rebuilt: it may write only its own tables, named without a schema", t.model.Name, *stray)
	}
	return err
}
