package subscription

import (
	"context"
	"math"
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

const (
	// pageEvents is the most positions that one turn covers.
	pageEvents = 2000

	// A turn commits what it has done after turnTime, or after maxSavepoints: beyond
	// 64 of them in a transaction, PostgreSQL slows every other session down.
	turnTime      = 500 * time.Millisecond
	maxSavepoints = 48

	// storageTimeout is what a turn's own statements get, beside the model's time.
	storageTimeout = 30 * time.Second

	// minStatementTimeout keeps a short limit on handlers from failing a page's statements.
	minStatementTimeout = 10 * time.Second

	logEnd = math.MaxInt64
)

// errAgain ends a transaction whose connection an event has closed. The next one writes fewer events together, to find that event.
var errAgain = errors.Unavailable("an event's statement closed the connection")

// A follower moves one copy along the event log. Any number of processes may have
// one for the same copy: they take turns.
type follower struct {
	Store
	model *engine.Subscriber
	id    int

	page     int64             // positions to ask for, which is fewer while events are slow or large
	maxGroup int               // events to write together, which is fewer while one closes the connection
	fatal    map[EventID]error // the events whose statements have closed the connection
	broken   bool              // the last turn lost its connection, whose session may still have the lock
	split    map[EventID]bool  // the events of commands that have failed as a whole, and are tried in parts

	// waitsForLock makes the follower wait for the copy's lock, which a replica under load hardly ever leaves free.
	waitsForLock bool

	gateTimeout time.Duration // how long a swap waits for the gate; it grows while commits take longer
}

func (s Store) follower(m *engine.Subscriber, id int) *follower {
	return &follower{
		Store: s, model: m, id: id, page: pageEvents, maxGroup: pageEvents,
		fatal: map[EventID]error{}, split: map[EventID]bool{}, gateTimeout: swapLockTimeout,
	}
}

// A turn is one transaction's work on a locked copy.
type turn struct {
	*follower
	tx       pgx.Tx
	copy     *modelCopy
	deadline time.Time

	group      int  // events to write together next
	savepoints int  // taken so far
	byCommand  bool // an inline model has deferred constraints, which hold only between commands

	unknown *change   // the next event, if only another build can read it
	omitted []EventID // the skipped events that this turn has left out
}

// begin starts a turn, whose statements find the copy's tables first, and then the other models'.
func (f *follower) begin(ctx context.Context, tx pgx.Tx, c *modelCopy) (*turn, error) {
	b := &pgx.Batch{}
	b.Queue(resetPath)
	b.Queue(prependPath, quote(f.target(c).schema)+", "+quote(ReadSchema(f.Schema)))
	b.Queue(`SELECT set_config('statement_timeout', $1::text, true)`, milliseconds(max(f.timeout(), minStatementTimeout)))
	t := &turn{follower: f, tx: tx, copy: c, deadline: time.Now().Add(turnTime), group: f.maxGroup}
	if c.Kind == engine.Inline {
		b.Queue(`SELECT EXISTS (SELECT FROM pg_constraint JOIN pg_namespace n ON n.oid = connamespace WHERE condeferred AND nspname = $1::text)`,
			f.target(c).schema).QueryRow(func(row pgx.Row) error { return row.Scan(&t.byCommand) })
	}
	return t, tx.SendBatch(ctx, b).Close()
}

// stop returns why the copy cannot go past its position in this build, or nil. It does
// not hold such an event, which is not at fault, since later ones would overtake it.
func (t *turn) stop() error {
	if t.unknown == nil {
		return nil
	}
	return newerr.InvalidState("read model %s waits at the event %q, which only a newer build can read: run that build, or see `consumer projections skip`",
		t.model.Name, t.unknown.id())
}

func (t *turn) spent() bool { return t.savepoints >= maxSavepoints || time.Now().After(t.deadline) }

// Progress says how far a copy has got, in positions of the event log.
type Progress struct {
	Name        string
	Done, Total int64
	Waiting     error // what is in the way just now, if anything
}

// catchUp takes turns until the copy has reached limit or the end of the log.
func (f *follower) catchUp(ctx context.Context, limit int64, report func(Progress)) error {
	for {
		var stop error
		progress, more := Progress{Name: f.model.Name}, false
		turning, cancel := context.WithTimeout(ctx, storageTimeout+2*max(f.timeout(), minStatementTimeout))
		err := f.transact(turning, "write read model "+f.model.Name, func(tx pgx.Tx) (err error) {
			more, stop, err = f.takeTurn(turning, tx, limit, &progress)
			return err
		})
		cancel()
		f.broken = errors.Is(err, errAgain)
		switch {
		case f.broken:
			continue
		case err != nil:
			return err
		case stop != nil:
			return stop
		}
		f.maxGroup = min(2*f.maxGroup, pageEvents)
		clear(f.fatal)
		clear(f.split)
		if report != nil {
			report(progress)
		}
		if !more {
			return nil
		}
	}
}

// takeTurn reports whether there is more to do. With stop, its work is to be committed, and this build can do no more.
func (f *follower) takeTurn(ctx context.Context, tx pgx.Tx, limit int64, progress *Progress) (more bool, stop, err error) {
	began := time.Now()
	asking, cancel := context.WithTimeout(ctx, storageTimeout)
	defer cancel()
	c, err := f.lock(asking, tx, f.id, f.broken || f.waitsForLock)
	switch {
	case postgres.State(err) == stateLockTimeout:
		return false, nil, errBusy
	case err != nil:
		return false, nil, err
	case c.Live && (c.Kind == engine.Inline || c.Paused):
		return false, nil, nil
	case c.Tables == nil:
		return true, nil, f.createCopy(ctx, tx, f.model, c)
	}
	switch stale, err := f.hasAppliedSkip(asking, tx, c); {
	case err != nil:
		return false, nil, err
	case stale:
		f.log().Info("building a read model's new tables again, since they have applied an event that is now skipped", "read_model", f.model.Name)
		return true, nil, f.emptyCopy(asking, tx, f.id)
	}
	end, err := eventlog.End(asking, tx, f.Schema)
	if err != nil {
		return false, nil, err
	}
	end = min(end, limit)
	t, err := f.begin(asking, tx, c)
	if err != nil {
		return false, nil, err
	}
	if c.Due {
		more, err = t.retry(ctx)
		if err != nil {
			return false, nil, err
		}
	}
	if c.Position < end && (!more || t.copy.Live) {
		from := c.Position
		err = t.advance(ctx, eventlog.Logged, end)
		if c.Position < end {
			c.notePace(c.Position-from, time.Since(began))
		}
	}
	// This is in the turn that reaches the end, since under load the next one would find new events again.
	if err == nil && c.Position >= end && c.RetryHeld && !more {
		more, err = true, t.makeHeldDue(ctx)
	}
	progress.Done, progress.Total = min(c.Position, end), end
	if err != nil {
		return false, nil, err
	}
	return more || c.Position < end || c.RetryHeld, t.stop(), t.save(ctx)
}

// advance deals with some of the events after the copy's position, up to limit.
func (t *turn) advance(ctx context.Context, source eventlog.Source, limit int64) error {
	through := min(limit, t.copy.Position+t.page)
	logged, err := eventlog.Positions(ctx, t.tx, t.Schema, source, t.copy.Position, through)
	if err != nil {
		return err
	}
	if t.byCommand && through < limit && len(logged) > 0 {
		logged, err = t.completeCommand(ctx, source, logged, limit)
		if err != nil {
			return err
		}
		through = max(through, logged[len(logged)-1].Position)
	}
	asked := through
	events, err := eventlog.Pick(ctx, t.tx, t.Schema, logged, t.model.Events(), eventlog.MaxBulkData)
	if err != nil {
		return err
	}
	events, skipped, stopped, err := t.sift(ctx, events)
	if err != nil {
		return err
	}
	behind := func(e eventlog.Entry) bool { return e.Version > stopped[e.Stream] && stopped[e.Stream] > 0 }
	free := slices.DeleteFunc(slices.Clone(events), behind)
	changes, err := t.project(ctx, free)
	if err != nil {
		return err
	}
	changes, err = t.beforeUnknown(ctx, changes)
	if err != nil {
		return err
	}
	if len(changes) < len(free) {
		through = free[len(changes)].Position - 1
	}

	var failed []change
	for first := true; len(changes) > 0; first = false { // even a turn with no time left makes progress
		if !first && t.spent() {
			through, t.unknown = changes[0].Position-1, nil
			break
		}
		n, err := t.writeNext(ctx, changes)
		if err != nil {
			return err
		}
		if n == 0 {
			failed, stopped[changes[0].Stream] = append(failed, changes[0]), changes[0].Version
			changes = slices.DeleteFunc(changes[1:], func(c change) bool { return behind(c.Entry) })
		}
		changes = changes[n:]
	}
	if err := t.checkConfined(ctx); err != nil {
		return err
	}

	t.page = min(2*t.page, pageEvents)
	if through < asked {
		t.page = min(max(2*(through-t.copy.Position), 1), pageEvents)
	}
	t.copy.Position = through
	for _, e := range skipped {
		if e.Position <= through {
			t.omitted = append(t.omitted, EventID{e.Stream, e.Version})
		}
	}
	return t.hold(ctx, failed, slices.DeleteFunc(events, func(e eventlog.Entry) bool { return e.Position > through || !behind(e) }))
}

// sift sets apart the events that an operator has skipped, and returns the version
// at which the copy has stopped in each of their streams that has held events.
func (t *turn) sift(ctx context.Context, events []eventlog.Entry) (kept, skipped []eventlog.Entry, stopped map[event.StreamID]int64, err error) {
	stopped, skips := map[event.StreamID]int64{}, map[EventID]bool{}
	if len(events) == 0 || !t.copy.Holds && !t.copy.Skips {
		return events, nil, stopped, nil
	}
	var (
		id   EventID
		held bool
	)
	rows, _ := t.tx.Query(ctx, t.Schema.SQL(`
		SELECT want.stream, e.version, e.held FROM (SELECT DISTINCT unnest($3::text[])) want (stream), LATERAL (
			(SELECT version, true FROM settle.held_events WHERE copy = $1::integer AND stream = want.stream ORDER BY version LIMIT 1)
			UNION ALL SELECT version, false FROM settle.skipped_events WHERE name = $2::text AND stream = want.stream) e (version, held)`),
		t.id, t.model.Name, postgres.Column(events, func(e *eventlog.Entry) string { return e.Stream.String() }))
	_, err = pgx.ForEachRow(rows, []any{postgres.Stream(&id.Stream), &id.Version, &held}, func() error {
		if held {
			stopped[id.Stream] = id.Version
		} else {
			skips[id] = true
		}
		return nil
	})
	for _, e := range events {
		if skips[EventID{e.Stream, e.Version}] {
			skipped = append(skipped, e)
		} else {
			kept = append(kept, e)
		}
	}
	return kept, skipped, stopped, err
}

// save stores the copy's position and what it has left out, which are committed with the writes.
func (t *turn) save(ctx context.Context) error {
	if len(t.omitted) > 0 {
		_, err := t.tx.Exec(ctx, t.Schema.SQL(`
			INSERT INTO settle.omitted_events (copy, stream, version) SELECT $1::integer, unnest($2::text[]), unnest($3::bigint[])
			ON CONFLICT DO NOTHING`), t.id,
			postgres.Column(t.omitted, func(e *EventID) string { return e.Stream.String() }),
			postgres.Column(t.omitted, func(e *EventID) int64 { return e.Version }))
		if err != nil {
			return err
		}
	}
	var waitsAt *string
	if t.unknown != nil {
		waitsAt = new(t.unknown.id().String())
	}
	_, err := t.tx.Exec(ctx, t.Schema.SQL(`
		UPDATE settle.model_copies SET position = $2::bigint, retry_held = $3::boolean, pace = $4::float8, waits_at = $5::text, used_at = now()
		WHERE id = $1::integer`), t.id, t.copy.Position, t.copy.RetryHeld, t.copy.Pace, waitsAt)
	return err
}
