package subscription

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// ParseEventID is the inverse of [EventID.String].
func ParseEventID(text string) (EventID, error) {
	at := strings.LastIndexByte(text, '@')
	version, err := strconv.ParseInt(text[at+1:], 10, 64)
	id := EventID{Stream: event.ParseStreamID(text[:max(at, 0)]), Version: version}
	if err != nil || version < 1 || id.Stream.Validate() != nil {
		return id, fmt.Errorf("%.300q does not name an event: write AGGREGATE/ID@VERSION, such as user/ann@3", text)
	}
	return id, nil
}

// An Omission is an event that a read model has failed at, or has been told to skip.
type Omission struct {
	Event  string    `json:"event"`
	State  string    `json:"state"` // retrying, dead_lettered, blocking (tables that are not live yet) or skipped
	Since  time.Time `json:"since"`
	Reason string    `json:"reason"`          // the latest failure, or the operator's note
	Actor  string    `json:"actor,omitempty"` // who skipped it
}

// Omissions passes each event that a model has failed at or skips to each, oldest first.
func (s Store) Omissions(ctx context.Context, name string, each func(Omission) error) error {
	if err := cmp.Or(s.checkNotReaction(ctx, name), s.checkModel(ctx, name)); err != nil {
		return err
	}
	var o Omission
	rows, _ := s.Pool.Query(ctx, s.Schema.SQL(`
		SELECT h.stream || '@' || h.version, CASE WHEN NOT c.live THEN 'blocking' WHEN h.letter IS NULL THEN 'retrying' ELSE 'dead_lettered' END,
		       h.held_at AT TIME ZONE 'UTC', h.reason, ''
		FROM settle.held_events h JOIN settle.model_copies c ON c.id = h.copy
		WHERE c.name = $1::text AND h.reason IS NOT NULL AND (c.live OR c.fingerprint = $2::text OR `+isDeployed+`)
		UNION ALL
		SELECT stream || '@' || version, 'skipped', skipped_at AT TIME ZONE 'UTC', note, actor FROM settle.skipped_events WHERE name = $1::text
		ORDER BY 3, 1`), name, s.fingerprint(name))
	_, err := pgx.ForEachRow(rows, []any{&o.Event, &o.State, &o.Since, &o.Reason, &o.Actor}, func() error { return each(o) })
	return postgres.Classify("list the held events", err)
}

func (s Store) checkNotReaction(ctx context.Context, name string) error {
	is, err := postgres.SelectValue[bool](ctx, s.Pool, "look up the name",
		s.Schema.SQL(`SELECT EXISTS (SELECT FROM settle.subscriptions WHERE name = $1::text AND kind = 'reaction')`), wire.Printable(name, wire.MaxIDBytes))
	if is {
		return newerr.InvalidState("%s is a reaction, and no read model: `consumer waiting --handler %[1]s` lists the events that it has failed at", name)
	}
	return err
}

// Skip makes a model leave events out, now and in every rebuild. It refuses them
// all unless each is held or waited at, so that no typing mistake can lose an event.
func (s Store) Skip(ctx context.Context, name string, events []EventID, actor, note string) error {
	return s.forEvents(ctx, name, events, "is not held by", `
		WITH due AS (
			UPDATE settle.held_events h SET due_at = '-infinity' FROM settle.model_copies c
			WHERE c.name = $1::text AND (h.copy, h.stream, h.version) = (c.id, $2::text, $3::bigint)
			RETURNING coalesce(h.position, c.position) AS position),
		stuck AS (SELECT position FROM due UNION ALL SELECT position + 1 FROM settle.model_copies WHERE name = $1::text AND waits_at = $2::text || '@' || $3::bigint),
		skipped AS (
			INSERT INTO settle.skipped_events (name, stream, version, position, actor, note)
			SELECT $1::text, $2::text, $3::bigint, position, $4::text, $5::text FROM stuck ORDER BY position LIMIT 1 ON CONFLICT DO NOTHING)
		SELECT EXISTS (SELECT FROM stuck UNION ALL SELECT FROM settle.skipped_events WHERE (name, stream, version) = ($1::text, $2::text, $3::bigint))`,
		wire.Printable(actor, wire.MaxIDBytes), wire.Printable(note, maxProblemBytes))
}

// Unskip lets the next rebuild apply events that were skipped.
func (s Store) Unskip(ctx context.Context, name string, events []EventID) error {
	return s.forEvents(ctx, name, events, "is not skipped by", `
		WITH gone AS (DELETE FROM settle.skipped_events WHERE (name, stream, version) = ($1::text, $2::text, $3::bigint) RETURNING 1),
		restarted AS (UPDATE settle.model_copies SET rebuilt_by = NULL WHERE name = $1::text)
		SELECT EXISTS (SELECT FROM gone)`)
}

