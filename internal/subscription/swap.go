package subscription

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	// swapLockTimeout is how long a swap waits for a lock while commands or readers wait behind it.
	swapLockTimeout = 300 * time.Millisecond

	// maxLockTimeout is how long it waits for a lock that holds up nobody. It is above
	// deadlock_timeout, after which autovacuum gives way.
	maxLockTimeout = 2 * time.Second
)

// ErrRollout means that a swap must wait for replicas of another build to stop.
var ErrRollout = errors.New("a running replica has the declaration that is live")

// A replacement is one model's part in a swap.
type replacement struct {
	next     *follower  // nil if the model has been removed
	old, new *modelCopy // old is nil if no copy is live
}

// swap makes copies live, and catches them up again for as long as it finds too much left
// to do. If takeOver is set, it also retires the inline models that this build lacks.
//
// Only a swap that involves an inline model closes the gate. No commit and no claim of the relay's is
// then in flight, so the events that await the relay have their positions for certain, and it does not need the relay.
func (s Store) swap(ctx context.Context, next []*follower, takeOver bool) error {
	for {
		behind := false
		swapping, cancel := context.WithTimeout(ctx, storageTimeout+s.timeout())
		err := s.transact(swapping, "swap the tables of read models", func(tx pgx.Tx) (err error) {
			behind, err = s.trySwap(swapping, tx, next, takeOver)
			return err
		})
		cancel()
		if errors.Is(err, errAgain) {
			continue
		}
		if postgres.State(err) == stateNoPrivilege {
			return fmt.Errorf("%w; tables are swapped with the rights of the schema's owner, so if another role owns them, GRANT that role TO the owner", err)
		}
		if err != nil || !behind {
			return err
		}
		for _, f := range next {
			if err := f.catchUp(ctx, logEnd, nil); err != nil {
				return err
			}
		}
	}
}

func (s Store) trySwap(ctx context.Context, tx pgx.Tx, next []*follower, takeOver bool) (behind bool, err error) {
	changes, gated, err := s.lockForSwap(ctx, tx, next, takeOver)
	if err != nil || len(changes) == 0 {
		return false, err
	}
	if err := s.checkNoRollout(ctx, tx, changes, gated); err != nil {
		return false, err
	}
	for _, r := range changes {
		if r.new == nil {
			continue
		}
		if r.new.Tables == nil {
			return true, nil // emptyCopy has dropped them, and its next turn creates them
		}
		if stale, err := r.next.hasAppliedSkip(ctx, tx, r.new); stale || err != nil {
			return stale, err // its next turn empties it
		}
	}
	var committed int64
	if gated {
		if err := s.closeGateFor(ctx, tx, next); err != nil {
			return false, err
		}
		if err := tx.QueryRow(ctx, s.Schema.SQL(eventlog.SelectCommitted)).Scan(&committed); err != nil {
			return false, err
		}
	}
	deadline := time.Now().Add(swapLockTimeout)
	for _, r := range changes {
		if r.old != nil && r.old.Kind == engine.Inline {
			r.old.Position = committed
		}
		if r.new == nil {
			continue
		}
		// No reader is to see fewer events than before.
		goal := committed
		if !gated && r.old != nil {
			goal = r.old.Position
		}
		reached, err := r.next.finish(ctx, tx, r.new, goal, deadline)
		if err != nil {
			return false, err
		}
		behind = behind || !reached
	}
	if behind {
		return true, nil
	}
	return false, s.move(ctx, tx, changes, gated)
}

// closeGateFor waits twice as long after each failure, or slow commits would keep a swap out for ever.
func (s Store) closeGateFor(ctx context.Context, tx pgx.Tx, next []*follower) error {
	if len(next) == 0 {
		return closeGate(ctx, tx, s.Schema, swapLockTimeout)
	}
	f := next[0]
	err := closeGate(ctx, tx, s.Schema, f.gateTimeout)
	if err != nil {
		f.gateTimeout = min(2*f.gateTimeout, maxLockTimeout)
	}
	return err
}

// lockSwaps makes the transactions that change which copies are live take turns.
func (s Store) lockSwaps(ctx context.Context, tx pgx.Tx) error {
	b := &pgx.Batch{}
	s.queueLock(b, 0)
	b.Queue(s.Schema.SQL(`SELECT pg_advisory_xact_lock(`+copyLock+`)`), 0)
	return tx.SendBatch(ctx, b).Close()
}

