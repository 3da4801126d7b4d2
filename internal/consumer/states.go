package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	// pageEvents is how many events of one stream are read at a time. A batch
	// reads one page of each, and leaves the rest to the stream's own lane.
	pageEvents = 500

	// An aggregate whose history cannot be read fails fast for poisonFor, or
	// until one of its dead letters is redriven.
	poisonFor   = time.Minute
	maxPoisoned = 10_000

	maxCostly = 10_000

	stateOverhead = 256 // bytes that an entry of the cache weighs beyond its state
)

// states loads committed states, and caches them. A cached state may be behind:
// the commit finds out.
type states struct {
	runner   *Runner
	cache    *otter.Cache[event.StreamID, *engine.State]
	poisoned *otter.Cache[event.StreamID, poison]
	costly   *otter.Cache[event.StreamID, struct{}] // to load, for want of a recent snapshot
}

type poison struct {
	cause error
	until time.Time
}

func newStates(r *Runner) *states {
	return &states{
		runner: r,
		cache: otter.Must(&otter.Options[event.StreamID, *engine.State]{
			MaximumWeight: uint64(r.config.CacheBytes),
			Weigher: func(id event.StreamID, s *engine.State) uint32 {
				return uint32(min(stateOverhead+len(id.ID)+s.Weight(), 1<<30))
			},
		}),
		poisoned: otter.Must(&otter.Options[event.StreamID, poison]{MaximumSize: maxPoisoned}),
		costly:   otter.Must(&otter.Options[event.StreamID, struct{}]{MaximumSize: maxCostly}),
	}
}

// cached returns what is known of a stream without I/O: a state, that it is
// poisoned, or nothing.
func (s *states) cached(id event.StreamID) (*engine.State, error) {
	if state, ok := s.cache.GetIfPresent(id); ok {
		return state, nil
	}
	if p, ok := s.poisoned.GetIfPresent(id); ok && time.Now().Before(p.until) {
		return nil, newerr.Lock(errors.CodeLockPoisoned, "the aggregate is poisoned", p.cause)
	}
	return nil, nil
}

func (s *states) remember(state *engine.State) { s.cache.Set(state.Stream, state) }

func (s *states) forgive(id event.StreamID) { s.poisoned.Invalidate(id) }

// rangeAfter names the events that follow a state, through a version.
func (s *states) rangeAfter(from *engine.State, through int64) eventsql.Range {
	return eventsql.Range{Stream: from.Stream, After: from.Version, Through: through, Shape: s.runner.registry.Shape(from.Stream.Aggregate)}
}

// load brings a state up to a version, which may be eventsql.Latest. First is
// the first page of what follows it, if that has been read.
func (s *states) load(ctx context.Context, from *engine.State, through int64, first *eventsql.History) (*engine.State, error) {
	state, folded, err := s.fold(ctx, from, through, first)
	if err == nil && through != eventsql.Latest && state.Version != through {
		err = newerr.Repository(errors.CodeUnreadableHistory, "",
			fmt.Errorf("stream %q is at version %d, but its events end at %d", from.Stream, through, state.Version))
	}
	if errors.CodeOf(err) == errors.CodeUnreadableHistory {
		s.cache.Invalidate(from.Stream)
		s.poisoned.Set(from.Stream, poison{cause: err, until: time.Now().Add(poisonFor)})
	}
	if err != nil {
		return nil, err
	}
	if folded > snapshotEvery {
		s.costly.Set(from.Stream, struct{}{})
	}
	s.remember(state)
	return state, nil
}

func (s *states) fold(ctx context.Context, state *engine.State, through int64, page *eventsql.History) (_ *engine.State, folded int, err error) {
	registry := s.runner.registry
	for next := s.rangeAfter(state, through); ; page, next.After, next.Shape = nil, state.Version, "" {
		if page == nil {
			if page, err = s.read(ctx, next); err != nil {
				return nil, 0, err
			}
		}
		if snapshot := page.Snapshot; snapshot != nil {
			restored, err := registry.Restore(state.Stream, snapshot.Version, snapshot.State)
			if err != nil {
				continue // the events are the truth: read them instead
			}
			state = restored
		}
		if state, err = registry.Fold(state, page.Events); err != nil {
			return nil, 0, err
		}
		if folded += len(page.Events); !page.More {
			return state, folded, nil
		}
	}
}

func (s *states) read(ctx context.Context, r eventsql.Range) (*eventsql.History, error) {
	b := postgres.NewPinnedBatch()
	read := eventsql.QueueRead(b, s.runner.schema, []eventsql.Range{r}, pageEvents)
	if err := s.runner.send(ctx, s.runner.config.Pool, "load events", b); err != nil {
		// Retryable in any case, which aborts the decision: whether this is an
		// outage is for the batch to find out, not the handler.
		return nil, newerr.Storage(errors.Retryable, "", err)
	}
	return &read[0], nil
}
