package subscription

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A heldEvent is a row of settle.held_events, with what operators have said about it.
type heldEvent struct {
	Version          int64
	Attempts         int
	Skipped          bool
	Letter           string    // the status of its dead letter, if it has one
	Redrive          uuid.UUID // zero unless the letter is being redriven
	Inbox, CommandID string    // the letter's identity in the journal
}

func (h heldEvent) isLeftOut() bool { return h.Skipped || h.Letter == "discarded" }

// hold records the events that have just failed, and those that wait behind a held one.
func (t *turn) hold(ctx context.Context, failed []change, behind []eventlog.Entry) error {
	for i := range failed {
		behind = append(behind, failed[i].Entry)
	}
	if len(behind) == 0 {
		return nil
	}
	t.copy.Holds = true
	t.copy.RetryHeld = !t.copy.Live // a later event may remove what these have conflicted with
	b := &pgx.Batch{}
	b.Queue(t.Schema.SQL(`
		INSERT INTO settle.held_events (copy, stream, version, position) SELECT $1::integer, unnest($2::text[]), unnest($3::bigint[]), unnest($4::bigint[])`), t.id,
		postgres.Column(behind, func(e *eventlog.Entry) string { return e.Stream.String() }),
		postgres.Column(behind, func(e *eventlog.Entry) int64 { return e.Version }),
		postgres.Column(behind, func(e *eventlog.Entry) int64 { return e.Position }))
	for i := range failed {
		if err := t.queueFailure(ctx, b, &failed[i], heldEvent{}); err != nil {
			return err
		}
	}
	return t.tx.SendBatch(ctx, b).Close()
}

// queueFailure gives a held event its next attempt, or a dead letter. Only a live
// copy has dead letters: any other keeps trying, and cannot go live meanwhile.
// An event in a version or a form that only a newer build knows waits for that build.
func (t *turn) queueFailure(ctx context.Context, b *pgx.Batch, c *change, held heldEvent) error {
	attempt := policy.Attempt{Err: c.err, Number: held.Attempts + 1, Jitter: 2*rand.Float64() - 1}
	delay := new(t.policy().Delay(attempt.Number, attempt.Jitter).Seconds())
	newer, err := t.needsNewerBuild(ctx, c)
	if err != nil {
		return err
	}
	if t.copy.Live && !newer && t.policy().Rule(attempt).Action != policy.Retry {
		if err := t.queueLetter(ctx, b, c, held); err != nil {
			return err
		}
		attempt.Number, delay = 0, nil // a redrive starts the count again
	}
	b.Queue(t.Schema.SQL(`
		UPDATE settle.held_events
		SET attempts = $4::integer, due_at = clock_timestamp() + make_interval(secs => $5::float8), failed_at = clock_timestamp(), reason = $6::text,
		    cause = $7::text
		WHERE (copy, stream, version) = ($1::integer, $2::text, $3::bigint)`),
		t.id, c.Stream.String(), c.Version, attempt.Number, delay, wire.Printable(c.err.Error(), maxProblemBytes),
		journal.CauseOf(engine.FailureOf(c.err), engine.InboxName(t.model.Name, c.Stream.Aggregate), c.Type))
	return nil
}

// makeHeldDue has every stream that has failed tried again before the copy counts as caught up.
func (t *turn) makeHeldDue(ctx context.Context) error {
	t.copy.RetryHeld = false
	_, err := t.tx.Exec(ctx, t.Schema.SQL(`UPDATE settle.held_events SET due_at = '-infinity' WHERE copy = $1::integer AND due_at IS NOT NULL`), t.id)
	return err
}

// retry tries some of the streams that are due, and reports whether others must be tried at once.
func (t *turn) retry(ctx context.Context) (more bool, err error) {
	rows, _ := t.tx.Query(ctx, t.Schema.SQL(`
		SELECT stream FROM settle.held_events WHERE copy = $1::integer AND due_at <= now() ORDER BY due_at LIMIT $2::integer`), t.id, maxSavepoints/2)
	streams, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return false, err
	}
	for i, stream := range streams {
		if i > 0 && t.spent() {
			break
		}
		if slices.Index(streams, stream) < i {
			continue
		}
		if err := t.retryStream(ctx, event.ParseStreamID(stream)); err != nil {
			return false, err
		}
	}
	if err := t.checkConfined(ctx); err != nil {
		return false, err
	}
	t.deadline = time.Now().Add(turnTime) // new events have their own time
	err = t.tx.QueryRow(ctx, t.Schema.SQL(`
		SELECT EXISTS (SELECT FROM settle.held_events WHERE copy = $1::integer AND due_at <= CASE WHEN $2::boolean THEN now() ELSE '-infinity' END)`),
		t.id, t.copy.Live).Scan(&more)
	if err == nil && !more && !t.copy.Live {
		err = t.exchange(ctx)
	}
	return more, err
}

