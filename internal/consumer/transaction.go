package consumer

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// A transaction is a write transaction whose BEGIN and COMMIT travel with its
// first and last statements.
type transaction struct {
	runner   *Runner
	conn     *pgxpool.Conn
	leases   []lease.Lease
	begun    bool
	patience time.Duration // for each lock
	models   *subscription.Gate

	// tag names an advisory lock, by which the transaction can be found and
	// ended if its connection dies without the server noticing.
	tag int32
}

func (r *Runner) begin(ctx context.Context, leases []lease.Lease, commands int) (*transaction, error) {
	if err := r.orphans.end(ctx, r); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	conn, err := r.config.Pool.Acquire(ctx)
	if err != nil {
		return nil, postgres.Classify("get a connection", err)
	}
	patience := lockTimeout + time.Duration(commands)*lockTimeoutPerCommand
	return &transaction{runner: r, conn: conn, leases: leases, patience: patience, tag: rand.Int32()}, nil
}

// batch starts the statements of the next round trip.
func (tx *transaction) batch() *pgx.Batch {
	b := &pgx.Batch{}
	if !tx.begun {
		tx.begun = true
		b.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
		b.Queue(postgres.PinPlans+tx.runner.schema.SQL(`, set_config('lock_timeout', $2::text, true),
			pg_advisory_xact_lock_shared('settle.journal'::regclass::oid::integer, $1::integer)`), tx.tag, strconv.FormatInt(tx.patience.Milliseconds(), 10))
		lease.Fence(b, tx.runner.schema, tx.leases...)
		tx.models = subscription.QueueGate(b, tx.runner.schema, tx.runner.registry)
	}
	return b
}

func (tx *transaction) send(ctx context.Context, op string, b *pgx.Batch) error {
	return tx.runner.send(ctx, tx.conn, op, b)
}

// end rolls back whatever was not committed, and returns the connection.
func (tx *transaction) end(ctx context.Context) {
	defer tx.conn.Release()
	conn := tx.conn.Conn()
	if !conn.IsClosed() && conn.PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(ctx, statementTimeout)
		defer cancel()
		_, _ = conn.Exec(ctx, "ROLLBACK") // the pool discards a connection that is still in a transaction
	}
	if conn.IsClosed() {
		tx.runner.orphans.add(tx.tag)
	}
}

// send makes one round trip.
func (r *Runner) send(ctx context.Context, db postgres.Querier, op string, b *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return postgres.Classify(op, db.SendBatch(ctx, b).Close())
}

// orphans are the tags of transactions whose connections died. The server may
// not know, and would keep their locks for hours.
type orphans struct {
	mu   sync.Mutex
	tags []int32
}

func (o *orphans) add(tags ...int32) {
	const maxOrphans = 1024
	o.mu.Lock()
	defer o.mu.Unlock()
	o.tags = append(o.tags, tags...)
	o.tags = slices.Delete(o.tags, min(len(o.tags), maxOrphans), len(o.tags))
}

func (o *orphans) end(ctx context.Context, r *Runner) error {
	o.mu.Lock()
	tags := o.tags
	o.tags = nil
	o.mu.Unlock()
	if len(tags) == 0 {
		return nil
	}
	b := &pgx.Batch{}
	b.Queue(r.schema.SQL(`
		SELECT pg_terminate_backend(pid) FROM pg_locks
		WHERE locktype = 'advisory' AND classid = 'settle.journal'::regclass AND objsubid = 2 AND objid::bigint = ANY ($1::integer[])
		  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`), tags)
	err := r.send(ctx, r.config.Pool, "end abandoned transactions", b)
	if err != nil {
		o.add(tags...)
	}
	return err
}
