package subscription

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
)

// RebuildOptions adjust [Store.Rebuild].
type RebuildOptions struct {
	Restart  bool // do not go on with a rebuild that this build began
	Progress func(Progress)

	tolerant bool // the new tables may hold the streams that the live ones hold
}

// BuildAhead brings the tables of this build's new and changed models up to date
// beside the live ones, so that its replicas have only the last events to apply.
func (s Store) BuildAhead(ctx context.Context, report func(Progress)) error {
	for _, m := range s.Models() {
		err := persist(ctx, m, report, func() error {
			v, err := s.Survey(ctx)
			if err != nil {
				return err
			}
			if !v.IsLive(m) {
				id, err := v.asideID(ctx, m)
				if err != nil {
					return err
				}
				if err := s.noteProblem(ctx, id, s.follower(m, id).buildAfresh(ctx, m.Kind == engine.Async, report)); err != nil {
					return err
				}
			}
			return s.AddInPlace(ctx, m)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// buildAfresh is build with another attempt at every held event, however recently it failed.
func (f *follower) buildAfresh(ctx context.Context, tolerant bool, report func(Progress)) error {
	if _, err := f.Pool.Exec(ctx, f.Schema.SQL(`UPDATE settle.model_copies SET retry_held = true WHERE id = $1::integer AND NOT live`), f.id); err != nil {
		return classify("build read model "+f.model.Name, err)
	}
	return f.build(ctx, tolerant, true, report)
}

// Rebuild fills new tables for a read model from the events in PostgreSQL, and
// swaps them for the live ones, which serve and are written until then. It sends
// nothing, rides out outages, and leaves the live tables alone if it fails.
func (s Store) Rebuild(ctx context.Context, name string, options RebuildOptions) error {
	m, err := s.rebuildable(ctx, name)
	if err != nil {
		return err
	}
	var f *follower
	return persist(ctx, m, options.Progress, func() error {
		if f == nil {
			id, err := s.startCopy(ctx, m, m.Fingerprint, options.Restart)
			if err != nil {
				return err
			}
			f = s.follower(m, id)
		}
		err := f.buildAfresh(ctx, options.tolerant, options.Progress)
		if err == nil {
			err = s.swapRebuilt(ctx, f)
		}
		if errors.Is(err, errGone) {
			return newerr.InvalidState("another process has restarted the rebuild of %s", name)
		}
		return s.noteProblem(ctx, f.id, err)
	})
}

// swapRebuilt leaves a changed inline model to the rollout, if there is one.
func (s Store) swapRebuilt(ctx context.Context, f *follower) error {
	v, err := s.Survey(ctx)
	switch {
	case err != nil:
		return err
	case v.Gated(f.model) && v.Served:
		return newerr.InvalidState("the new tables of %s are ready, and go live when the rollout ends: %w", f.model.Name, ErrRollout)
	}
	return s.swap(ctx, []*follower{f}, false)
}

func (s Store) rebuildable(ctx context.Context, name string) (*engine.Subscriber, error) {
	switch m := s.Registry.Subscriber(name); {
	case m == nil:
		return nil, newerr.InvalidState("this build has no read model %.80q", name)
	case m.Kind == engine.Reaction:
		return nil, newerr.InvalidState("%s is a reaction, and running it again would repeat its effects", name)
	default:
		return m, s.Check(ctx)
	}
}

// startCopy returns the id of an empty copy, or of the one that this build began.
func (s Store) startCopy(ctx context.Context, m *engine.Subscriber, fingerprint string, restart bool) (id int, err error) {
	err = s.transact(ctx, "rebuild "+m.Name, func(tx pgx.Tx) error {
		if err := s.lockSwaps(ctx, tx); err != nil {
			return err
		}
		all, err := s.copiesOf(ctx, tx, m.Name)
		if err != nil {
			return err
		}
		if c := all.aside(m.Name, fingerprint); c != nil && (restart || c.RebuiltBy == nil || *c.RebuiltBy != s.Build) {
			if err := s.dropCopy(ctx, tx, c.ID); err != nil {
				return err
			}
		}
		id, err = s.addCopy(ctx, tx, m, fingerprint, &s.Build)
		return err
	})
	return id, err
}

// persist repeats work for as long as it fails for a reason that may pass.
func persist(ctx context.Context, m *engine.Subscriber, report func(Progress), work func() error) error {
	return wait.Retry(ctx, wait.Backoff(50*time.Millisecond, 2*time.Second), func(err error) bool {
		retryable := ctx.Err() == nil && errors.IsRetryable(err)
		if retryable && report != nil {
			report(Progress{Name: m.Name, Waiting: err})
		}
		return retryable
	}, work)
}
