// Package claim stores which aggregate holds each unique key.
//
// A transaction locks its heads first, and then its keys in the order of their
// bytes, so that no two wait for each other.
package claim

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// Holders has the aggregate that holds each key, or the zero StreamID for a free key.
type Holders map[engine.ClaimKey]event.StreamID

// Holder reads who holds a key. A failure is always retryable, so that no command is blamed for it.
func Holder(ctx context.Context, db postgres.Querier, schema postgres.Schema, key engine.ClaimKey) (event.StreamID, error) {
	holder, err := postgres.SelectValue[string](ctx, db, "read a claim",
		schema.SQL(`SELECT coalesce((SELECT holder FROM settle.claims WHERE key = $1::bytea), '')`), key[:])
	if err != nil {
		return event.StreamID{}, newerr.Storage(errors.Retryable, "", err)
	}
	return event.ParseStreamID(holder), nil
}

// QueueLock locks keys, free ones included, and adds their holders to locked. No
// key may be named twice. The transaction must call [QueueWrite] before it commits.
func QueueLock(b *pgx.Batch, schema postgres.Schema, keys []engine.ClaimKey, locked Holders) {
	if len(keys) == 0 {
		return
	}
	var (
		key    []byte
		holder event.StreamID
	)
	b.Queue(schema.SQL(`
		INSERT INTO settle.claims AS claim (key) SELECT key FROM unnest($1::bytea[]) AS key ORDER BY key
		ON CONFLICT (key) DO UPDATE SET holder = claim.holder
		RETURNING key, holder`), bytesOf(keys),
	).Query(postgres.ForEach([]any{&key, postgres.Stream(&holder)}, func() error {
		locked[engine.ClaimKey(key)] = holder
		return nil
	}))
}

// QueueWrite gives the locked keys the holders that changes has for them, and
// removes the row of each that is then free.
func QueueWrite(b *pgx.Batch, schema postgres.Schema, locked Holders, changes map[engine.ClaimKey]engine.Claim) {
	var (
		free, taken []engine.ClaimKey
		holders     []string
	)
	for key, before := range locked {
		after := before
		if change, found := changes[key]; found {
			after = change.After
		}
		switch after {
		case event.StreamID{}:
			free = append(free, key)
		case before:
		default:
			taken, holders = append(taken, key), append(holders, after.String())
		}
	}
	if len(free)+len(taken) == 0 {
		return
	}
	b.Queue(schema.SQL(`
		WITH freed AS (DELETE FROM settle.claims WHERE key = ANY($1::bytea[]))
		INSERT INTO settle.claims (key, holder) SELECT * FROM unnest($2::bytea[], $3::text[])
		ON CONFLICT (key) DO UPDATE SET holder = excluded.holder`), bytesOf(free), bytesOf(taken), holders)
}

// QueueFree frees those of the keys that an aggregate holds. The transaction must have
// locked that aggregate's head. The count is complete once the batch has run.
func QueueFree(b *pgx.Batch, schema postgres.Schema, holder event.StreamID, keys []engine.ClaimKey) (freed *int64) {
	freed = new(int64)
	b.Queue(schema.SQL(`
		DELETE FROM settle.claims WHERE key = ANY(ARRAY(
			SELECT key FROM settle.claims WHERE holder = $1::text AND key = ANY($2::bytea[]) ORDER BY key FOR UPDATE))`),
		holder.String(), bytesOf(keys),
	).Exec(func(tag pgconn.CommandTag) error {
		*freed = tag.RowsAffected()
		return nil
	})
	return freed
}

// QueueBusy finds which of the keys another transaction has locked.
func QueueBusy(b *pgx.Batch, schema postgres.Schema, keys []engine.ClaimKey, busy func(engine.ClaimKey)) {
	if len(keys) == 0 {
		return
	}
	var key []byte
	b.Queue(schema.SQL(`SELECT settle.busy_claims($1::bytea[])`), bytesOf(keys)).Query(postgres.ForEach([]any{&key}, func() error {
		busy(engine.ClaimKey(key))
		return nil
	}))
}

func bytesOf(keys []engine.ClaimKey) [][]byte {
	return postgres.Column(keys, func(key *engine.ClaimKey) []byte { return key[:] })
}
