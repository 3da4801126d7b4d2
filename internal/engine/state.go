package engine

import (
	"sync/atomic"

	"github.com/settle/settle/event"
)

// A State is an aggregate at one version. It never changes, so goroutines,
// caches and decisions share it freely: handlers and appliers get copies.
type State struct {
	Stream  event.StreamID
	Version int64 // 0 if the aggregate has no events

	tentative atomic.Bool // made by a decision that has not been committed
}

// MarkCommitted records that the decision which made s has been committed.
func (s *State) MarkCommitted() { s.tentative.Store(false) }

// Same reports whether two states of one stream have the same history. Equal
// versions prove that only for committed states: a decision that was rolled
// back leaves a state whose version will be used again.
func (s *State) Same(other *State) bool {
	return s == other || s.Version == other.Version && !s.tentative.Load() && !other.tentative.Load()
}