// retryStream applies a stream's held events in order, up to one that fails or has an open dead letter.
func (t *turn) retryStream(ctx context.Context, stream event.StreamID) error {
	held, err := t.lockHeld(ctx, stream)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(held, func(h heldEvent) bool { return h.Letter == "open" && !h.Skipped }); i >= 0 {
		held = held[:i]
	}
	if len(held) == 0 {
		return nil // closing the letter makes the stream due again
	}
	var logged []eventlog.Entry
	for i, h := range held {
		if !h.isLeftOut() {
			logged = append(logged, eventlog.Entry{Position: int64(i), Record: event.Record{Stream: stream, Version: h.Version}})
		}
	}
	events, err := eventlog.Pick(ctx, t.tx, t.Schema, logged, t.model.Events(), eventlog.MaxBulkData)
	if err != nil {
		return err
	}
	changes, err := t.project(ctx, events)
	if err != nil {
		return err
	}
	applied, err := t.writeHeld(ctx, changes, func(c *change) bool { return !t.copy.Live || held[c.Position].Redrive != uuid.Nil })
	if err != nil {
		return err
	}

	done := len(held)
	if applied < len(events) {
		done = int(events[applied].Position)
	}
	b := &pgx.Batch{}
	if done > 0 {
		if err := t.queueRelease(ctx, b, stream, held[:done], changes[:applied]); err != nil {
			return err
		}
	}
	if applied < len(changes) && changes[applied].err != nil {
		if err := t.queueFailure(ctx, b, &changes[applied], held[done]); err != nil {
			return err
		}
	}
	return t.tx.SendBatch(ctx, b).Close()
}

// writeHeld returns how many of one stream's changes it has written. The next has its err set if it failed.
//
// Version 1 checked constraints only after each batch, so a history may break one
// for a moment. Where lenient allows, an event that breaks a constraint is
// therefore tried as one change with those that follow it.
func (t *turn) writeHeld(ctx context.Context, changes []change, lenient func(*change) bool) (applied int, err error) {
	for applied < len(changes) && (applied == 0 || !t.spent()) {
		rest := changes[applied:]
		n, err := t.writeNext(ctx, rest)
		if n == 0 && err == nil && breaksConstraint(rest[0].err) && lenient(&rest[0]) {
			n, err = t.writeNet(ctx, rest)
		}
		if n == 0 {
			return applied, err
		}
		applied += n
	}
	return applied, nil
}

// writeNet writes the net effect of the first change and as few more as will do, and returns their number.
func (t *turn) writeNet(ctx context.Context, changes []change) (int, error) {
	if i := slices.IndexFunc(changes[1:], func(c change) bool { return c.err != nil }); i >= 0 {
		changes = changes[:1+i]
	}
	for n := 1; ; n = min(n+1+n/8, len(changes)) {
		switch failure, err := t.write(ctx, netEffect(writesOf(changes[:n]))); {
		case err != nil:
			return 0, err
		case failure == nil:
			return n, nil
		case n == len(changes):
			return 0, nil
		}
	}
}

// lockHeld returns a stream's first held events, and marks the stream as not due.
// It reads their letters after that, so a letter that an operator closes later makes it due again.
// A skip of one of them waits for the turn, which may apply it.
func (t *turn) lockHeld(ctx context.Context, stream event.StreamID) (held []heldEvent, err error) {
	const firstEvents = `SELECT * FROM settle.held_events WHERE copy = $1::integer AND stream = $2::text ORDER BY version LIMIT $3::integer`
	b := &pgx.Batch{}
	b.Queue(t.Schema.SQL(`
		UPDATE settle.held_events SET due_at = NULL WHERE copy = $1::integer AND stream = $2::text AND (due_at IS NOT NULL OR letter IS NOT NULL)`),
		t.id, stream.String())
	b.Queue(t.Schema.SQL(`SELECT count(*) FROM (`+firstEvents+` FOR UPDATE) locked`), t.id, stream.String(), pageEvents)
	b.Queue(t.Schema.SQL(`
		SELECT h.version, h.attempts, EXISTS (SELECT FROM settle.skipped_events WHERE (name, stream, version) = ($4::text, h.stream, h.version)),
		       coalesce(d.status, ''), coalesce(d.redrive, '00000000-0000-0000-0000-000000000000'),
		       coalesce(a.stream, d.stream, ''), coalesce(a.journal_id, d.journal_id, '')
		FROM (`+firstEvents+`) h
		LEFT JOIN LATERAL (SELECT * FROM settle.dead_letters WHERE id = h.letter LIMIT 1) d ON true
		LEFT JOIN LATERAL (SELECT * FROM settle.dead_letter_actions WHERE token = d.redrive LIMIT 1) a ON true
		ORDER BY h.version`), t.id, stream.String(), pageEvents, t.model.Name,
	).Query(postgres.CollectInto(&held, pgx.RowToStructByPos[heldEvent]))
	err = t.tx.SendBatch(ctx, b).Close()
	return held, err
}

// queueRelease forgets a stream's first held events, which have been applied or are left out, and makes the next one due.
func (t *turn) queueRelease(ctx context.Context, b *pgx.Batch, stream event.StreamID, held []heldEvent, applied []change) error {
	t.copy.RetryHeld = !t.copy.Live // what they have changed may be what another stream waits for
	last := held[len(held)-1].Version
	for _, h := range held {
		if h.isLeftOut() {
			t.omitted = append(t.omitted, EventID{stream, h.Version})
		}
	}
	if t.copy.Live {
		if err := t.queueClosing(ctx, b, stream, held, applied); err != nil {
			return err
		}
	}
	b.Queue(t.Schema.SQL(`DELETE FROM settle.held_events WHERE copy = $1::integer AND stream = $2::text AND version <= $3::bigint`), t.id, stream.String(), last)
	b.Queue(t.Schema.SQL(`
		UPDATE settle.held_events SET due_at = '-infinity' WHERE copy = $1::integer AND stream = $2::text
		  AND version = (SELECT min(version) FROM settle.held_events WHERE copy = $1::integer AND stream = $2::text)`), t.id, stream.String())
	return nil
}
