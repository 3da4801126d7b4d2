// Package lease shares numbered slots among live processes, through PostgreSQL.
//
// A process is a member for as long as it renews its row, and its leases last
// that long. Safety never rests on clocks: each new owner raises the lease's
// epoch, and every write transaction starts with [Fence], which checks it.
//
// A lease also ends with the run of the server that granted it. After a restart or a
// failover the database may have gone back in time, with every epoch as it was.
package lease

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

// The roles that members have.
const (
	RoleConsumer = "consumer"
	RoleRelay    = "relay"
)

// A Lease is one term of ownership of a slot.
type Lease struct {
	Slot  int
	Epoch int64

	// Unclean counts the owners in a row that died holding the slot. See
	// [Keeper.MarkProgress].
	Unclean int

	id     int32
	server time.Time // when the server that granted it was started
}

// Fence adds the call that must come before a transaction's first write, and returns calls.
// It fails with lock_expired unless every lease is still held, and lets a
// successor end the transaction if this process freezes inside it.
func Fence(calls *postgres.Calls, leases ...Lease) *postgres.Calls {
	calls.Add(`settle.fence(?::integer[], CASE WHEN pg_postmaster_start_time() = ALL (?::timestamptz[]) THEN ?::bigint[] END)`,
		postgres.Column(leases, func(l *Lease) int32 { return l.id }),
		postgres.Column(leases, func(l *Lease) time.Time { return l.server }),
		postgres.Column(leases, func(l *Lease) int64 { return l.Epoch }))
	return calls
}

// SameServer adds a call that fails with lock_expired if PostgreSQL has restarted or failed
// over since it granted the lease, and returns calls. It is all the fence that a read needs.
func SameServer(calls *postgres.Calls, l Lease) *postgres.Calls {
	calls.Add(`CASE WHEN pg_postmaster_start_time() <> ?::timestamptz THEN settle.fence(ARRAY[?::integer], NULL) END`, l.server, l.id)
	return calls
}

// Confirm queues a write that changes nothing. A commit whose answer was lost
// may be visible and yet not have reached a synchronous standby. Once a later
// transaction that wrote something has committed, it has. A row lock is such a write, and leaves no dead row.
func Confirm(b *pgx.Batch, schema postgres.Schema, l Lease) {
	b.Queue(schema.SQL(`SELECT FROM settle.leases WHERE id = $1::integer FOR NO KEY UPDATE`), l.id)
}

// vacant holds for the lease l if it is still at the epoch $2 and has no live owner.
const vacant = `l.id = $1::integer AND l.epoch = $2::bigint
	AND NOT EXISTS (SELECT FROM settle.members m WHERE m.id = l.owner AND m.expires_at > now())`

// acquire takes a vacant slot. It reports false if another member was quicker.
func (k *Keeper) acquire(ctx context.Context, s slot) (Lease, bool, error) {
	won := Lease{Slot: s.number, id: s.id, server: k.admitted}
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', '1s', true)`)
	// A frozen owner still holds row locks, and no server time-out covers a
	// half-sent pipeline, so its transactions are ended from outside. A rival
	// that is taking the slot holds the lock exclusively, and gets some time.
	// Nobody takes a retired slot, so its last owner is dealt with here too.
	b.Queue(k.schema.SQL(`
		SELECT pg_terminate_backend(held.pid)
		FROM pg_locks held JOIN pg_stat_activity backend USING (pid)
		WHERE held.locktype = 'advisory' AND held.granted AND backend.datname = current_database()
		  AND held.classid = 'settle.leases'::regclass AND held.objsubid = 2
		  AND held.objid IN (SELECT id::oid FROM settle.leases WHERE id = $1::integer OR retired)
		  AND (held.mode = 'ShareLock' OR backend.xact_start < now() - interval '2 seconds')
		  AND EXISTS (SELECT FROM settle.leases l WHERE `+vacant+`)`), s.id, s.epoch)
	b.Queue(k.schema.SQL(`
		SELECT pg_advisory_xact_lock('settle.leases'::regclass::oid::integer, l.id) FROM settle.leases l WHERE `+vacant), s.id, s.epoch)
	b.Queue(k.schema.SQL(`
		UPDATE settle.leases l SET owner = $3::uuid, epoch = epoch + 1, unclean = unclean + (owner IS NOT NULL)::integer
		WHERE `+vacant+` AND pg_postmaster_start_time() = $4::timestamptz
		  AND pg_try_advisory_xact_lock('settle.leases'::regclass::oid::integer, $1::integer)
		RETURNING epoch, unclean`), s.id, s.epoch, k.id, won.server,
	).QueryRow(func(row pgx.Row) error {
		if err := row.Scan(&won.Epoch, &won.Unclean); !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		return nil
	})
	if err := k.own.SendBatch(ctx, b).Close(); err != nil {
		return Lease{}, false, newerr.Lock(errors.CodeLockAcquireFailed, "take a lease", err)
	}
	return won, won.Epoch != 0, nil
}

// release gives a slot up, so that a successor need not wait for it to expire.
func (k *Keeper) release(ctx context.Context, l Lease) error {
	err := k.update(ctx, k.own, l, `UPDATE settle.leases SET owner = NULL WHERE id = $1::integer`)
	if err != nil && errors.CodeOf(postgres.Classify("", err)) != errors.CodeLockExpired {
		return newerr.Lock(errors.CodeLockReleaseFailed, "give up a lease", err)
	}
	return nil
}

// MarkProgress resets the lease's count of unclean takeovers. Its owner calls
// this once it has outlived the work that its predecessors died on.
func (k *Keeper) MarkProgress(ctx context.Context, l Lease) error {
	return postgres.Classify("record progress", k.update(ctx, k.pool, l, `UPDATE settle.leases SET unclean = 0 WHERE id = $1::integer`))
}

func (k *Keeper) update(ctx context.Context, pool *pgxpool.Pool, l Lease, statement string) error {
	b := &pgx.Batch{}
	Fence(&postgres.Calls{}, l).Queue(b, k.schema)
	b.Queue(k.schema.SQL(statement), l.id)
	return pool.SendBatch(ctx, b).Close()
}

// Epochs returns the epoch of each of a role's slots.
func Epochs(ctx context.Context, db postgres.Querier, schema postgres.Schema, role string) (map[int]int64, error) {
	var l Lease
	epochs := map[int]int64{}
	rows, _ := db.Query(ctx, schema.SQL(`SELECT slot, epoch FROM settle.leases WHERE role = $1::text`), role)
	_, err := pgx.ForEachRow(rows, []any{&l.Slot, &l.Epoch}, func() error {
		epochs[l.Slot] = l.Epoch
		return nil
	})
	return epochs, postgres.Classify("read the leases", err)
}
