package replay

import (
	"context"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
)

const (
	// bulkEvents is how many events are read at once for a run of decisions.
	// The first read is smaller, in case the events are large.
	bulkEvents      = 16_384
	firstBulkEvents = 256

	// pageEvents is how many events of one stream are read at a time. A stream
	// that is further behind than this is caught up apart from the bulk read.
	pageEvents = 1000

	// keepEarlierFrom is the version from which a stream is long enough for fold.earlier to be worth its memory.
	keepEarlierFrom = 256

	// Limits on the reruns that are handed on together.
	chunkReruns = 512
	chunkBytes  = 2 << 20
)

// A rerun is a decision with everything that is needed to make it again.
type rerun struct {
	entry  *journal.Entry
	reads  []read
	events []Event // what the decision appended
	lost   error   // why some of the appended events are missing
}

// A read is a stream as a decision saw it, or why it cannot be rebuilt.
type read struct {
	stream event.StreamID
	state  *engine.State
	err    error
}

// runnable reports whether a handler decided e, from a body that is still there.
func runnable(e *journal.Entry) bool { return e.Handled && e.Body != nil }

// A history rebuilds past states. Decisions come oldest first, so each stream
// is folded once, as it goes. Neither the cache nor the bulk read is needed for
// a right answer: an event that they lack is read on demand.
type history struct {
	registry *engine.Registry
	source   Source
	cache    cache
	bulk     int64 // how many events to read at once
	ahead    map[event.StreamID]*readAhead
}

// A readAhead is what the current run of decisions needs of one stream.
type readAhead struct {
	eventsql.Range
	first  int64 // the lowest version read
	events []event.Record
}

func newHistory(registry *engine.Registry, source Source, cacheBytes int64) *history {
	return &history{
		registry: registry, source: source, bulk: firstBulkEvents,
		cache: cache{limit: cacheBytes, folds: map[event.StreamID]*fold{}},
		ahead: map[event.StreamID]*readAhead{},
	}
}

// prepare turns entries into reruns, and hands them on in chunks.
func (h *history) prepare(ctx context.Context, entries []journal.Entry, use func([]rerun) error) error {
	var (
		chunk  []rerun
		weight int
	)
	for i, ready := 0, 0; i < len(entries); i++ {
		if i == ready {
			n, err := h.readAhead(ctx, entries[i:])
			if err != nil {
				return err
			}
			ready += n
		}
		re, bytes, err := h.newRerun(ctx, &entries[i])
		if err != nil {
			return err
		}
		if chunk == nil {
			chunk = make([]rerun, 0, min(chunkReruns, len(entries)-i))
		}
		chunk, weight = append(chunk, re), weight+bytes
		if len(chunk) == cap(chunk) || weight >= chunkBytes {
			if err := use(chunk); err != nil {
				return err
			}
			chunk, weight = nil, 0
		}
	}
	return nil
}

// readAhead reads in bulk the events that the first n entries need, choosing n
// so that the read is about h.bulk events.
func (h *history) readAhead(ctx context.Context, entries []journal.Entry) (n int, err error) {
	clear(h.ahead)
	for planned := int64(0); n < len(entries) && planned < h.bulk; n++ {
		if runnable(&entries[n]) {
			for _, r := range entries[n].Reads() {
				planned += h.plan(r)
			}
		}
	}
	ranges := make([]eventsql.Range, 0, len(h.ahead))
	room := 2 * h.bulk // the last entry may have added any number
	for _, a := range h.ahead {
		if count := min(a.Through-a.After, room); count > 0 {
			ranges, room = append(ranges, eventsql.Range{Stream: a.Stream, After: a.After, Through: a.After + count}), room-count
		}
	}
	if len(ranges) == 0 {
		return n, nil
	}
	found, truncated, err := h.source.events(ctx, ranges)
	if err != nil {
		return 0, err
	}
	for i, s := range ranges {
		h.ahead[s.Stream].events = found[i]
	}
	if truncated {
		h.bulk = max(h.bulk/4, 1)
	} else {
		h.bulk = min(h.bulk*2, bulkEvents)
	}
	return n, nil
}

