package subscription

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	// A copy that no replica declares is kept for keepFor, if it is among its model's keepCopies latest.
	keepFor    = 7 * 24 * time.Hour
	keepCopies = 3

	maxProblemBytes = 2 << 10
)

var (
	errBusy = errors.Unavailable("another process is working on the read model")
	errGone = errors.Unavailable("another process has replaced the read model's tables")
)

// A modelCopy is a row of settle.model_copies.
type modelCopy struct {
	ID          int
	Name        string
	Kind        engine.Kind
	Fingerprint string
	Live        bool
	Tables      []table // nil until they exist
	Position    int64
	Pace        float64 // positions a second while it was last behind; 0 if it has never been
	RetryHeld   bool
	RebuiltBy   *string
	Problem     string

	Holds    bool // it has held events
	Skips    bool // an operator has skipped events
	Due      bool // some of them are to be tried now
	Deployed bool // a running consumer has its declaration
	Paused   bool // an operator has paused the service or this model
}

// notePace adds a turn to the copy's pace, in which the latest ten or so count most.
func (c *modelCopy) notePace(positions int64, took time.Duration) {
	pace := float64(positions) / max(took, time.Millisecond).Seconds()
	c.Pace = 0.9*cmp.Or(c.Pace, pace) + 0.1*pace
}

const (
	runningConsumers = `settle.members m WHERE m.role = 'consumer' AND m.expires_at > now()`
	isDeployed       = `EXISTS (SELECT FROM ` + runningConsumers + ` AND m.catalog ->> ('subscriber ' || c.name) = c.fingerprint)`

	selectCopies = `
		SELECT id, name, kind, fingerprint, live, coalesce(tables, 'null'), position, pace, retry_held, rebuilt_by, coalesce(problem, ''),
		       EXISTS (SELECT FROM settle.held_events WHERE copy = c.id), EXISTS (SELECT FROM settle.skipped_events WHERE name = c.name),
		       EXISTS (SELECT FROM settle.held_events WHERE copy = c.id AND due_at <= now()), ` + isDeployed + `,
		       EXISTS (SELECT FROM settle.service WHERE paused_at IS NOT NULL UNION ALL SELECT FROM settle.paused_subscriptions WHERE name = c.name)
		FROM settle.model_copies c `
)

type copies []modelCopy

func (s Store) queueCopies(b *pgx.Batch, found *copies, where string, args ...any) {
	b.Queue(s.Schema.SQL(selectCopies+where+` ORDER BY id`), args...).Query(postgres.CollectInto((*[]modelCopy)(found), pgx.RowToStructByPos[modelCopy]))
}

func (s Store) copiesOf(ctx context.Context, db postgres.Querier, name string) (found copies, err error) {
	b := postgres.NewPinnedBatch()
	s.queueCopies(b, &found, `WHERE name = $1::text`, name)
	err = db.SendBatch(ctx, b).Close()
	return found, classify("look up read model "+name, err)
}

func (all copies) find(match func(*modelCopy) bool) *modelCopy {
	for i := range all {
		if match(&all[i]) {
			return &all[i]
		}
	}
	return nil
}

// live returns a model's live copy, or nil.
func (all copies) live(name string) *modelCopy {
	return all.find(func(c *modelCopy) bool { return c.Name == name && c.Live })
}

// aside returns the copy that has a fingerprint and is not live, or nil.
func (all copies) aside(name, fingerprint string) *modelCopy {
	return all.find(func(c *modelCopy) bool { return c.Name == name && c.Fingerprint == fingerprint && !c.Live })
}

// serves reports whether the live tables are those that m declares.
func (all copies) serves(m *engine.Subscriber) bool {
	live := all.live(m.Name)
	return live != nil && live.Fingerprint == m.Fingerprint
}

// gated reports whether commits would notice a swap to m.
func (all copies) gated(m *engine.Subscriber) bool {
	live := all.live(m.Name)
	return m.Kind == engine.Inline || live != nil && live.Kind == engine.Inline
}

// target returns a copy's tables. It must name their schema as the SQL function settle.copy_schema does.
func (s Store) target(c *modelCopy) target {
	t := target{service: s.Schema, model: c.Name, schema: ReadSchema(s.Schema), tables: c.Tables}
	if !c.Live {
		t.schema = fmt.Sprintf("%s copy %d", s.Schema.Name(), c.ID)
	}
	return t
}

// lock gives tx the only right to write a copy, and returns the copy as it then is.
// It waits for another holder only if told to.
func (s Store) lock(ctx context.Context, tx pgx.Tx, id int, wait bool) (*modelCopy, error) {
	b := postgres.NewPinnedBatch()
	s.queueLock(b, id)
	if wait {
		b.Queue(s.Schema.SQL(`SELECT pg_advisory_xact_lock(`+copyLock+`)`), id)
	}
	var (
		locked bool
		found  copies
	)
	b.Queue(s.Schema.SQL(`SELECT pg_try_advisory_xact_lock(`+copyLock+`)`), id).QueryRow(func(row pgx.Row) error { return row.Scan(&locked) })
	s.queueCopies(b, &found, `WHERE id = $1::integer`, id)
	switch err := tx.SendBatch(ctx, b).Close(); {
	case err != nil:
		return nil, err
	case !locked:
		return nil, errBusy
	case len(found) == 0:
		return nil, errGone
	}
	return &found[0], nil
}

