package engine

import (
	"fmt"
	"slices"
	"sync"

	"github.com/settle/settle/event"
)

// minDraftWeight is the weight from which a copy of a state costs more than the rest of a decision.
const minDraftWeight = 8 << 10

// A draft lets an uncommitted state hand its value on to the next one, so that the appliers of a
// run of commands share one copy. Nobody can tell: if the state is needed after all,
// it is folded again. A handler is not trusted in this way, and always gets a copy of its own.
type draft struct {
	mu      sync.RWMutex // of the fields below, and of the state's value, which is nil once it is handed on
	from    *State       // nil once the state keeps its value for good
	events  []event.Record
	reusing bool // the state took over the value of from; this never changes
}

// next returns the state after a decision's events.
func (s *State) next(events []event.Record, twins []Twin, reuse bool) (*State, error) {
	reusing := false
	next, err := s.after(func() any {
		if value := s.handOn(); value != nil {
			reusing = true
			return value
		}
		return s.copyOfValue()
	}, events, twins, true)
	if err != nil {
		return nil, err
	}
	next.tentative.Store(true)
	if reuse && next.Weight() >= minDraftWeight {
		next.draft = &draft{from: s, events: events, reusing: reusing}
	}
	return next, nil
}

// handOn gives the state's value away. It returns nil if the state must keep it, or is being read.
func (s *State) handOn() (value any) {
	if s.draft == nil || !s.draft.mu.TryLock() {
		return nil
	}
	defer s.draft.mu.Unlock()
	if s.draft.from != nil {
		value, s.value = s.value, nil
	}
	return value
}

// Use calls read with the state's value, which read must neither change nor keep.
func (s *State) Use(read func(value any)) {
	if s.draft == nil {
		read(s.value)
		return
	}
	s.draft.mu.RLock()
	defer s.draft.mu.RUnlock()
	if s.value == nil {
		read(s.refold())
		return
	}
	read(s.value)
}

func (s *State) copyOfValue() (copied any) {
	s.Use(func(value any) { copied = s.aggregate.Clone(value) })
	return copied
}

// keepValue makes sure that the state has its value from now on, and lets go of the states before it.
func (s *State) keepValue() {
	if s.draft == nil || s.draft.kept() {
		return
	}
	s.draft.mu.Lock()
	defer s.draft.mu.Unlock()
	if s.value == nil {
		s.value = s.refold()
	}
	s.draft.from, s.draft.events = nil, nil
}

func (d *draft) kept() bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.from == nil
}

// refold makes the value that s has handed on again. The caller holds the draft's lock.
func (s *State) refold() any {
	from, runs := s.draft.from, [][]event.Record{s.draft.events}
	for earlier, events := from.origin(); earlier != nil; earlier, events = from.origin() {
		from, runs = earlier, append(runs, events)
	}
	slices.Reverse(runs)
	again, err := from.after(from.copyOfValue, slices.Concat(runs...), nil, false)
	if err != nil {
		panic(fmt.Errorf("an applier of %s has failed on events that it applied a moment ago: %w", s.Stream.Aggregate, err))
	}
	return again.value
}

// origin returns what a state is folded from, if it has handed its value on. Otherwise it returns nil.
func (s *State) origin() (*State, []event.Record) {
	if s.draft == nil {
		return nil, nil
	}
	s.draft.mu.RLock()
	defer s.draft.mu.RUnlock()
	if s.value != nil {
		return nil, nil
	}
	return s.draft.from, s.draft.events
}

// AddedWeight estimates the bytes that the state after a read takes beside the state before it.
func (r Read) AddedWeight() int {
	switch {
	case r.After == r.Before:
		return 0
	case r.After.draft != nil && r.After.draft.reusing:
		return stateOverhead + max(r.After.Weight()-r.Before.Weight(), 0)
	default:
		return r.After.Weight()
	}
}
