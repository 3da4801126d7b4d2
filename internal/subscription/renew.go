package subscription

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
)

// handling returns the copies that may have applied events of these types, written "aggregate.type".
func (s Store) handling(ctx context.Context, events []string) (found copies, err error) {
	if len(events) == 0 {
		return nil, nil
	}
	b := &pgx.Batch{}
	s.queueCopies(b, &found, `WHERE events IS NULL OR events && $1::text[]`, events)
	err = s.Pool.SendBatch(ctx, b).Close()
	return found, classify("look up the read models", err)
}

// Handling names the read models that [Store.Renew] would work on.
func (s Store) Handling(ctx context.Context, events []string) ([]string, error) {
	found, err := s.handling(ctx, events)
	names := []string{}
	for _, c := range found {
		names = append(names, c.Name)
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// Renew removes from every table what events of these types held before they were changed in
// place. It empties the copies that are not live, since only their own builds could
// correct them, and rebuilds the live ones.
func (s Store) Renew(ctx context.Context, events []string, report func(Progress)) error {
	found, err := s.handling(ctx, events)
	if err != nil {
		return err
	}
	for _, c := range slices.DeleteFunc(found, func(c modelCopy) bool { return c.Live }) {
		err := s.transact(ctx, "empty the old tables of read model "+c.Name, func(tx pgx.Tx) error { return s.emptyUnlessLive(ctx, tx, c.ID) })
		if err != nil && !errors.Is(err, errGone) {
			return err
		}
	}
	if found, err = s.handling(ctx, events); err != nil { // one may have gone live meanwhile
		return err
	}
	var failures []error
	for _, c := range found {
		switch mine := s.fingerprint(c.Name); {
		case !c.Live:
		case mine == "":
			failures = append(failures, newerr.InvalidState("this build has no read model %s, whose tables are still there: use the build that has it, or run `projections drop %[1]s --yes`", c.Name))
		case mine != c.Fingerprint:
			failures = append(failures, newerr.InvalidState("the live tables of %s are not those that this build declares: use the build that runs", c.Name))
		default:
			failures = append(failures, s.Rebuild(ctx, c.Name, RebuildOptions{Restart: true, Progress: report, tolerant: c.Kind == engine.Async}))
		}
	}
	return errors.Join(failures...)
}

// emptyUnlessLive empties a copy, unless it has gone live by the time that tx has its lock. It drops that of a rebuild or a verify.
func (s Store) emptyUnlessLive(ctx context.Context, tx pgx.Tx, id int) error {
	switch c, err := s.lock(ctx, tx, id, true); {
	case err != nil || c.Live:
		return err
	case c.RebuiltBy != nil:
		return s.dropCopy(ctx, tx, id)
	}
	return s.emptyCopy(ctx, tx, id)
}
