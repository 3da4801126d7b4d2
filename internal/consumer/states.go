package consumer

import (
	"context"
	"fmt"
	"log/slog"
	"math/bits"
	"runtime"
	"sync"
	"time"

	"github.com/maypok86/otter/v2"
	"golang.org/x/sync/singleflight"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
)

const (
	// snapshotEvery is the most events that a load of a small state should have to fold.
	snapshotEvery    = 128
	maxSnapshotBytes = 16 << 20

	// An aggregate whose history cannot be read fails fast for poisonFor, or
	// until one of its dead letters is redriven.
	poisonFor = time.Minute

	// maxMarked bounds the streams that are remembered as poisoned, or as overdue for a snapshot.
	maxMarked = 10_000

	// longLoadConns is how many connections the loads of long histories may use at once. The rest stay free for batches.
	longLoadConns = 4
)

// states loads committed states, caches them, and takes their snapshots.
// Goroutines share it. A cached state may be behind: the commit finds out.
type states struct {
	ctx    context.Context // of the replica, so that a load outlasts a handler that times out on it
	loader eventsql.Loader
	log    *slog.Logger
	loads  singleflight.Group

	cache    *otter.Cache[event.StreamID, *engine.State]
	poisoned *otter.Cache[event.StreamID, poison]
	overdue  *otter.Cache[event.StreamID, struct{}] // for a snapshot: loading them folded too many events
	warned   sync.Map                               // names of the aggregates that could not be snapshotted
	unknown  sync.Map                               // names of the stored events that this build was found to lack

	lastErased *int64 // the row of erased_streams that dropErased has reached; nil before its first run
}

type poison struct {
	cause error
	until time.Time
}

func newStates(ctx context.Context, loader eventsql.Loader, cacheBytes int64, log *slog.Logger) *states {
	loader.Turns, loader.Folds = make(chan struct{}, longLoadConns), make(chan struct{}, runtime.GOMAXPROCS(0))
	return &states{
		ctx: ctx, loader: loader, log: log,
		cache: otter.Must(&otter.Options[event.StreamID, *engine.State]{
			MaximumWeight: uint64(cacheBytes),
			Weigher:       func(_ event.StreamID, s *engine.State) uint32 { return uint32(min(s.Weight(), 1<<30)) },
		}),
		poisoned: otter.Must(&otter.Options[event.StreamID, poison]{MaximumSize: maxMarked}),
		overdue:  otter.Must(&otter.Options[event.StreamID, struct{}]{MaximumSize: maxMarked}),
	}
}

// A source is a state, or what it takes to load one. It never changes, so the
// owner of a batch can hand it to a worker.
type source struct{ eventsql.Load }

func sourceOf(state *engine.State) source {
	return source{eventsql.Load{From: state, Through: state.Version}}
}

// ready reports whether From is the state itself.
func (s source) ready() bool { return s.From.Version == s.Through }

// exists reports whether the stream is known to have an event.
func (s source) exists() bool {
	if s.Through != eventsql.Latest {
		return s.Through > 0
	}
	return s.First != nil && (!s.First.Empty() || s.First.More)
}

// admits reports whether a decision may rest on a state in place of the source's own.
func (s source) admits(state *engine.State) bool {
	return state.Committed() && (s.Through == eventsql.Latest || s.Through == state.Version)
}

// source returns the cheapest way to a stream's state at a version. For
// eventsql.Latest, a cached state is taken on trust.
func (s *states) source(stream event.StreamID, version int64) source {
	cached, ok := s.cache.GetIfPresent(stream)
	switch {
	case !ok || cached.Version > version:
		return source{eventsql.Load{From: s.loader.Registry.Empty(stream), Through: version}}
	case version == eventsql.Latest:
		return sourceOf(cached)
	default:
		return source{eventsql.Load{From: cached, Through: version}}
	}
}

