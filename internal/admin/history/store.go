package history

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/subscription"
)

// maxRaces is how often in a row a batch may lose to other writers.
const maxRaces = 20

// stateNotLive is the SQLSTATE with which the gate refuses another build's inline models.
const stateNotLive = "55006"

var errMoved = errors.Unavailable("another writer keeps changing these aggregates")

// admit refuses a build that could not commit commands either.
func (im Importer) admit(ctx context.Context) error {
	if err := (releases.Store{DB: im.Pool, Schema: im.Schema, Registry: im.Registry}).Admit(ctx); err != nil {
		return err
	}
	b := &pgx.Batch{}
	subscription.QueueGate(b, im.Schema, im.Registry)
	err := im.Pool.SendBatch(ctx, b).Close()
	if postgres.State(err) == stateNotLive {
		return errors.New("the live inline read models are not those of this build: migrate and start it first, or import with the build that is running")
	}
	return postgres.Classify("look at the read models", err)
}

// store commits a batch. If PostgreSQL or a read model refuses it, store halves it
// until the row at fault stands alone.
func (r *run) store(ctx context.Context, batch []Row) error {
	for races := 1; ; races++ {
		p, err := r.plan(ctx, batch)
		if err != nil {
			return err
		}
		if len(p.problems) > 0 {
			r.heads, r.garbled = newHeads(r.CacheBytes), false
			if err := r.store(ctx, before(batch, p.problems[0])); err != nil {
				return err
			}
			return p.problems[0]
		}
		err = r.commit(ctx, p)
		if err == nil {
			r.count(p)
			return nil
		}
		r.heads = newHeads(r.CacheBytes)
		switch {
		case races < maxRaces && (errors.Is(err, errMoved) || postgres.IsContention(err)):
		case errors.IsRetryable(err):
			return err
		case len(batch) == 1:
			return &RowError{batch[0].Line, err}
		default:
			if err := r.store(ctx, batch[:len(batch)/2]); err != nil {
				return err
			}
			return r.store(ctx, batch[len(batch)/2:])
		}
	}
}

// commit writes a plan as the consumer writes decisions: the gate, the heads, the keys, the inline models and the events.
func (r *run) commit(ctx context.Context, p *plan) error {
	if len(p.events) == 0 {
		return nil
	}
	var recorded func()
	err := pgx.BeginTxFunc(ctx, r.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		b, moved := postgres.NewPinnedBatch(), false
		b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '30s', true)`) // an import that is suspended lets go
		gate := subscription.QueueGate(b, r.Schema, r.Registry)
		eventsql.QueueMoves(b, r.Schema, p.moves, func(event.StreamID, int64) { moved = true })
		writeClaims := r.queueLockClaims(b, p)
		if err := tx.SendBatch(ctx, b).Close(); err != nil {
			return err
		}
		if moved {
			return errMoved
		}
		b = &pgx.Batch{}
		if err := writeClaims(b); err != nil {
			return err
		}
		if err := gate.QueueWrites(b, p.events); err != nil {
			return fmt.Errorf("write read models: %w", err)
		}
		eventsql.QueueEvents(b, r.Schema, p.events)
		eventsql.QueueSnapshots(b, r.Schema, p.snapshots)
		recorded = r.shapes.Queue(b, r.Schema, p.events)
		return tx.SendBatch(ctx, b).Close()
	})
	if err != nil {
		return postgres.Classify("store events", err)
	}
	recorded()
	return nil
}