// forEvents runs a statement for each event, and undoes them all if it returns false for one.
func (s Store) forEvents(ctx context.Context, name string, events []EventID, otherwise, statement string, args ...any) error {
	if err := s.checkModel(ctx, name); err != nil {
		return err
	}
	return s.transact(ctx, "change what "+name+" skips", func(tx pgx.Tx) error {
		if err := s.lockSkips(ctx, tx); err != nil {
			return err
		}
		for _, id := range events {
			var found bool
			if err := tx.QueryRow(ctx, s.Schema.SQL(statement), append([]any{name, id.Stream.String(), id.Version}, args...)...).Scan(&found); err != nil {
				return err
			}
			if !found {
				return newerr.InvalidState("the event %q %s %s, so nothing has changed: see `consumer projections held %[3]s`", id, otherwise, name)
			}
		}
		return nil
	})
}

// lockSkips keeps others from skipping an event until tx ends.
func (s Store) lockSkips(ctx context.Context, tx pgx.Tx) error {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '10s', true)`)
	journal.QueueLockActions(b, s.Schema)
	return tx.SendBatch(ctx, b).Close()
}

// hasAppliedSkip reports whether a copy that is not live applied an event before that was skipped.
func (f *follower) hasAppliedSkip(ctx context.Context, tx pgx.Tx, c *modelCopy) (applied bool, err error) {
	if c.Live || !c.Skips {
		return false, nil
	}
	err = tx.QueryRow(ctx, f.Schema.SQL(`
		SELECT EXISTS (
			SELECT FROM settle.model_copies c JOIN settle.subscriptions m USING (name) JOIN settle.skipped_events s USING (name)
			WHERE c.id = $1::integer AND s.position > CASE c.kind WHEN 'inline' THEN 0 ELSE m.origin END AND s.position <= c.position
			  AND NOT EXISTS (SELECT FROM settle.omitted_events WHERE (copy, stream, version) = (c.id, s.stream, s.version))
			  AND NOT EXISTS (SELECT FROM settle.held_events WHERE (copy, stream, version) = (c.id, s.stream, s.version))
			  AND (SELECT split_part(stream, '/', 1) || '.' || type FROM settle.events WHERE (stream, version) = (s.stream, s.version)) = ANY ($2::text[]))`),
		c.ID, f.model.EventNames()).Scan(&applied)
	return applied, err
}

// checkNotBlocked fails if held events keep a copy from going live, and names them.
// If tolerant, a stream does not count that the live copy holds too.
func (s Store) checkNotBlocked(ctx context.Context, db postgres.Querier, name string, id int, tolerant bool) error {
	const named = 10
	var (
		e, reason string
		total     int
		first     string
		events    []string
	)
	rows, _ := db.Query(ctx, s.Schema.SQL(`
		SELECT stream || '@' || version, coalesce(reason, 'it has not been tried yet'), count(*) OVER () FROM (
			SELECT DISTINCT ON (stream) * FROM settle.held_events h
			WHERE copy = $1::integer AND NOT ($2::boolean AND EXISTS (
				SELECT FROM settle.model_copies c JOIN settle.held_events l ON l.copy = c.id AND l.stream = h.stream AND l.version <= h.version
				WHERE c.name = $3::text AND c.live))
			ORDER BY stream, version) failed
		ORDER BY held_at, stream LIMIT $4::integer`), id, tolerant, name, named)
	_, err := pgx.ForEachRow(rows, []any{&e, &reason, &total}, func() error {
		events, first = append(events, strconv.Quote(e)), cmp.Or(first, reason)
		return nil
	})
	if err != nil || total == 0 {
		return classify("read the held events", err)
	}
	if total > named {
		events = append(events, fmt.Sprintf("and %d more", total-named))
	}
	return newerr.Repository(errors.CodeModel, "", &BlockedError{Name: name, Events: strings.Join(events, ", "), Reason: first})
}

// A BlockedError means that a model's new tables refuse some events, so the old ones stay.
type BlockedError struct {
	Name, Events string
	Reason       string // for the first event; it may quote a row
}

// Summary is the error's text without anything from a row.
func (e *BlockedError) Summary() string {
	return fmt.Sprintf("the new tables of read model %s refuse the events %s. "+
		"Change the model, or see `consumer projections held %[1]s` and `consumer projections skip`", e.Name, e.Events)
}

func (e *BlockedError) Error() string { return e.Summary() + ". The first failed with: " + e.Reason }
