package subscription

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// selectReached looks for an event among those that the live copy has not come to. It is one
// statement, so it finds the event while the relay and the model move it on.
const selectReached = `
	SELECT EXISTS (SELECT FROM settle.model_copies WHERE name = $1::text),
	       EXISTS (SELECT FROM settle.events WHERE stream = $2::text AND version = $3::bigint),
	       coalesce(c.kind = 'inline' OR held.version IS NULL AND c.id IS NOT NULL AND NOT EXISTS (
		       SELECT FROM settle.event_outbox, unnest(streams, versions) e (stream, version)
		       WHERE $2::text = ANY (streams) AND (stream, version) = ($2::text, $3::bigint)
		       UNION ALL (
		       SELECT FROM settle.event_log, unnest(streams, versions) WITH ORDINALITY e (stream, version, i)
		       WHERE last_position > c.position AND $2::text = ANY (streams) AND (stream, version) = ($2::text, $3::bigint)
		         AND last_position - cardinality(versions) + i > c.position
		       ORDER BY last_position DESC LIMIT 1)), false),
	       coalesce((SELECT id FROM settle.dead_letters WHERE id = held.letter AND status = 'open'), 0)
	FROM (SELECT) one LEFT JOIN settle.model_copies c ON c.name = $1::text AND c.live
	LEFT JOIN LATERAL (
		SELECT * FROM settle.held_events WHERE copy = c.id AND stream = $2::text AND version <= $3::bigint ORDER BY version LIMIT 1) held ON true`

// A Waiter waits for read models to reach the events of verdicts.
type Waiter struct {
	DB     postgres.Querier
	Schema postgres.Schema
	Slots  chan struct{} // if not nil, it holds a token for each query under way
}

// Wait returns once a read model's live tables have the effect of a verdict's events, or
// ctx ends. It fails at once with lock_poisoned if a dead letter holds one of them back.
func (w Waiter) Wait(ctx context.Context, name string, verdict client.Verdict) error {
	if wire.CheckName("name", name) != nil {
		return noSuchModel(name)
	}
	last, err := lastEvents(verdict)
	if err != nil {
		return err
	}
	for stream, version := range last {
		if err := w.waitFor(ctx, name, EventID{stream, version}); err != nil {
			return err
		}
	}
	return nil
}

// lastEvents returns the version to which a verdict has brought each stream. A model applies a stream's events in order.
func lastEvents(verdict client.Verdict) (map[event.StreamID]int64, error) {
	if !slices.Contains([]client.Outcome{client.Applied, client.Rejected, client.DeadLettered}, verdict.Outcome) {
		return nil, errors.Invalid("the outcome %.40q is no verdict: send the command again under its id to learn its events", verdict.Outcome)
	}
	last := map[event.StreamID]int64{}
	for _, e := range verdict.Events {
		id := EventID{event.StreamID{Aggregate: e.Aggregate, ID: e.AggregateID}, e.Version}
		if id.Stream.Validate() != nil || id.Version < 1 {
			return nil, errors.Invalid("the verdict's event %.300q needs an aggregate, an aggregate id and a version", id)
		}
		last[id.Stream] = max(last[id.Stream], id.Version)
	}
	return last, nil
}

func (w Waiter) waitFor(ctx context.Context, name string, id EventID) error {
	for delays := wait.Backoff(5*time.Millisecond, 200*time.Millisecond); ; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		reached, err := w.hasReached(ctx, name, id)
		switch {
		case reached:
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("read model %s has not reached the event %q: %w", name, id, ctx.Err())
		case errors.CodeOf(err) == errors.CodeNotFound, err != nil && !errors.IsRetryable(err):
			return err
		}
	}
}

func (w Waiter) hasReached(ctx context.Context, name string, id EventID) (bool, error) {
	if w.Slots != nil {
		select {
		case w.Slots <- struct{}{}:
			defer func() { <-w.Slots }()
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
	var (
		modelExists, eventExists, reached bool
		letter                            int64
	)
	b := postgres.NewPinnedBatch()
	b.Queue(w.Schema.SQL(selectReached), name, id.Stream.String(), id.Version).
		QueryRow(func(row pgx.Row) error { return row.Scan(&modelExists, &eventExists, &reached, &letter) })
	switch err := w.DB.SendBatch(ctx, b).Close(); {
	case err != nil:
		return false, classify("wait for read model "+name, err)
	case !modelExists:
		return false, noSuchModel(name)
	case letter != 0:
		return false, newerr.Lock(errors.CodeLockPoisoned, "", fmt.Errorf("read model %s holds the event %q behind dead letter %d", name, id, letter))
	}
	return reached && eventExists, nil // a standby server may not have the event yet
}
