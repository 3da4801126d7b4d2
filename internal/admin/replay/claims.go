package replay

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// Claims are the keys that an applied decision claimed or released, by scope. Each is
// "claim" or "release", a space and the key's digest, in the order of the digests.
type Claims map[string][]string

func claimsOf(lookups []engine.Lookup, applied bool) Claims {
	last := map[string]string{} // by digest, the name of the lookup that counts
	for _, l := range lookups {
		if _, _, ok := engine.ClaimOf(l.Name); ok && applied {
			last[l.Key] = l.Name
		}
	}
	if len(last) == 0 {
		return nil
	}
	claims := Claims{}
	for _, digest := range slices.Sorted(maps.Keys(last)) {
		verb, scope, _ := engine.ClaimOf(last[digest])
		claims[scope] = append(claims[scope], verb+" "+digest)
	}
	return claims
}

func (c Claims) equal(other Claims) bool { return maps.EqualFunc(c, other, slices.Equal) }

// claims notes how the claims of two verdicts differ.
func (d *differ) claims(original, replayed Claims) {
	object := func(claims Claims) map[string]any {
		data, _ := json.Marshal(claims) //nolint:errchkjson // It holds only strings.
		members, _ := parse(data).(map[string]any)
		return members
	}
	d.stream, d.index = event.StreamID{}, 0
	d.objects(path{rootClaims}, object(original), object(replayed))
}
