package engine

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// maxClaimKeyBytes limits the key that a handler claims.
const maxClaimKeyBytes = 4 << 10

// A ClaimKey is the digest of a scope and a key, which is all that is stored of the key.
type ClaimKey [sha256.Size]byte

// claimKey makes stored values, so its recipe must never change.
func claimKey(scope, key string) ClaimKey {
	return sha256.Sum256(append(binary.AppendUvarint(nil, uint64(len(scope))), scope+key...))
}

// A Claim is one key whose holder a decision saw, and perhaps changed. The
// holder of a free key is the zero StreamID.
//
// A claim needs no version. A decision depends on the holder alone, so it stands
// if the key has changed hands and come back.
type Claim struct {
	Key           ClaimKey
	Before, After event.StreamID
}

// A ClaimEnv is an [Env] that knows who holds each key. Any other Env is asked
// through [Env.Lookup] for the answer that was recorded, which is how replay works.
type ClaimEnv interface {
	// Holder returns the aggregate that holds a key. Decide asks once for each key.
	Holder(ctx context.Context, key ClaimKey) (event.StreamID, error)
}

// A decision records each use of a key as a [Lookup], whose name is a verb, a space
// and the scope. No name of an application's lookup has a space.
const (
	verbClaim   = "claim"
	verbRelease = "release"

	answerAvailable = `"available"` // free, or the addressed aggregate's own
	answerTaken     = `"taken"`
)

// ClaimOf takes apart the name of a lookup, if that records a claim or a release.
func ClaimOf(name string) (verb, scope string, ok bool) { return strings.Cut(name, " ") }

// Claim makes the addressed aggregate the holder of a key, unless another is.
func (run *Run) Claim(scope, key string) error {
	available, err := run.setHolder(verbClaim, scope, key, run.in.Stream)
	if err != nil || available {
		return err
	}
	// The text goes to the sender, the journal and logs, so it names neither the key nor its holder.
	return errors.Rejected("that key of %q is already taken", scope)
}

// Release frees a key, unless another aggregate holds it.
func (run *Run) Release(scope, key string) {
	_, _ = run.setHolder(verbRelease, scope, key, event.StreamID{}) // its errors fail the decision
}

// setHolder gives a key a new holder, if the key is available.
func (run *Run) setHolder(verb, scope, text string, holder event.StreamID) (available bool, err error) {
	switch err := wire.CheckID("the scope", scope); {
	case err != nil:
		return false, run.fail(newerr.InvalidState("%s: %s", verb, err.Error()))
	case text == "":
		return false, run.fail(newerr.InvalidState("%s: the key of %q is empty", verb, scope))
	case len(text) > maxClaimKeyBytes:
		return false, run.fail(tooLarge("%s: the key of %q is %d bytes, and the limit is %d", verb, scope, len(text), maxClaimKeyBytes))
	}
	key := claimKey(scope, text)
	name, digest := verb+" "+scope, hex.EncodeToString(key[:])
	answer, err := run.answer(name, digest, func() (Lookup, error) {
		if env, live := run.env.(ClaimEnv); live {
			return run.availability(env, key)
		}
		return run.env.Lookup(run.ctx, name, digest, func(context.Context) Lookup { return Lookup{} })
	})
	switch {
	case err != nil || string(answer.Value) == answerTaken:
		return false, err
	case string(answer.Value) != answerAvailable:
		return false, run.fail(newerr.InvalidState("%s: nothing says who holds the key of %q", verb, scope))
	}
	if run.out.holders == nil {
		run.out.holders = map[ClaimKey]event.StreamID{}
	}
	run.out.holders[key] = holder
	return true, nil
}

// availability reads a key's holder, on which the decision then depends.
func (run *Run) availability(env ClaimEnv, key ClaimKey) (Lookup, error) {
	// Whoever locks the addressed aggregate's head thus keeps its claims from changing.
	if _, err := run.own(); err != nil {
		return Lookup{}, err
	}
	i := slices.IndexFunc(run.claims, func(c Claim) bool { return c.Key == key })
	if i < 0 {
		holder, err := env.Holder(run.ctx, key)
		if err != nil {
			return Lookup{}, err
		}
		i, run.claims = len(run.claims), append(run.claims, Claim{Key: key, Before: holder, After: holder})
	}
	if holder := run.claims[i].Before; holder != run.in.Stream && holder != (event.StreamID{}) {
		return Lookup{Value: []byte(answerTaken)}, nil
	}
	return Lookup{Value: []byte(answerAvailable)}, nil
}

// moveClaims gives the keys the holders that the handler has asked for.
func (run *Run) moveClaims() {
	for i, c := range run.claims {
		if holder, set := run.out.holders[c.Key]; set {
			run.claims[i].After = holder
		}
	}
}
