package consumer

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/subscription"
)

// A database is the replica's way to PostgreSQL. Goroutines share it.
type database struct {
	pool   *pgxpool.Pool
	schema postgres.Schema
	shapes *releases.Recorder
	gate   atomic.Pointer[subscription.Gate] // nil until a commit has passed it

	// orphans are the tags of transactions whose connections died. The server
	// may not have noticed, and would keep their locks for hours.
	mu      sync.Mutex
	orphans []int32
}

// send makes one round trip, outside any transaction.
func (db *database) send(ctx context.Context, op string, b *pgx.Batch) error {
	return roundTrip(ctx, db.pool, op, b)
}

func roundTrip(ctx context.Context, to postgres.Querier, op string, b *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return postgres.Classify(op, to.SendBatch(ctx, b).Close())
}

// acquire returns a connection for a transaction, once no orphan can be in its way.
func (db *database) acquire(ctx context.Context) (*pgxpool.Conn, error) {
	if err := db.endOrphans(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	conn, err := db.pool.Acquire(ctx)
	return conn, postgres.Classify("get a connection", err)
}

func (db *database) addOrphans(tags ...int32) {
	const maxOrphans = 1024
	db.mu.Lock()
	defer db.mu.Unlock()
	db.orphans = append(db.orphans, tags[:min(len(tags), maxOrphans-len(db.orphans))]...)
}

func (db *database) endOrphans(ctx context.Context) error {
	db.mu.Lock()
	tags := db.orphans
	db.orphans = nil
	db.mu.Unlock()
	if len(tags) == 0 {
		return nil
	}
	b := &pgx.Batch{}
	b.Queue(db.schema.SQL(`
		SELECT pg_terminate_backend(pid) FROM pg_locks
		WHERE locktype = 'advisory' AND classid = 'settle.journal'::regclass AND objsubid = 2 AND objid::bigint = ANY ($1::integer[])
		  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`), tags)
	err := db.send(ctx, "end abandoned transactions", b)
	if err != nil {
		db.addOrphans(tags...)
	}
	return err
}
