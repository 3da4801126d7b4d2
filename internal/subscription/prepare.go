package subscription

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// Prepare registers the read models and reactions that the database has not
// seen, and creates their tables. Any number of processes may call it at once.
func (s Store) Prepare(ctx context.Context) error {
	if err := s.inherit(ctx); err != nil {
		return err
	}
	if missing, err := s.missing(ctx, s.Pool); err != nil || len(missing) == 0 {
		return err
	}
	err := s.transact(ctx, "register read models and reactions", func(tx pgx.Tx) error {
		if err := s.lockSwaps(ctx, tx); err != nil {
			return err
		}
		missing, err := s.missing(ctx, tx)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(missing, func(sub *engine.Subscriber) bool { return sub.FromNow }) {
			if err := closeGate(ctx, tx, s.Schema, maxLockTimeout); err != nil {
				return err
			}
		}
		for _, sub := range missing {
			if err := s.register(ctx, tx, sub); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	// In a new service, the inline models have nothing to catch up on and nobody to wait for.
	v, err := s.Survey(ctx)
	if err != nil || v.CanCommit || v.Served || v.end > 0 {
		return err
	}
	if err := v.TakeOver(ctx); errors.IsRetryable(err) && !IsTurnOfAnother(err) {
		return err
	}
	return nil // the replicas meet any other failure again, and report it
}

// Check fails if [Store.Prepare] has anything to create.
func (s Store) Check(ctx context.Context) error {
	missing, err := s.missing(ctx, s.Pool)
	switch {
	case err != nil:
		return err
	case len(missing) > 0:
		return notRegistered(missing[0].Name)
	}
	return s.inherit(ctx)
}

func notRegistered(name string) error {
	return newerr.InvalidState("the database does not know %s yet: run `consumer migrate`", name)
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
			return nil, newerr.InvalidState("%s is of the kind %s in the database, and %s in this build: give it a new name", sub.Name, kind, sub.Kind)
		}
	}
	return missing, nil
}

// register needs the gate closed for a subscriber that starts from now. The events
// that await the relay will then take the next positions, before any later one.
//
// A new async model is live at once. A new inline model is not, since the replicas
// that lack it could then no longer commit.
func (s Store) register(ctx context.Context, tx pgx.Tx, sub *engine.Subscriber) error {
	_, err := tx.Exec(ctx, s.Schema.SQL(`
		INSERT INTO settle.subscriptions (name, kind, fingerprint, origin, position)
		SELECT $1::text, $2::text, $3::text, origin, CASE $2::text WHEN 'reaction' THEN origin END
		FROM (SELECT CASE WHEN $4::boolean THEN (`+eventlog.SelectCommitted+`) ELSE 0 END) o (origin)`),
		sub.Name, string(sub.Kind), sub.Fingerprint, sub.FromNow)
	if err != nil || sub.Kind == engine.Reaction {
		return err
	}
	if err := createSchema(ctx, tx, ReadSchema(s.Schema)); err != nil {
		return err
	}
	id, err := s.addCopy(ctx, tx, sub, sub.Fingerprint, nil)
	if err != nil {
		return err
	}
	if err := s.createCopy(ctx, tx, sub, &modelCopy{ID: id, Name: sub.Name}); err != nil || sub.Kind == engine.Inline {
		return err
	}
	_, err = tx.Exec(ctx, s.Schema.SQL(`SELECT settle.move_copy($1::integer, true)`), id)
	return err
}

// Drop forgets a read model or a reaction that is no longer deployed, and drops
// its tables. It reports whether there was one.
func (s Store) Drop(ctx context.Context, name string) (found bool, err error) {
	if s.Registry.Subscriber(name) != nil {
		return false, newerr.InvalidState("this build declares %s: remove it from the application first", name)
	}
	err = s.transact(ctx, "drop "+name, func(tx pgx.Tx) error {
		if err := s.lockSwaps(ctx, tx); err != nil {
			return err
		}
		var deployed bool
		err := tx.QueryRow(ctx, s.Schema.SQL(`
			SELECT EXISTS (SELECT FROM settle.subscriptions WHERE name = $1::text),
			       EXISTS (SELECT FROM settle.members WHERE expires_at > now() AND catalog ? ('subscriber ' || $1::text))`), name).Scan(&found, &deployed)
		switch {
		case err != nil || !found:
			return err
		case deployed:
			return newerr.InvalidState("a running replica still declares %s", name)
		}
		if err := s.checkNoLetters(ctx, tx, name); err != nil {
			return err
		}
		all, err := s.copiesOf(ctx, tx, name)
		if err != nil {
			return err
		}
		for _, c := range all {
			if err := s.dropCopy(ctx, tx, c.ID); err != nil {
				return err
			}
		}
		_, err = tx.Exec(ctx, s.Schema.SQL(`DELETE FROM settle.subscriptions WHERE name = $1::text`), name)
		return err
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
			return newerr.InvalidState("%s has open dead letters under %q: discard them first", name, inbox)
		}
	}
	return err
}
