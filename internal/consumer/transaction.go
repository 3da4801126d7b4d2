package consumer

import (
	"context"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// A transaction is a fenced write transaction. It takes a connection only when it
// has something to send, and its BEGIN and COMMIT travel with other statements.
type transaction struct {
	db             *database
	registry       *engine.Registry
	leases         []lease.Lease
	lockTimeout    time.Duration
	handlerTimeout time.Duration
	idleLimit      time.Duration // how long it may wait for a handler; zero unless it locks before it writes

	conn   *pgxpool.Conn
	heads  map[event.StreamID]head // that it has locked
	keys   claim.Holders           // that it has locked, with their holders before it
	models *subscription.Gate      // nil until BEGIN has been queued

	// tag names an advisory lock, by which the transaction can be found and
	// ended if its connection dies without the server noticing.
	tag int32
}

// A head is a stream's head row that a transaction has locked.
type head struct {
	committed int64 // its version before the transaction
	written   int64 // and now
}

func (db *database) transaction(registry *engine.Registry, spans []span) *transaction {
	tx := &transaction{
		db: db, registry: registry, heads: map[event.StreamID]head{},
		lockTimeout: lockTimeout + time.Duration(countCommands(spans))*lockTimeoutPerCommand,
	}
	for _, s := range spans {
		tx.handlerTimeout = s.Session.replica.HandlerTimeout
		if !slices.Contains(tx.leases, s.Session.lease) {
			tx.leases = append(tx.leases, s.Session.lease)
		}
	}
	return tx
}

// statements starts the statements of the next round trip.
func (tx *transaction) statements() *pgx.Batch {
	b := &pgx.Batch{}
	if tx.models != nil {
		return b
	}
	tx.tag, tx.models = rand.Int32(), tx.db.gate.Load()
	calls := &postgres.Calls{}
	calls.Add(`set_config('lock_timeout', ?::text, true)`, strconv.FormatInt(tx.lockTimeout.Milliseconds(), 10))
	calls.Add(`pg_advisory_xact_lock_shared('settle.journal'::regclass::oid::integer, ?::integer)`, tx.tag)
	if tx.idleLimit > 0 { // the server's own limits would end a slow handler's transaction on every try
		calls.Add(`set_config('idle_in_transaction_session_timeout', ?::text, true)`, strconv.FormatInt(min(tx.idleLimit.Milliseconds(), math.MaxInt32), 10))
		calls.Add(`CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', true) END`)
	}
	lease.Fence(calls, tx.leases...)
	if tx.models != nil {
		tx.models.Hold(calls)
	}
	calls.Begin(b, tx.db.schema)
	if tx.models == nil {
		tx.models = subscription.QueueGate(b, tx.db.schema, tx.registry)
	}
	return b
}

func (tx *transaction) send(ctx context.Context, op string, b *pgx.Batch) error {
	if tx.conn == nil {
		conn, err := tx.db.acquire(ctx)
		if err != nil {
			return err
		}
		tx.conn = conn
	}
	return roundTrip(ctx, tx.conn, op, b)
}

// lock moves the heads to where a round's decisions leave them, locking those
// that are new, and then the keys that they claim. If any head or holder was not as
// they believed, it corrects the view and reports that the decisions are stale.
func (tx *transaction) lock(ctx context.Context, v *view, w *writes) (stale bool, err error) {
	moves, keys := tx.plan(w.changes), w.claims.beyond(v.holders)
	if len(moves)+len(keys) == 0 {
		return false, nil
	}
	tx.idleLimit = tx.handlerTimeout + 2*statementTimeout
	b := tx.statements()
	eventsql.QueueMoves(b, tx.db.schema, moves, func(stream event.StreamID, version int64) {
		h := tx.heads[stream]
		tx.heads[stream], stale = head{committed: version, written: h.written - h.committed + version}, true
		v.correct(stream, version)
	})
	tx.keys = v.holders
	claim.QueueLock(b, tx.db.schema, keys, tx.keys)
	if err := tx.send(ctx, "lock streams", b); err != nil || len(v.unread) == 0 {
		return stale || w.claims.stale(tx.keys), err
	}
	b = tx.statements()
	defer v.queueReads(b)()
	return true, tx.send(ctx, "load events", b)
}

// plan returns the moves that make the heads say what changes says, and records them in tx.heads.
func (tx *transaction) plan(changes []engine.Read) []eventsql.Move {
	moves := make([]eventsql.Move, 0, len(changes))
	move := func(stream event.StreamID, h head, to int64) {
		moves = append(moves, eventsql.Move{Stream: stream, From: h.written, By: to - h.written})
		tx.heads[stream] = head{committed: h.committed, written: to}
	}
	unused := maps.Clone(tx.heads) // locked only for an earlier round's decisions
	for _, c := range changes {
		stream := c.Before.Stream
		delete(unused, stream)
		switch h, locked := tx.heads[stream]; {
		case !locked:
			move(stream, head{committed: c.Before.Version, written: c.Before.Version}, c.After.Version)
		case h.written != c.After.Version:
			move(stream, h, c.After.Version)
		}
	}
	for stream, h := range unused {
		if h.written != h.committed {
			move(stream, h, h.committed)
		}
	}
	return moves
}

// commit stores the writes, whose heads must be locked, and commits.
func (tx *transaction) commit(ctx context.Context, w *writes) error {
	defer tx.end(ctx)
	if w.empty() {
		return nil
	}
	if err := tx.writeModels(ctx, w); err != nil {
		return err
	}
	return tx.finish(ctx, tx.statements(), w)
}

// mayCommitAtOnce reports whether nothing in w needs an answer from PostgreSQL first.
func (tx *transaction) mayCommitAtOnce(w *writes) bool {
	return tx.models == nil && tx.db.gate.Load() != nil && len(w.claims) == 0 && !w.empty()
}

// commitAtOnce does the work of lock and commit in one round trip. It fails if any head has moved.
func (tx *transaction) commitAtOnce(ctx context.Context, w *writes) error {
	defer tx.end(ctx)
	b, models := tx.statements(), &pgx.Batch{}
	eventsql.QueueExactMoves(b, tx.db.schema, postgres.Column(w.changes, func(c *engine.Read) eventsql.Move {
		return eventsql.Move{Stream: c.Before.Stream, From: c.Before.Version, By: c.After.Version - c.Before.Version}
	}))
	ownSQL, err := queueModels(models, tx.models, w)
	if err != nil {
		return err
	}
	if ownSQL {
		if err := tx.send(ctx, "lock streams", b); err != nil {
			return err
		}
		b = tx.statements()
	}
	b.QueuedQueries = append(b.QueuedQueries, models.QueuedQueries...)
	return tx.finish(ctx, b, w)
}

// finish sends b with Settle's own rows and the COMMIT.
func (tx *transaction) finish(ctx context.Context, b *pgx.Batch, w *writes) error {
	if err := w.queue(b, tx.db.schema); err != nil {
		return err
	}
	claim.QueueWrite(b, tx.db.schema, tx.keys, w.claims)
	if w.repeats && len(w.entries) == 0 {
		lease.Confirm(b, tx.db.schema, tx.leases[0])
	}
	recorded := tx.db.shapes.Queue(b, tx.db.schema, w.events)
	eventsql.QueuePlacedEvents(b, tx.db.schema, w.events, &w.placed)
	postgres.QueueCommit(b)
	if err := tx.send(ctx, "commit", b); err != nil {
		return err
	}
	tx.db.gate.Store(tx.models)
	recorded()
	return nil
}

// writeModels runs the application's statements in a round trip of their own,
// so that a failure can be told from one of Settle's.
func (tx *transaction) writeModels(ctx context.Context, w *writes) error {
	if len(w.events) == 0 {
		return nil
	}
	if tx.models == nil { // no head was locked, so the gate has not answered yet
		if err := tx.send(ctx, "begin", tx.statements()); err != nil {
			return err
		}
	}
	b := tx.statements()
	if _, err := queueModels(b, tx.models, w); err != nil || b.Len() == 0 {
		return err
	}
	return tx.send(ctx, "write read models", b)
}

func queueModels(b *pgx.Batch, models *subscription.Gate, w *writes) (ownSQL bool, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
		if err != nil {
			err = newerr.Repository(errors.CodeModel, "write read models", err)
		}
	}()
	return models.QueueWritesAhead(b, w.events, w.twins)
}

// end rolls back whatever was not committed, and returns the connection. It may be called again.
func (tx *transaction) end(ctx context.Context) {
	if tx.conn == nil {
		return
	}
	conn := tx.conn.Conn()
	if !conn.IsClosed() && conn.PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(ctx, statementTimeout)
		defer cancel()
		_, _ = conn.Exec(ctx, "ROLLBACK") // the pool discards a connection that is still in a transaction
	}
	if conn.IsClosed() {
		tx.db.addOrphans(tx.tag)
	}
	tx.conn.Release()
	tx.conn = nil
}
