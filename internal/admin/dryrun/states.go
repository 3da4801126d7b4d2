package dryrun

import (
	"context"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
)

// maxWeight bounds the bytes of state that a session holds.
const maxWeight = 256 << 20

// ErrTooLarge means that a session cannot hold the states that it has changed.
var ErrTooLarge = newerr.Handler(errors.CodeTooLarge,
	errors.New("the dry run has changed more than 256 MiB of state: choose fewer dead letters"))

// State returns an aggregate's state, with the effects of the results that were kept.
func (s *Session) State(ctx context.Context, id event.StreamID) (*engine.State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state := s.states[id]; state != nil {
		return state, nil
	}
	state, err := eventsql.Loader{DB: s.config.DB, Schema: s.config.Schema, Registry: s.config.Registry}.State(ctx, id, eventsql.Latest)
	if err != nil {
		return nil, err
	}
	s.hold(state)
	return state, nil
}

// Keep lets later runs see the effects of a result, which must be the only one
// kept since it was made.
func (s *Session) Keep(r Result) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, read := range r.Reads {
		if read.After != read.Before {
			s.changed[read.After.Stream] = true
			s.hold(read.After)
		}
	}
	if s.weight > maxWeight {
		return ErrTooLarge
	}
	return nil
}

// hold remembers a state. To make room it drops those that can be read again.
func (s *Session) hold(state *engine.State) {
	s.drop(state.Stream)
	s.states[state.Stream] = state
	s.weight += state.Weight()
	if s.weight > maxWeight {
		for id := range s.states {
			if !s.changed[id] {
				s.drop(id)
			}
		}
	}
}

func (s *Session) drop(id event.StreamID) {
	if state := s.states[id]; state != nil {
		s.weight -= state.Weight()
		delete(s.states, id)
	}
}
