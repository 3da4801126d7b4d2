package subscription

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// A Survey is the read models at one moment, as one build sees them.
type Survey struct {
	store  Store
	copies copies
	end    int64

	// CanCommit means that this build's inline models are the live ones.
	CanCommit bool

	// Served means that the same is true of a running consumer, of any build.
	Served bool
}

// Survey reads the state of the read models in one round trip.
func (s Store) Survey(ctx context.Context) (*Survey, error) {
	v := &Survey{store: s}
	b := postgres.NewPinnedBatch()
	b.Queue(s.Schema.SQL(`SELECT (`+eventlog.SelectEnd+`), (`+selectServed+`), models = $1::text FROM settle.live_inline`), s.Registry.InlineModels()).
		QueryRow(func(row pgx.Row) error { return row.Scan(&v.end, &v.Served, &v.CanCommit) })
	s.queueCopies(b, &v.copies, ``)
	err := s.Pool.SendBatch(ctx, b).Close()
	return v, postgres.Classify("read the state of the read models", err)
}

// IsLive reports whether the live tables are those that m declares.
func (v *Survey) IsLive(m *engine.Subscriber) bool { return v.copies.serves(m) }

// Gated reports whether this build cannot commit until m is live.
func (v *Survey) Gated(m *engine.Subscriber) bool { return !v.IsLive(m) && v.copies.gated(m) }

// WrittenByOthers reports whether replicas with another declaration of m keep its live tables current.
func (v *Survey) WrittenByOthers(m *engine.Subscriber) bool {
	live := v.copies.live(m.Name)
	return !v.IsLive(m) && live != nil && live.Deployed
}

// IsNear reports whether m has new tables that lack no more than a page of events, or about a second's work.
func (v *Survey) IsNear(m *engine.Subscriber) bool {
	c := v.copies.aside(m.Name, m.Fingerprint)
	return c != nil && c.Tables != nil && v.end-c.Position <= max(pageEvents, int64(c.Pace))
}

// HasWork reports whether [Survey.Work] would do anything for m.
func (v *Survey) HasWork(m *engine.Subscriber) bool {
	live := v.copies.live(m.Name)
	if v.IsLive(m) {
		return m.Kind == engine.Async && !live.Paused && (live.Position < v.end || live.Due || live.Problem != "")
	}
	c := v.copies.aside(m.Name, m.Fingerprint)
	return c == nil || c.Tables == nil || c.Position < v.end || c.Due || c.RetryHeld || c.Problem != "" || v.maySwap(m)
}

// maySwap reports whether an async model's new tables are to go live as soon as they can.
func (v *Survey) maySwap(m *engine.Subscriber) bool {
	live := v.copies.live(m.Name)
	return !v.copies.gated(m) && (live == nil || !live.Deployed && !live.Paused)
}

// Work brings m's tables up to date. If they are not live, it succeeds only if they
// could be, and then swaps those of an async model whose old replicas have gone.
// With inspect, it also carries over what administrators have added to the live tables.
func (v *Survey) Work(ctx context.Context, m *engine.Subscriber, inspect bool, report func(Progress)) error {
	s := v.store
	if v.IsLive(m) {
		live := v.copies.live(m.Name)
		err := s.follower(m, live.ID).catchUp(ctx, logEnd, nil)
		if err == nil && live.Problem == "" {
			return nil
		}
		return s.noteProblem(ctx, live.ID, err)
	}
	if c := v.copies.aside(m.Name, m.Fingerprint); c != nil && c.Problem != "" {
		inspect = true
	}
	id, err := v.asideID(ctx, m)
	if err != nil {
		return err
	}
	f := s.follower(m, id)
	err = f.build(ctx, m.Kind == engine.Async, inspect, report)
	if err == nil && v.maySwap(m) {
		err = s.swap(ctx, []*follower{f}, false)
	}
	return s.noteProblem(ctx, id, err)
}

func (v *Survey) asideID(ctx context.Context, m *engine.Subscriber) (int, error) {
	if c := v.copies.aside(m.Name, m.Fingerprint); c != nil {
		return c.ID, nil
	}
	return v.store.addCopy(ctx, v.store.Pool, m, m.Fingerprint, nil)
}

// build catches a copy up, and fails if anything would then keep it from going live.
func (f *follower) build(ctx context.Context, tolerant, inspect bool, report func(Progress)) error {
	f.waitsForLock = inspect
	if err := f.catchUp(ctx, logEnd, report); err != nil {
		return err
	}
	if err := f.checkNotBlocked(ctx, f.Pool, f.model.Name, f.id, tolerant); err != nil || !inspect {
		return err
	}
	return f.transact(ctx, "prepare the new tables of read model "+f.model.Name, func(tx pgx.Tx) error {
		if _, err := f.lock(ctx, tx, f.id, true); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, f.Schema.SQL(`SELECT settle.carry_over($1::integer)`), f.id); err != nil {
			return err
		}
		return f.checkNamesFree(ctx, tx, f.model, f.id)
	})
}

// TakeOver makes this build's inline models the live ones, all at once. Their
// tables must have been built, and no consumer with the live ones may be running.
func (v *Survey) TakeOver(ctx context.Context) error {
	s := v.store
	var next []*follower
	for _, m := range slices.DeleteFunc(s.Models(), func(m *engine.Subscriber) bool { return !v.Gated(m) }) {
		c := v.copies.aside(m.Name, m.Fingerprint)
		if c == nil || c.Tables == nil {
			return errGone
		}
		next = append(next, s.follower(m, c.ID))
	}
	err := s.swap(ctx, next, true)
	for _, f := range next {
		err = s.noteProblem(ctx, f.id, err)
	}
	return err
}
