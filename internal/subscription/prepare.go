package subscription

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// maxPatience is the longest that commands are held up while waiting for a lock.
// It is above deadlock_timeout, after which autovacuum gives way.
const maxPatience = 2 * time.Second

// classBadStatement starts the SQLSTATEs of syntax errors, and of missing tables and grants.
const classBadStatement = "42"

// A Store is a namespace's subscriptions, as one build sees them.
type Store struct {
	Pool     *pgxpool.Pool
	Schema   postgres.Schema
	Registry *engine.Registry
}

// Prepare registers the read models and reactions that the database has not
// seen, and creates their tables. Any number of processes may call it at once.
func (s Store) Prepare(ctx context.Context) error {
	if missing, err := s.missing(ctx, s.Pool); err != nil || len(missing) == 0 {
		return err
	}
	return s.transact(ctx, "register read models and reactions", func(tx pgx.Tx) error {
		if err := closeGate(ctx, tx, s.Schema, maxPatience); err != nil {
			return err
		}
		missing, err := s.missing(ctx, tx)
		for i := 0; err == nil && i < len(missing); i++ {
			err = s.register(ctx, tx, missing[i])
		}
		return err
	})
}

// Check fails if [Store.Prepare] has anything to do.
func (s Store) Check(ctx context.Context) error {
	missing, err := s.missing(ctx, s.Pool)
	if len(missing) > 0 {
		return notRegistered(missing[0].Name)
	}
	return err
}

func notRegistered(name string) error {
	return refuse("the database does not know %s yet: run `consumer migrate`", name)
}

func (s Store) missing(ctx context.Context, db postgres.Querier) ([]*engine.Subscriber, error) {
	if len(s.Registry.Subscribers()) == 0 {
		return nil, nil
	}
	var (
		name, kind string
		kinds      = map[string]engine.Kind{}
		missing    []*engine.Subscriber
	)
	rows, _ := db.Query(ctx, s.Schema.SQL(`SELECT name, kind FROM settle.subscriptions`))
	if _, err := pgx.ForEachRow(rows, []any{&name, &kind}, func() error { kinds[name] = engine.Kind(kind); return nil }); err != nil {
		return nil, postgres.Classify("read the subscriptions", err)
	}
	for _, sub := range s.Registry.Subscribers() {
		switch kind, known := kinds[sub.Name]; {
		case !known:
			missing = append(missing, sub)
		case (kind == engine.Reaction) != (sub.Kind == engine.Reaction):
			return nil, refuse("%s is of the kind %s in the database, and %s in this build: give it a new name", sub.Name, kind, sub.Kind)
		}
	}
	return missing, nil
}

// register needs the gate closed. The events that await the relay will then take
// the next positions, before any later one.
func (s Store) register(ctx context.Context, tx pgx.Tx, sub *engine.Subscriber) (err error) {
	var tables []table
	if sub.Kind != engine.Reaction {
		if err := createSchema(ctx, tx, ReadSchema(s.Schema)); err != nil {
			return err
		}
		if tables, err = createTables(ctx, tx, ReadSchema(s.Schema), sub); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, s.Schema.SQL(`
		INSERT INTO settle.subscriptions (name, kind, fingerprint, tables, stale, origin, position)
		SELECT $1::text, $2::text, $3::text, $4::text::json, $2::text = 'inline' AND present > 0, origin, origin
		FROM (SELECT (`+eventlog.SelectEnd+`) + (SELECT coalesce(sum(cardinality(versions)), 0) FROM settle.event_outbox)) p (present),
		     LATERAL (SELECT CASE WHEN $5::boolean THEN present ELSE 0 END) o (origin)`),
		sub.Name, string(sub.Kind), sub.Fingerprint, encodeTables(tables), sub.FromNow)
	return err
}

// Drop forgets a read model or a reaction that is no longer deployed, and drops
// its tables. It reports whether there was one.
func (s Store) Drop(ctx context.Context, name string) (found bool, err error) {
	if s.Registry.Subscriber(name) != nil {
		return false, refuse("this build declares %s: remove it from the application first", name)
	}
	err = s.transact(ctx, "drop "+name, func(tx pgx.Tx) error {
		var (
			id       int
			tables   []table
			deployed bool
		)
		err := tx.QueryRow(ctx, s.Schema.SQL(`
			DELETE FROM settle.subscriptions WHERE name = $1::text
			RETURNING id, tables, EXISTS (SELECT FROM settle.members WHERE expires_at > now() AND catalog ? ('subscriber ' || $1::text))`),
			name).Scan(&id, &tables, &deployed)
		switch found = err == nil; {
		case errors.Is(err, pgx.ErrNoRows):
			return nil
		case err != nil:
			return err
		case deployed:
			return refuse("a running replica still declares %s", name)
		}
		if err := s.checkNoLetters(ctx, tx, name); err != nil {
			return err
		}
		if err := s.dropScratch(ctx, tx, id); err != nil {
			return err
		}
		return dropTables(ctx, tx, ReadSchema(s.Schema), tables)
	})
	return found, err
}

// checkNoLetters fails if deliveries to a name are still dead letters. Once it is
// dropped they can never be redriven, and would stop a later subscriber of that name.
func (s Store) checkNoLetters(ctx context.Context, tx pgx.Tx, name string) error {
	rows, _ := tx.Query(ctx, s.Schema.SQL(`
		SELECT DISTINCT split_part(stream, '/', 1) FROM settle.dead_letters
		WHERE status IN ('open', 'redriving') AND starts_with(stream, $1::text) AND starts_with(command_id, 'event-')`),
		engine.InboxName(name, ""))
	inboxes, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, inbox := range inboxes {
		if other, _ := s.Registry.Inbox(inbox); other == nil {
			return refuse("%s has open dead letters under %q: discard them first", name, inbox)
		}
	}
	return err
}

func (s Store) transact(ctx context.Context, op string, work func(pgx.Tx) error) error {
	return classify(op, pgx.BeginTxFunc(ctx, s.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, work))
}

// classify is postgres.Classify for statements that the application had a hand
// in. A missing table or grant is then a mistake to report, not an outage to
// wait out, and the server's detail says which row or view is in the way.
func classify(op string, err error) error {
	server, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || errors.CodeOf(err) != errors.CodeOther {
		return postgres.Classify(op, err)
	}
	if server.Detail != "" {
		err = fmt.Errorf("%w: %s", err, server.Detail)
	}
	if strings.HasPrefix(server.Code, classBadStatement) {
		return newerr.Storage(errors.Permanent, op, err)
	}
	return postgres.Classify(op, err)
}
