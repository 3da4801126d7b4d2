package subscription

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// maxTailEvents bounds the work that is done while commands are held up.
const maxTailEvents = 5000

// swap closes the gate, applies the last events, and makes the new tables live.
//
// An inline model then holds every event, and the next commit writes it. An async
// one holds the log, and is fed from there on under a new generation, so
// deliveries that were meant for the old tables do nothing.
func (r *rebuild) swap(ctx context.Context, tx pgx.Tx, position int64) error {
	if _, err := r.tail(ctx, tx, position); err != nil { // spares commands a wait that is in vain
		return err
	}
	if err := closeGate(ctx, tx, r.Schema, r.patience); err != nil {
		return err
	}
	if err := r.checkReplicas(ctx, tx); err != nil {
		return err
	}
	tail, err := r.tail(ctx, tx, position)
	if err != nil {
		return err
	}
	if err := r.apply(ctx, tx, tail); err != nil {
		return err
	}
	if err := r.replaceTables(ctx, tx); err != nil {
		return err
	}
	b := &pgx.Batch{}
	b.Queue(r.Schema.SQL(`
		UPDATE settle.subscriptions
		SET kind = $2::text, fingerprint = $3::text, tables = $4::text::json, origin = $5::bigint, position = $6::bigint,
		    generation = generation + 1, stale = false, problem = NULL
		WHERE id = $1::integer`),
		r.id, string(r.model.Kind), r.model.Fingerprint, encodeTables(r.scratch.tables), r.origin, position+int64(len(tail)))
	b.Queue(r.Schema.SQL(`
		UPDATE settle.dead_letters SET status = 'resolved', redrive = NULL, closed_at = now()
		WHERE status IN ('open', 'redriving') AND split_part(stream, '/', 1) = ANY ($1::text[])`),
		postgres.Column(r.model.Events(), func(e *engine.EventName) string { return engine.InboxName(r.model.Name, e.Aggregate) }))
	if err := tx.SendBatch(ctx, b).Close(); err != nil {
		return err
	}
	return r.dropScratch(ctx, tx, r.id)
}

// tail returns all the events that the new tables still lack, if they are few.
func (r *rebuild) tail(ctx context.Context, tx pgx.Tx, position int64) ([]eventlog.Entry, error) {
	statement := eventlog.Logged
	if r.model.Kind == engine.Inline {
		statement = eventlog.LoggedAndQueued
	}
	tail, err := eventlog.Positions(ctx, tx, r.Schema, statement, position, position+maxTailEvents+1)
	if len(tail) > maxTailEvents {
		return nil, errors.Unavailable("more than %d events are still to come: if this lasts, check that the relay runs", maxTailEvents)
	}
	return tail, err
}

// checkReplicas fails if a running consumer could not keep the new tables up to date.
func (r *rebuild) checkReplicas(ctx context.Context, tx pgx.Tx) error {
	var other *string
	err := tx.QueryRow(ctx, r.Schema.SQL(`
		SELECT min(name || ', build ' || build) FROM settle.members
		WHERE role = 'consumer' AND expires_at > now() AND catalog ->> ('subscriber ' || $1::text) IS DISTINCT FROM $2::text`),
		r.model.Name, r.model.Fingerprint).Scan(&other)
	if err == nil && other != nil {
		return refuse("cannot rebuild %s yet: %w (%s)", r.model.Name, ErrRollout, *other)
	}
	return err
}

// selectAccess gives the statements that make the table $2 as accessible as $1.
const selectAccess = `
	SELECT statement FROM pg_class old, pg_class new, LATERAL (
		SELECT 1, format('GRANT %s ON %s TO %s', privilege_type, $2::text, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
		          || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
		FROM aclexplode(old.relacl) WHERE grantee <> old.relowner
		UNION ALL
		SELECT 2, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', $2::text) WHERE old.relrowsecurity
		UNION ALL
		SELECT 3, format('ALTER TABLE %s OWNER TO %s', $2::text, old.relowner::regrole) WHERE old.relowner <> new.relowner
	) s (step, statement)
	WHERE old.oid = to_regclass($1::text) AND new.oid = to_regclass($3::text) ORDER BY step`

// replaceTables drops the live tables, and moves the new ones to their place
// with their owners and grants.
func (r *rebuild) replaceTables(ctx context.Context, tx pgx.Tx) error {
	var (
		live       = ReadSchema(r.Schema)
		old        []table
		statements []string
	)
	if err := tx.QueryRow(ctx, r.Schema.SQL(`SELECT tables FROM settle.subscriptions WHERE id = $1::integer`), r.id).Scan(&old); err != nil {
		return err
	}
	for _, t := range r.scratch.tables {
		from, to := quote(r.scratch.schema, t.Name), quote(live, t.Name)
		rows, _ := tx.Query(ctx, selectAccess, to, to, from)
		access, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if err != nil {
			return err
		}
		statements = append(append(statements, fmt.Sprintf("ALTER TABLE %s SET SCHEMA %s", from, quote(live))), access...)
	}
	if err := createSchema(ctx, tx, live); err != nil {
		return err
	}
	if err := dropTables(ctx, tx, live, old); err != nil {
		return err
	}
	return execDDL(ctx, tx, strings.Join(statements, ";"))
}