// get returns a source's state. Unless large is set, it fails with
// eventsql.ErrLarge for a state that needs a reservation.
func (s *states) get(from source, large bool) (*engine.State, error) {
	if !large {
		from.MaxBytes = smallState
		if from.From.Weight() > smallState {
			return nil, eventsql.ErrLarge
		}
	}
	if from.ready() {
		return from.From, nil
	}
	stream := from.From.Stream
	if p, ok := s.poisoned.GetIfPresent(stream); ok && time.Now().Before(p.until) {
		return nil, newerr.Lock(errors.CodeLockPoisoned, "the aggregate is poisoned", p.cause)
	}
	if from.First != nil && !from.First.More { // no I/O, so no reason to share the work
		return s.load(from.Load)
	}
	state, err, _ := s.loads.Do(fmt.Sprint(large, from.Through, stream), func() (any, error) { return s.load(from.Load) })
	return state.(*engine.State), err
}

func (s *states) load(load eventsql.Load) (*engine.State, error) {
	stream := load.From.Stream
	state, folded, err := s.loader.Run(s.ctx, load)
	if errors.CodeOf(err) == errors.CodeUnreadableHistory {
		s.cache.Invalidate(stream)
		s.poisoned.Set(stream, poison{cause: err, until: time.Now().Add(poisonFor)})
		s.warnOfUnknown(err)
	}
	if err != nil {
		return nil, err
	}
	if folded > snapshotEvery {
		s.overdue.Set(stream, struct{}{})
	}
	s.cache.Set(stream, state)
	return state, nil
}

// warnOfUnknown logs, once for each name, that a load has failed on an event which this build lacks.
func (s *states) warnOfUnknown(err error) {
	unknown, is := errors.AsType[*engine.Unknown](err)
	if !is {
		return
	}
	if _, warned := s.unknown.LoadOrStore(unknown.Name, true); !warned {
		s.log.Warn("this build cannot read a stored event; if another build wrote it, the commands that need it wait for that build", "name", unknown.Name)
	}
}

// snapshotInterval is how many events lie between a state's snapshots. A large state gets
// fewer, so that taking them costs each event about what the event itself does.
func snapshotInterval(state *engine.State, eventBytes int) int64 {
	const leastEventBytes = smallState / snapshotEvery
	events := state.Weight() / max(eventBytes, leastEventBytes)
	return max(snapshotEvery, int64(1)<<bits.Len(uint(events))/2) // a power of two, which holds while the state grows
}

// snapshot returns a stream's new snapshot, if it is due for one. Its events have up to eventBytes each.
func (s *states) snapshot(change engine.Read, eventBytes int) (eventsql.Snapshot, bool) {
	state := change.After
	if state.Version < snapshotEvery {
		return eventsql.Snapshot{}, false
	}
	_, overdue := s.overdue.GetIfPresent(state.Stream)
	if every := snapshotInterval(state, eventBytes); !overdue && state.Version/every == change.Before.Version/every {
		return eventsql.Snapshot{}, false
	}
	registry, aggregate := s.loader.Registry, state.Stream.Aggregate
	data, err := registry.Snapshot(state)
	if err == nil && len(data) <= maxSnapshotBytes {
		return eventsql.Snapshot{Stream: state.Stream, Version: state.Version, Shape: registry.Shape(aggregate), State: data}, true
	}
	s.overdue.Invalidate(state.Stream)
	if _, warned := s.warned.LoadOrStore(aggregate, true); !warned {
		reason := fmt.Sprintf("its %d bytes are over the limit of %d", len(data), maxSnapshotBytes)
		if err != nil {
			reason = engine.WhyNoSnapshot(state, err)
		}
		s.log.Warn("cannot snapshot an aggregate, so loading it folds all its events", "aggregate", aggregate, "reason", reason)
	}
	return eventsql.Snapshot{}, false
}

// committed caches the states that a commit has made.
func (s *states) committed(w *writes) {
	for _, snapshot := range w.snapshots {
		s.overdue.Invalidate(snapshot.Stream)
	}
	for _, change := range w.changes {
		if change.After != change.Before {
			change.After.MarkCommitted()
			s.cache.Set(change.After.Stream, change.After)
		}
	}
}
