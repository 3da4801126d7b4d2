package engine

import (
	"encoding/json"
	"fmt"
	"reflect"
	"sync/atomic"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/lossless"
)

// A State is an aggregate at one version. It never changes, so goroutines,
// caches and decisions share it freely: handlers and appliers get copies.
type State struct {
	Stream  event.StreamID
	Version int64 // 0 if the aggregate has no events

	tentative atomic.Bool  // made by a decision that has not been committed
	weight    atomic.Int64 // 0 until Weight has been called

	aggregate *aggregate // nil if this build does not know it
	value     any        // a pointer to the application's state; read it through Use
	draft     *draft     // nil unless the state may hand its value on
}

// MarkCommitted records that the decision which made s has been committed.
func (s *State) MarkCommitted() {
	s.keepValue()
	s.tentative.Store(false)
}

// Committed reports whether all of the events behind s are committed.
func (s *State) Committed() bool { return !s.tentative.Load() }

// Same reports whether two states of one stream have the same history. Equal
// versions prove that only for committed states: a decision that was rolled
// back leaves a state whose version will be used again.
func (s *State) Same(other *State) bool {
	return s == other || s.Version == other.Version && s.Committed() && other.Committed()
}

// stateOverhead is about what a State and its cache entry take, beside its value.
const stateOverhead = 448

// Weight estimates the bytes that s keeps alive. It samples large collections,
// so it takes bounded time.
func (s *State) Weight() int {
	if s.weight.Load() == 0 {
		s.weight.Store(int64(stateOverhead + len(s.Stream.ID) + weigh(reflect.ValueOf(s.value))))
	}
	return int(s.weight.Load())
}

// JSON renders the state for people. Unlike a snapshot, it may leave things out.
func (s *State) JSON() (data json.RawMessage, err error) {
	defer catch(&err, errors.CodeEncoding)
	data, err = lossless.Marshal(s.Value())
	if err != nil {
		return nil, newerr.Repository(errors.CodeEncoding, "encode the state of "+label(s.Stream), err)
	}
	return data, nil
}

// Value returns a pointer to the application's state, which must not be changed.
func (s *State) Value() any {
	s.keepValue()
	return s.value
}

// Empty returns the state of an aggregate that has no events.
func (r *Registry) Empty(id event.StreamID) *State {
	a := r.aggregates[id.Aggregate]
	if a == nil {
		return &State{Stream: id}
	}
	return &State{Stream: id, aggregate: a, value: a.zero}
}

// Fold applies committed events to a copy of from, which they must follow without
// a gap. Any failure is an unreadable_history error.
func (r *Registry) Fold(from *State, events []event.Record) (*State, error) {
	if len(events) == 0 {
		return from, nil
	}
	to, err := from.after(from.copyOfValue, events, nil, false)
	if err != nil {
		return nil, newerr.Repository(errors.CodeUnreadableHistory, "read the history of "+label(from.Stream), err)
	}
	return to, nil
}

// after is the only way from one state to the next, so the state that follows a
// decision is the one that its stored events will give.
//
// The events are applied to the result of value. It fails if parts of the new state share memory (see
// checkOverlap). With fresh, it checks that after each event, since a later fold may stop at any of them.
func (s *State) after(value func() any, events []event.Record, twins []Twin, fresh bool) (_ *State, err error) {
	a := s.aggregate
	if a == nil {
		return nil, unknownAggregate(s.Stream.Aggregate)
	}
	next := &State{Stream: s.Stream, Version: s.Version, aggregate: a}
	record := &events[0]
	defer func() {
		if err != nil {
			err = fmt.Errorf("event %d (%.80q): %w", record.Version, record.Type, err)
		}
	}()
	defer catch(&err, errors.CodePanic)
	next.value = value()
	for i := range events {
		record = &events[i]
		if next.Version++; record.Version != next.Version {
			return nil, fmt.Errorf("expected version %d", next.Version)
		}
		e, data, err := a.read(record, TwinAt(twins, i))
		if err != nil {
			return nil, err
		}
		e.Apply(next.value, data)
		if a.mayOverlap && (fresh || i == len(events)-1) {
			if err := checkOverlap(next.value); err != nil {
				return nil, err
			}
		}
	}
	return next, nil
}

// label names a stream in an error.
func label(id event.StreamID) string {
	return fmt.Sprintf("%s %.256q", printableName(id.Aggregate), id.ID)
}