// plan widens the bulk read for one read of a stream, and returns by how many events.
func (h *history) plan(r journal.Read) int64 {
	a := h.ahead[r.Stream]
	if a == nil {
		a = &readAhead{Range: eventsql.Range{Stream: r.Stream, After: r.Version, Through: r.Version}, first: r.Version + 1}
		h.ahead[r.Stream] = a
	}
	before := a.Through - a.After
	if r.Version < a.first {
		a.first, a.After = r.Version, 0
		if from := h.cache.get(r.Stream).from(r.Version); from != nil {
			a.After = from.Version
		}
		if r.Version-a.After > pageEvents {
			a.After = r.Version
		}
	}
	a.Through = max(a.Through, r.Version+int64(r.Appended))
	return a.Through - a.After - before
}

// newRerun loads what an entry read and appended, and returns about how much memory that holds.
func (h *history) newRerun(ctx context.Context, e *journal.Entry) (re rerun, bytes int, err error) {
	re.entry = e
	if !runnable(e) {
		return re, 0, nil
	}
	for _, r := range e.Reads() {
		state, err := h.state(ctx, r.Stream, r.Version)
		if err != nil && !isUnreadable(err) {
			return re, 0, err
		}
		re.reads = append(re.reads, read{r.Stream, state, err})
		if state != nil {
			bytes += state.Weight()
		}
		appended := eventsql.Range{Stream: r.Stream, After: r.Version, Through: r.Version + int64(r.Appended)}
		err = h.walk(ctx, appended, func(page []event.Record) error {
			for i := range page {
				re.events, bytes = append(re.events, eventOf(&page[i])), bytes+len(page[i].Data)
			}
			return nil
		})
		if isUnreadable(err) {
			re.lost = err
		} else if err != nil {
			return re, 0, err
		}
	}
	return re, bytes, nil
}

func isUnreadable(err error) bool {
	return err != nil && errors.CodeOf(err) == errors.CodeUnreadableHistory
}

func (h *history) state(ctx context.Context, id event.StreamID, version int64) (*engine.State, error) {
	if version == 0 {
		return h.registry.Empty(id), nil
	}
	f := h.cache.get(id)
	if f.unreadable != nil && version >= f.unreadableAt {
		return nil, f.unreadable
	}
	state := f.from(version)
	if state == nil {
		state = h.registry.Empty(id)
	}
	err := h.walk(ctx, eventsql.Range{Stream: id, After: state.Version, Through: version}, func(page []event.Record) (err error) {
		state, err = h.registry.Fold(state, page)
		return err
	})
	if err != nil {
		if isUnreadable(err) {
			f.unreadable, f.unreadableAt = err, version
		}
		return nil, err
	}
	if f.latest == nil || version > f.latest.Version {
		f.latest = state
	}
	if version >= keepEarlierFrom && version == h.ahead[id].first {
		f.earlier = state
	}
	h.cache.reweigh(f)
	return state, nil
}

// walk gives use all the events of a range, or fails with unreadable_history.
func (h *history) walk(ctx context.Context, s eventsql.Range, use func([]event.Record) error) error {
	advance := func(page []event.Record) error {
		s.After += int64(len(page))
		return use(page)
	}
	var err error
	if page := following(h.ahead[s.Stream].events, s.After, s.Through); len(page) > 0 {
		err = advance(page)
	}
	if err == nil {
		err = eachEvents(ctx, h.source, s, advance)
	}
	if err == nil && s.After < s.Through {
		err = newerr.Repository(errors.CodeUnreadableHistory, "", fmt.Errorf("event %d of %q is missing", s.After+1, s.Stream))
	}
	return err
}
