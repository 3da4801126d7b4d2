package consumer

import (
	"context"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
)

// A claimed key goes through a batch as a stream does, with its holder in place of
// a version: a round keeps its steps in agreement on the holder, and the
// transaction locks the key with the heads, and finds out whether they were right.

// claimBytes is about what one claim adds to the memory of a round, with its lookup.
const claimBytes = 512

// Holder implements [engine.ClaimEnv].
func (e *env) Holder(ctx context.Context, key engine.ClaimKey) (event.StreamID, error) {
	defer e.leaveStorage(e.enterStorage())
	holder, _ := ask(e.owner, func(r *round) *event.StreamID { return r.holder(key) })
	if holder != nil {
		return *holder, nil
	}
	// Cancelling a query costs its connection, so the read outlasts a handler that times out on it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
	defer cancel()
	return claim.Holder(ctx, e.replica.Pool, e.replica.db.schema, key)
}

// holder returns who holds a key after the steps so far, or nil if the round cannot tell.
func (r *round) holder(key engine.ClaimKey) *event.StreamID {
	if holder, known := r.holders[key]; known {
		return &holder
	}
	if holder, locked := r.view.holders[key]; locked {
		return &holder
	}
	return nil
}

// claimsCurrent reports whether no key that a decision saw has another holder, as far as the round knows.
func (r *round) claimsCurrent(d *engine.Decision) bool {
	return !slices.ContainsFunc(d.Claims, func(c engine.Claim) bool {
		holder := r.holder(c.Key)
		return holder != nil && *holder != c.Before
	})
}

// claimsLocked reports whether the transaction has locked every key that a decision saw.
func (r *round) claimsLocked(d *engine.Decision) bool {
	return !slices.ContainsFunc(d.Claims, func(c engine.Claim) bool {
		_, locked := r.view.holders[c.Key]
		return !locked
	})
}

// takeClaims adds a decision's claims to the round's history.
func (r *round) takeClaims(d *engine.Decision) {
	for _, c := range d.Claims {
		r.holders[c.Key] = c.After
	}
	r.bytes += claimBytes * len(d.Claims)
}

// claimChanges has each key that the decisions depend on, with its holder before them and after.
type claimChanges map[engine.ClaimKey]engine.Claim

func claimChangesOf(steps []*step) claimChanges {
	changes := claimChanges{}
	for _, s := range steps {
		for _, c := range s.decision.Claims {
			if earlier, seen := changes[c.Key]; seen {
				c.Before = earlier.Before
			}
			changes[c.Key] = c
		}
	}
	return changes
}

// beyond returns the keys that are not among those locked.
func (changes claimChanges) beyond(locked claim.Holders) (keys []engine.ClaimKey) {
	for key := range changes {
		if _, found := locked[key]; !found {
			keys = append(keys, key)
		}
	}
	return keys
}

// stale reports whether any of the keys, all locked by now, has another holder than the decisions believed.
func (changes claimChanges) stale(locked claim.Holders) bool {
	for key, c := range changes {
		if c.Before != locked[key] {
			return true
		}
	}
	return false
}