// copyLock is the key of the advisory lock on the copy $1, or for 0 on the set of live copies.
const copyLock = `'settle.model_copies'::regclass::oid::integer, $1::integer`

// queueLock prepares a transaction to take a copyLock. No server time-out covers a
// half-sent pipeline, so it ends a holder that has been silent for a while.
func (s Store) queueLock(b *pgx.Batch, id int) {
	b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '10s', true), set_config('lock_timeout', $1::text, true)`, milliseconds(maxLockTimeout))
	b.Queue(s.Schema.SQL(`
		SELECT pg_terminate_backend(pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
		WHERE NOT (SELECT pg_try_advisory_xact_lock(`+copyLock+`))
		  AND l.locktype = 'advisory' AND l.granted AND (l.classid, l.objid, l.objsubid) = ('settle.model_copies'::regclass, $1::integer::oid, 2)
		  AND a.datname = current_database() AND a.usename = current_user
		  AND a.wait_event_type = 'Client' AND a.state_change < now() - interval '5 seconds'`), id)
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%dms", d.Milliseconds()) }

// addCopy returns the id of m's copy that has a fingerprint and is not live, adding
// its row if there is none. That takes no privilege, so a failure to create the
// tables has a place to be recorded. Unless an operator is rebuilding, it fails with
// errGone if another process has just made such a copy live.
func (s Store) addCopy(ctx context.Context, db postgres.Querier, m *engine.Subscriber, fingerprint string, rebuiltBy *string) (id int, err error) {
	err = db.QueryRow(ctx, s.Schema.SQL(`
		INSERT INTO settle.model_copies (name, kind, fingerprint, events, rebuilt_by, position)
		SELECT name, $2::text, $3::text, $4::text[], $5::text, CASE $2::text WHEN 'inline' THEN 0 ELSE origin END
		FROM settle.subscriptions s WHERE name = $1::text
		  AND ($5::text IS NOT NULL OR NOT EXISTS (SELECT FROM settle.model_copies WHERE name = s.name AND fingerprint = $3::text AND live))
		ON CONFLICT (name, fingerprint, live) DO UPDATE SET used_at = now() RETURNING id`),
		m.Name, string(m.Kind), fingerprint, m.EventNames(), rebuiltBy).Scan(&id)
	if errors.Is(err, pgx.ErrNoRows) {
		return 0, errGone
	}
	return id, classify("add a copy of read model "+m.Name, err)
}

// createCopy runs m's declaration for a copy that has no tables yet.
func (s Store) createCopy(ctx context.Context, tx pgx.Tx, m *engine.Subscriber, c *modelCopy) (err error) {
	if _, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.create_copy_schema($1::integer)`), c.ID); err != nil {
		if postgres.State(err) == stateNoPrivilege {
			advice := "run `consumer migrate` with this build"
			if c.RebuiltBy != nil {
				advice = "run this command"
			}
			return newerr.InvalidState("this role may not create the tables of read model %s: %s, as the schema's owner: %w", m.Name, advice, err)
		}
		return err
	}
	c.Tables, err = createTables(ctx, tx, s.target(c).schema, m)
	if err != nil {
		return err
	}
	b := &pgx.Batch{}
	b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET tables = $2::text::json, additions = $3::text::jsonb, seeded = $4::boolean WHERE id = $1::integer`),
		c.ID, encodeTables(c.Tables), encodeAdditions(m), m.Seeds)
	b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET declared = settle.declared_parts(id) WHERE id = $1::integer`), c.ID)
	if err := tx.SendBatch(ctx, b).Close(); err != nil {
		return err
	}
	return s.checkNamesFree(ctx, tx, m, c.ID)
}