// lockForSwap locks the copies that a swap involves and what they skip, and carries the administrators' additions over.
func (s Store) lockForSwap(ctx context.Context, tx pgx.Tx, next []*follower, takeOver bool) (changes []replacement, gated bool, err error) {
	if err := s.lockSwaps(ctx, tx); err != nil {
		return nil, false, err
	}
	if err := s.lockSkips(ctx, tx); err != nil {
		return nil, false, err
	}
	var all copies
	b := &pgx.Batch{}
	s.queueCopies(b, &all, ``)
	if err := tx.SendBatch(ctx, b).Close(); err != nil {
		return nil, false, err
	}
	for _, f := range next {
		r := replacement{next: f, old: all.live(f.model.Name)}
		if r.old != nil && r.old.ID == f.id {
			continue // another process has swapped it
		}
		r.new, err = s.lock(ctx, tx, f.id, true)
		if err != nil {
			return nil, false, err
		}
		if r.old != nil {
			r.old, err = s.lock(ctx, tx, r.old.ID, true)
			if err != nil {
				return nil, false, err
			}
		}
		if _, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.carry_over($1::integer)`), f.id); err != nil {
			return nil, false, err
		}
		changes, gated = append(changes, r), gated || all.gated(f.model)
	}
	for i := range all {
		if c := &all[i]; takeOver && c.Live && c.Kind == engine.Inline && s.fingerprint(c.Name) == "" {
			changes, gated = append(changes, replacement{old: c}), true
		}
	}
	return changes, gated, nil
}

// selectServed is true if a running consumer can commit with the live inline models.
const selectServed = `SELECT EXISTS (SELECT FROM settle.live_inline l, ` + runningConsumers + ` AND coalesce(m.catalog ->> 'inline models', '') = l.models)`

// checkNoRollout fails if the swap would take the live tables from a replica that writes them.
func (s Store) checkNoRollout(ctx context.Context, tx pgx.Tx, changes []replacement, gated bool) error {
	for _, r := range changes {
		if r.old != nil && r.new != nil && r.old.Fingerprint == r.new.Fingerprint {
			continue
		}
		served := r.old != nil && r.old.Deployed
		if gated {
			if err := tx.QueryRow(ctx, s.Schema.SQL(selectServed)).Scan(&served); err != nil {
				return err
			}
		}
		if served {
			return newerr.InvalidState("cannot swap the tables yet: %w", ErrRollout)
		}
	}
	return nil
}

// finish applies a copy's last events, and reports whether it has reached goal with nothing newly held.
func (f *follower) finish(ctx context.Context, tx pgx.Tx, c *modelCopy, goal int64, deadline time.Time) (reached bool, err error) {
	if c.Position < goal {
		t, err := f.begin(ctx, tx, c)
		if err != nil {
			return false, err
		}
		t.deadline = deadline
		for first := true; c.Position < goal && (first || !t.spent()); first = false {
			if err := t.advance(ctx, eventlog.LoggedAndQueued, goal); err != nil {
				return false, err
			}
			if err := t.stop(); err != nil {
				return false, err
			}
		}
		if err := t.save(ctx); err != nil {
			return false, err
		}
	}
	if c.Position < goal || c.RetryHeld {
		return false, nil
	}
	return true, f.checkNotBlocked(ctx, tx, c.Name, c.ID, c.Kind == engine.Async)
}

// move takes the old tables out of the read schema, and puts the new ones in.
func (s Store) move(ctx context.Context, tx pgx.Tx, changes []replacement, gated bool) error {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, milliseconds(swapLockTimeout))
	for _, r := range changes {
		if r.old == nil {
			continue
		}
		s.queueResolveAll(b, r.old)
		if r.new != nil && r.new.Fingerprint == r.old.Fingerprint {
			b.Queue(s.Schema.SQL(`SELECT settle.drop_copy($1::integer)`), r.old.ID) // no rollback wants what a rebuild has replaced
			continue
		}
		b.Queue(s.Schema.SQL(`SELECT settle.drop_copy(id) FROM settle.model_copies WHERE name = $1::text AND fingerprint = $2::text AND NOT live`),
			r.old.Name, r.old.Fingerprint) // an unfinished rebuild
		b.Queue(s.Schema.SQL(`SELECT settle.move_copy($1::integer, false)`), r.old.ID)
		b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET position = $2::bigint WHERE id = $1::integer`), r.old.ID, r.old.Position)
	}
	for _, r := range changes {
		if r.new != nil {
			b.Queue(s.Schema.SQL(`SELECT settle.move_copy($1::integer, true)`), r.new.ID)
			b.Queue(s.Schema.SQL(`UPDATE settle.held_events SET attempts = 0, due_at = now() WHERE copy = $1::integer AND due_at IS NOT NULL`), r.new.ID)
			b.Queue(s.Schema.SQL(`UPDATE settle.subscriptions SET kind = $2::text, fingerprint = $3::text WHERE name = $1::text`),
				r.new.Name, string(r.new.Kind), r.new.Fingerprint)
		}
	}
	if gated {
		b.Queue(s.Schema.SQL(`UPDATE settle.last_swap SET swapped_at = now()`))
	}
	err := tx.SendBatch(ctx, b).Close()
	if errors.CodeOf(classify("", err)) == errors.CodeLockBusy {
		return fmt.Errorf("a long query or transaction is using the live tables: %w", err)
	}
	return err
}
