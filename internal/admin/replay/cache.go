package replay

import (
	"container/list"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// foldOverhead is about what the cache spends on a stream beside its states.
const foldOverhead = 160

// A fold is how far one stream has been folded.
type fold struct {
	stream event.StreamID
	latest *engine.State

	// earlier, if not nil, serves a decision that comes a little out of order,
	// which would otherwise have to fold a long stream from its start.
	earlier *engine.State

	// unreadable is why there is no state from the version unreadableAt on.
	unreadable   error
	unreadableAt int64

	weight int64
	place  *list.Element
}

// from returns the latest kept state that is not past a version, or nil.
func (f *fold) from(version int64) *engine.State {
	switch {
	case f.latest != nil && f.latest.Version <= version:
		return f.latest
	case f.earlier != nil && f.earlier.Version <= version:
		return f.earlier
	}
	return nil
}

// A cache keeps the folds that were used last. A bulk read is planned from
// the cached states and needs them to stay for a while, which a cache with an
// admission policy would not promise.
type cache struct {
	limit, weight int64
	folds         map[event.StreamID]*fold
	order         list.List // of *fold, the latest used first
}

func (c *cache) get(id event.StreamID) *fold {
	f := c.folds[id]
	if f == nil {
		f = &fold{stream: id}
		f.place, c.folds[id] = c.order.PushFront(f), f
		c.reweigh(f)
	}
	c.order.MoveToFront(f.place)
	return f
}

// reweigh accounts for a change to the fold that get returned last.
func (c *cache) reweigh(f *fold) {
	weight := int64(foldOverhead)
	for _, state := range [...]*engine.State{f.latest, f.earlier} {
		if state != nil {
			weight += int64(state.Weight())
		}
	}
	c.weight, f.weight = c.weight+weight-f.weight, weight
	for c.weight > c.limit && c.order.Len() > 1 {
		oldest, _ := c.order.Remove(c.order.Back()).(*fold)
		delete(c.folds, oldest.stream)
		c.weight -= oldest.weight
	}
}
