package erasure

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
)

// freeClaims frees the keys that are the person's strings. Only a key's digest is stored, so a key that a handler has built from
// several strings cannot be recognised. Such a key is freed if the person's own aggregate holds it, and stays if another does.
func (x *erasure) freeClaims(ctx context.Context, found *findings) error {
	personal, untagged := keysOf(found.scopes, x.person.Strings()), keysOf(found.scopes, slices.Collect(maps.Keys(found.untagged)))
	freed := map[event.StreamID][]engine.ClaimKey{}
	streams := slices.DeleteFunc(x.streams(found), func(s event.StreamID) bool { return !x.owns(s, found) })
	var (
		digest []byte
		holder event.StreamID
	)
	err := x.scan(ctx, "the claims", `SELECT key, holder FROM settle.claims WHERE holder = ANY ($1::text[])`, []any{names(streams)},
		into([]any{&digest, postgres.Stream(&holder)}, func() error {
			key := engine.ClaimKey(digest)
			if personal[key] || holder == x.person.ID && !untagged[key] {
				freed[holder] = append(freed[holder], key)
			}
			return nil
		}))
	if err != nil {
		return err
	}
	for holder, keys := range freed {
		err := x.write(ctx, "the claims", func(tx pgx.Tx) error {
			b := &pgx.Batch{}
			eventsql.QueueMoves(b, x.schema(), []eventsql.Move{{Stream: holder}}, func(event.StreamID, int64) {})
			claim.QueueFree(b, x.schema(), holder, keys)
			return tx.SendBatch(ctx, b).Close()
		})
		if err != nil {
			return err
		}
		x.report.Claims += len(keys)
	}
	return nil
}

// keysOf returns the digests of some strings in each scope, as they are and in the forms that handlers commonly give keys.
func keysOf(scopes map[string]bool, texts []string) map[engine.ClaimKey]bool {
	keys := map[engine.ClaimKey]bool{}
	for scope := range scopes {
		for _, text := range texts {
			trimmed := strings.TrimSpace(text)
			for _, form := range []string{text, trimmed, strings.ToLower(trimmed), strings.ToUpper(trimmed)} {
				if key, err := engine.ClaimKeyOf(scope, form); err == nil {
					keys[key] = true
				}
			}
		}
	}
	return keys
}

// scopesOnly returns the lookups that are claims, without their keys. A later erasure needs the scopes.
func scopesOnly(lookups []engine.Lookup) (claims []engine.Lookup) {
	for _, l := range lookups {
		if _, _, isClaim := engine.ClaimOf(l.Name); isClaim {
			claims = append(claims, engine.Lookup{Name: l.Name})
		}
	}
	return claims
}
