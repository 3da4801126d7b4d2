package lease

import (
	"context"
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	// rolloutWindow is how long a member's catalog counts after its last
	// heartbeat, so that a restart of the only new replica dead-letters nothing.
	rolloutWindow = 5 * time.Minute

	// memberRetention is how long the row of a dead member is kept.
	memberRetention = 24 * time.Hour
)

// ErrNoSlots means that the slots which the member was started on are gone.
var ErrNoSlots = newerr.Repository(errors.CodeInvalidState, "", errors.New("the leases are gone from PostgreSQL, as if it had been restored or replaced"))

// A roster is what one heartbeat learned.
type roster struct {
	server time.Time // when it was started
	joined bool      // this member's row exists
	takers []uuid.UUID
	slots  []slot
	paused bool
}

// join creates this member's row and the role's slots.
func (k *Keeper) join(ctx context.Context) error {
	catalog, err := json.Marshal(k.config.Catalog)
	if err != nil {
		return err
	}
	b := &pgx.Batch{}
	b.Queue(k.schema.SQL(`
		INSERT INTO settle.members (id, role, name, build, catalog, expires_at)
		VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text::jsonb, now()) ON CONFLICT DO NOTHING`),
		k.id, k.config.Role, k.name, k.config.Build, string(catalog))
	b.Queue(k.schema.SQL(`
		INSERT INTO settle.leases (role, slot)
		SELECT $1::text, n FROM generate_series(0, $2::integer - 1) AS n
		WHERE NOT EXISTS (SELECT FROM settle.leases WHERE role = $1::text AND slot = n)
		ON CONFLICT DO NOTHING`), k.config.Role, k.config.Slots)
	b.Queue(k.schema.SQL(`
		DELETE FROM settle.members WHERE id IN (
			SELECT id FROM settle.members WHERE expires_at < now() - make_interval(secs => $1::float8) FOR UPDATE SKIP LOCKED)`),
		memberRetention.Seconds())
	return postgres.Classify("join", k.own.SendBatch(ctx, b).Close())
}

// heartbeat renews this member for ttl, and reads the roster.
func (k *Keeper) heartbeat(ctx context.Context, ttl time.Duration, leaving bool, trouble string) (roster, error) {
	var r roster
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) // a lost heartbeat loses nothing
	b.Queue(k.schema.SQL(`
		WITH renewed AS (
			UPDATE settle.members SET expires_at = now() + make_interval(secs => $2::float8), leaving = $3::boolean, trouble = nullif($4::text, '')
			WHERE id = $1::uuid RETURNING id)
		SELECT pg_postmaster_start_time(), EXISTS (SELECT FROM renewed), EXISTS (SELECT FROM settle.service WHERE paused_at IS NOT NULL)`),
		k.id, ttl.Seconds(), leaving, trouble,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&r.server, &r.joined, &r.paused) })
	// A member that has been quiet for a while may be dead, so vacant slots are
	// not set aside for it.
	b.Queue(k.schema.SQL(`
		SELECT id FROM settle.members
		WHERE role = $1::text AND NOT leaving AND expires_at > now() + make_interval(secs => $2::float8)`),
		k.config.Role, (k.config.TTL * 3 / 4).Seconds(),
	).Query(func(rows pgx.Rows) (err error) {
		r.takers, err = pgx.CollectRows(rows, pgx.RowTo[uuid.UUID])
		return err
	})
	b.Queue(k.schema.SQL(`
		SELECT l.id, l.slot, l.epoch, l.revoked, l.owner, l.owner IS NOT NULL AND coalesce(m.expires_at <= now(), true)
		FROM settle.leases l LEFT JOIN settle.members m ON m.id = l.owner
		WHERE l.role = $1::text AND NOT l.retired AND ($2::integer = 0 OR l.slot < $2::integer) ORDER BY l.slot`), k.config.Role, k.config.Slots,
	).Query(func(rows pgx.Rows) (err error) {
		r.slots, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (slot, error) {
			var s slot
			err := row.Scan(&s.id, &s.number, &s.epoch, &s.revoked, &s.owner, &s.expired)
			return s, err
		})
		return err
	})
	err := k.own.SendBatch(ctx, b).Close()
	if err == nil && k.config.Slots == 0 && len(r.slots) == 0 {
		return r, ErrNoSlots
	}
	return r, postgres.Classify("renew leases", err)
}

// KnownToPeers returns those of the catalog names that a recent member of this
// role knows better than this one: it has a name that this build lacks, or it
// started later and defines the name differently. An event that any build
// has stored counts too, however long ago that build left.
func (k *Keeper) KnownToPeers(ctx context.Context, names []string) ([]string, error) {
	rows, _ := k.pool.Query(ctx, k.schema.SQL(`
		SELECT DISTINCT wanted
		FROM unnest($2::text[]) AS wanted, settle.members me
		JOIN settle.members peer ON peer.role = me.role AND peer.expires_at > now() - make_interval(secs => $3::float8)
		WHERE me.id = $1::uuid AND peer.catalog ->> wanted IS NOT NULL
		  AND (me.catalog ->> wanted IS NULL
		       OR peer.started_at > me.started_at AND peer.catalog ->> wanted <> me.catalog ->> wanted)
		UNION
		SELECT wanted FROM unnest($2::text[]) AS wanted, settle.event_shapes
		WHERE wanted IN ('aggregate ' || aggregate, format('event %s.%s v%s', aggregate, type, schema_version))`),
		k.id, names, rolloutWindow.Seconds())
	known, err := pgx.CollectRows(rows, pgx.RowTo[string])
	return known, postgres.Classify("read the other replicas' catalogs", err)
}
