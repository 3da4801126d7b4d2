package consumer

import (
	"context"
	"maps"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/subscription"
)

// A view is the database as one try of a batch believes it to be.
type view struct {
	runner  *Runner
	ctx     context.Context
	kind    batchKind
	journal map[journal.Key][]journal.Entry
	stops   map[event.StreamID]int64 // see journal.QueueFindStops
	unread  []*origin                // those that queueReads will read

	corrected map[event.StreamID]*origin // see adopt

	deliveries *subscription.Deliveries

	mu      sync.Mutex
	origins map[event.StreamID]*origin
	peers   map[string]func() (bool, error)
}

// An origin is the committed state from which a batch starts on a stream. It is
// folded when first needed, on the goroutine of the lane that needs it, so that
// a long history holds up no other.
type origin struct {
	from    *engine.State // nil if state or err came from the cache
	through int64
	first   *eventsql.History

	once  sync.Once
	state *engine.State
	err   error
}

func (r *Runner) newView(ctx context.Context, kind batchKind, streams int) *view {
	return &view{runner: r, ctx: ctx, kind: kind, origins: make(map[event.StreamID]*origin, streams)}
}

func (v *view) origin(id event.StreamID) (o *origin, isNew bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if o := v.origins[id]; o != nil {
		return o, false
	}
	o = &origin{through: eventsql.Latest}
	if o.state, o.err = v.runner.states.cached(id); o.state == nil && o.err == nil {
		o.from = v.runner.registry.Empty(id)
	}
	v.origins[id] = o
	return o, true
}

// want asks for a stream to be part of the next bulk read, unless it is cached.
func (v *view) want(id event.StreamID) {
	if o, isNew := v.origin(id); isNew && o.from != nil {
		v.unread = append(v.unread, o)
	}
}

// correct records a stream's true version, and asks for what the view lacks of it.
func (v *view) correct(id event.StreamID, version int64) {
	o := &origin{from: v.runner.registry.Empty(id), through: version}
	switch known, _ := v.runner.states.cached(id); { // a poisoned stream is read afresh
	case known == nil || known.Version > version:
	case known.Version == version:
		o.from, o.state = nil, known
	default:
		o.from = known
	}
	if o.from != nil {
		v.unread = append(v.unread, o)
	}
	if v.corrected == nil {
		v.corrected = map[event.StreamID]*origin{}
	}
	v.corrected[id] = o
}

// adopt makes the corrections count, once their events have been read. Any
// sooner, a worker left over from a sealed round could fold an empty page.
func (v *view) adopt() {
	v.mu.Lock()
	defer v.mu.Unlock()
	maps.Copy(v.origins, v.corrected)
	v.corrected = nil
}

func (v *view) queueReads(b *pgx.Batch) {
	ranges := make([]eventsql.Range, len(v.unread))
	for i, o := range v.unread {
		ranges[i] = v.runner.states.rangeAfter(o.from, o.through)
	}
	// Many cold streams share a bounded read.
	const maxBulkEvents = 64 * pageEvents
	histories := eventsql.QueueRead(b, v.runner.schema, ranges, min(pageEvents, maxBulkEvents/max(len(ranges), 1)+1))
	for i, o := range v.unread {
		o.first = &histories[i]
	}
	v.unread = nil
}

// committed returns the state of a stream before this batch.
func (v *view) committed(id event.StreamID) (*engine.State, error) {
	o, _ := v.origin(id)
	if o.from != nil {
		o.once.Do(func() {
			o.state, o.err = v.runner.states.load(v.ctx, o.from, o.through, o.first)
			o.first = nil
		})
	}
	return o.state, o.err
}

// knownToPeer reports whether another replica knows a command or an event that
// this one does not. The answer holds for the view.
func (v *view) knownToPeer(name string) (bool, error) {
	v.mu.Lock()
	ask := v.peers[name]
	if ask == nil {
		ask = sync.OnceValues(func() (bool, error) {
			ctx, cancel := context.WithTimeout(v.ctx, statementTimeout)
			defer cancel()
			known, err := v.runner.keeper.KnownToPeers(ctx, []string{name})
			return len(known) > 0, err
		})
		if v.peers == nil {
			v.peers = map[string]func() (bool, error){}
		}
		v.peers[name] = ask
	}
	v.mu.Unlock()
	return ask()
}
