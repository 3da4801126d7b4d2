package history

import (
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/postgres"
)

// maxClaimsRemembered bounds the keys that a check compares with each other, at about 50 bytes each.
const maxClaimsRemembered = 1 << 20

// A Claim is a unique key that a row's aggregate takes with its event, as a handler would have.
type Claim struct {
	Scope string `json:"scope"`
	Key   string `json:"key"`

	digest engine.ClaimKey
}

// judgeClaims gives the new rows their keys, unless PostgreSQL or an earlier row has another holder for one.
func (r *run) judgeClaims(ctx context.Context, entries []entry, p *plan) error {
	var (
		claiming []*entry
		keys     [][]byte
	)
	for i := range entries {
		if e := &entries[i]; len(e.Claims) > 0 && e.Err == nil && !e.present {
			claiming, keys = append(claiming, e), append(keys, postgres.Column(e.Claims, func(c *Claim) []byte { return c.digest[:] })...)
		}
	}
	if len(claiming) == 0 {
		return nil
	}
	var (
		key    []byte
		holder event.StreamID
	)
	holders, b := claim.Holders{}, postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(`SELECT key, holder FROM settle.claims WHERE key = ANY ($1::bytea[])`), keys).
		Query(postgres.ForEach([]any{&key, postgres.Stream(&holder)}, func() error {
			holders[engine.ClaimKey(key)] = holder
			return nil
		}))
	if err := r.Pool.SendBatch(ctx, b).Close(); err != nil {
		return postgres.Classify("read the claims", err)
	}
	p.claims = map[engine.ClaimKey]engine.Claim{}
	for _, e := range claiming {
		for _, c := range e.Claims {
			switch other, held := holders[c.digest]; {
			case held && other != e.Event.Stream:
				e.Err = fmt.Errorf("its key of %q is held by %s", c.Scope, name(other))
			case !r.writing && r.claimedEarlier(c.digest, e.Event.Stream):
				e.Err = fmt.Errorf("its key of %q is held by the aggregate of an earlier row", c.Scope)
			default:
				holders[c.digest], p.claims[c.digest] = e.Event.Stream, engine.Claim{Key: c.digest, After: e.Event.Stream}
			}
		}
	}
	return nil
}

// claimedEarlier reports whether a check has seen another aggregate take a key, and notes this one if not.
func (r *run) claimedEarlier(key engine.ClaimKey, holder event.StreamID) bool {
	short, hash := [16]byte(key[:16]), maphash.Comparable(r.heads.seed, holder)
	earlier, found := r.claimed[short]
	if !found && len(r.claimed) < maxClaimsRemembered {
		r.claimed[short] = hash
	}
	return found && earlier != hash
}

// queueLockClaims locks a plan's keys. Once the batch has run, write queues their new holders.
func (r *run) queueLockClaims(b *pgx.Batch, p *plan) (write func(*pgx.Batch) error) {
	locked := claim.Holders{}
	claim.QueueLock(b, r.Schema, slices.Collect(maps.Keys(p.claims)), locked)
	return func(b *pgx.Batch) error {
		for key, holder := range locked {
			if holder != (event.StreamID{}) && holder != p.claims[key].After {
				return errMoved
			}
		}
		claim.QueueWrite(b, r.Schema, locked, p.claims)
		return nil
	}
}