// selectTakenName finds a name in the copy $1 of the model $2 that will be in use in the read
// schema $3. This build has the copies $4, written as fingerprint and name, and adds the indexes $5.
// A table takes its indexes, sequences and row types along. Relations and types have separate names.
const selectTakenName = `
	WITH names AS (
		SELECT c.id AS copy, c.name AS model, c.live, c.kind, c.fingerprint || c.name = ANY ($4::text[]) AS ours, n.*
		FROM settle.model_copies c, settle.copy_tables(c.id) t, LATERAL (
			SELECT t.id::oid UNION SELECT indexrelid FROM pg_index WHERE indrelid = t.id
			UNION SELECT objid FROM pg_depend
			WHERE (classid, refclassid, refobjid) = ('pg_class'::regclass, 'pg_class'::regclass, t.id) AND deptype IN ('a', 'i')) moved (id)
		JOIN pg_class r ON r.oid = moved.id LEFT JOIN pg_type y ON y.oid = r.reltype LEFT JOIN pg_type a ON a.oid = y.typarray,
		LATERAL (VALUES ('relation', r.relname), ('type', y.typname), ('type', a.typname)) n (class, name)
	), present AS (
		SELECT 'relation' AS class, relname AS name FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident($3::text))
		UNION ALL SELECT 'type', typname FROM pg_type WHERE typnamespace = to_regnamespace(quote_ident($3::text))
	), taken AS (
		(TABLE present EXCEPT SELECT class, name FROM names WHERE live AND (model = $2::text OR kind = 'inline' AND NOT ours))
		UNION ALL SELECT class, name FROM names WHERE ours AND model <> $2::text
		UNION ALL SELECT 'relation', unnest($5::text[])::name
	)
	SELECT (SELECT name::text FROM names JOIN taken USING (class, name) WHERE copy = $1::integer ORDER BY class, length(name), name LIMIT 1)`

// checkNamesFree fails if a copy of m could not join the read schema: another model
// of this build has one of its names, or something that no swap removes has it.
func (s Store) checkNamesFree(ctx context.Context, tx pgx.Tx, m *engine.Subscriber, id int) error {
	var ours, indexes []string
	for _, other := range s.Models() {
		ours = append(ours, other.Fingerprint+other.Name)
		for _, a := range other.Additions {
			if other.Name != m.Name && a.Index != "" {
				indexes = append(indexes, a.Index)
			}
		}
	}
	var taken *string
	err := tx.QueryRow(ctx, s.Schema.SQL(selectTakenName), id, m.Name, ReadSchema(s.Schema), ours, indexes).Scan(&taken)
	if err == nil && taken != nil {
		return newerr.InvalidState("read model %s needs the name %q, which already exists in another model or in the schema %s: rename one of the two",
			m.Name, *taken, ReadSchema(s.Schema))
	}
	return err
}

// emptyCopy takes a copy that tx has locked, and that is not live, back to its first position.
// The copy loses its tables if settle.empty_copy cannot keep them, and its next turn then creates them.
func (s Store) emptyCopy(ctx context.Context, tx pgx.Tx, id int) error {
	_, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.empty_copy($1::integer)`), id)
	return err
}

func (s Store) dropCopy(ctx context.Context, tx pgx.Tx, id int) error {
	if _, err := s.lock(ctx, tx, id, true); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.drop_copy($1::integer)`), id)
	return err
}

// dropUnlessLive drops a copy, unless it has gone live by the time that tx has its lock.
func (s Store) dropUnlessLive(ctx context.Context, tx pgx.Tx, id int) error {
	c, err := s.lock(ctx, tx, id, false)
	if err != nil || c.Live {
		return err
	}
	return s.dropCopy(ctx, tx, id)
}

// DropUnused drops the copies that are no longer kept for a rollback.
func (s Store) DropUnused(ctx context.Context) error {
	return s.transact(ctx, "drop the old tables of read models", func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, s.Schema.SQL(`
			SELECT id FROM (
				SELECT id, used_at, row_number() OVER (PARTITION BY name ORDER BY used_at DESC) AS rank FROM settle.model_copies c
				WHERE NOT live AND NOT `+isDeployed+` AND name IN (SELECT name FROM settle.model_copies WHERE live)) unused
			WHERE rank > $1::integer OR used_at < now() - make_interval(secs => $2::float8) ORDER BY id`), keepCopies, keepFor.Seconds())
		ids, err := pgx.CollectRows(rows, pgx.RowTo[int])
		if err != nil {
			return err
		}
		for _, id := range ids {
			if err := s.dropUnlessLive(ctx, tx, id); err != nil {
				return err
			}
		}
		return nil
	})
}

// noteProblem records how work on a copy ended, for `projections` to show, and returns result.
func (s Store) noteProblem(ctx context.Context, id int, result error) error {
	var problem *string
	switch {
	case ctx.Err() != nil, IsTurnOfAnother(result):
		return result
	case result != nil:
		problem = new(wire.Printable(result.Error(), maxProblemBytes))
	}
	ctx, cancel := context.WithTimeout(ctx, maxLockTimeout)
	defer cancel()
	// The caller has the result, whether or not this note of it is stored.
	_, _ = s.Pool.Exec(ctx, s.Schema.SQL(`UPDATE settle.model_copies SET problem = $2::text WHERE id = $1::integer AND problem IS DISTINCT FROM $2::text`), id, problem)
	return result
}

// IsTurnOfAnother reports whether err means only that another process is doing the same work.
func IsTurnOfAnother(err error) bool {
	return errors.Is(err, errBusy) || errors.Is(err, errGone) || errors.Is(err, ErrRollout)
}
