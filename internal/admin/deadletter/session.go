package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/wire"
)

// maxSessionBytes bounds the bytes of state that a session holds.
const maxSessionBytes = 256 << 20

// errSessionTooLarge means that a session cannot hold the states that it has changed.
var errSessionTooLarge = newerr.Handler(errors.CodeTooLarge,
	errors.New("the dry run has changed more than 256 MiB of state: choose fewer dead letters"))

// A session is a series of dry runs, each of which sees the effects of those
// that were kept before it. Handlers only decide, so running one is harmless,
// but their lookups are real. A session is for one goroutine.
type session struct {
	service *Service

	mu      sync.Mutex // a handler that has timed out may still ask for state
	states  map[event.StreamID]*engine.State
	changed map[event.StreamID]bool
	holders claim.Holders // of the keys that the kept results have moved
	weight  int
}

// A dryRunResult is the decision that a command would get.
type dryRunResult struct {
	engine.Decision

	// Duplicate means that the command has been applied already, and would change nothing.
	Duplicate bool
}

// try decides a command as a redrive would now. The error is not the command's:
// it means that there is no result.
func (s *session) try(ctx context.Context, in engine.Input) (dryRunResult, error) {
	applied, err := s.applied(ctx, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
	if err != nil {
		return dryRunResult{}, err
	}
	switch problem := cmp.Or(in.Stream.Validate(), wire.CheckBodySize(in.Body, s.service.config.MaxBody)); {
	case applied != nil && applied.Matches(s.service.config.Registry, in.Command, in.Body):
		return dryRunResult{Duplicate: true}, nil
	case applied != nil:
		return failedWith(newerr.Handler(errors.CodeIDConflict, fmt.Errorf("command id %q has been applied to %s with another command or body", in.CommandID, in.Stream))), nil
	case problem != nil:
		return failedWith(problem), nil
	}
	in.Time = time.Now().UTC().Truncate(time.Microsecond)
	return s.decide(ctx, in)
}

// failedWith returns the result of a command that its handler did not decide.
func failedWith(err error) dryRunResult { return dryRunResult{Decision: engine.Decision{Err: err}} }

func (s *session) applied(ctx context.Context, key journal.Key) (*journal.Entry, error) {
	b := postgres.NewPinnedBatch()
	found := journal.QueueFind(b, s.service.schema, []journal.Key{key})
	if err := s.service.send(ctx, "read the journal", b); err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(found[key], func(e journal.Entry) bool { return e.Outcome == journal.Applied }); i >= 0 {
		return &found[key][i], nil
	}
	return nil, nil //nolint:nilnil // It has not been applied.
}

// decide runs the handler on a goroutine of its own, which it abandons at the
// deadline, since nothing can stop a handler that ignores its context.
func (s *session) decide(ctx context.Context, in engine.Input) (dryRunResult, error) {
	limited, cancel := context.WithTimeout(ctx, s.service.config.HandlerTimeout)
	defer cancel()
	done := make(chan engine.Decision, 1)
	go func() {
		decision := engine.Decision{Err: newerr.Handler(errors.CodePanic, errors.New("the handler called runtime.Goexit"))}
		defer func() { done <- decision }()
		decision = s.service.config.Registry.Decide(limited, in, s)
	}()
	var decision engine.Decision
	select {
	case decision = <-done:
	case <-limited.Done():
	}
	switch {
	case ctx.Err() != nil:
		return dryRunResult{}, ctx.Err()
	case limited.Err() != nil:
		return failedWith(newerr.Handler(errors.CodeTimeout, fmt.Errorf("the handler did not return within %s", s.service.config.HandlerTimeout))), nil
	case decision.Aborted:
		return dryRunResult{}, decision.Err
	}
	return dryRunResult{Decision: decision}, nil
}

// Lookup implements [engine.Env].
func (*session) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

// Stored implements [engine.StoredEnv].
func (s *session) Stored(ctx context.Context, in engine.Input) (bool, error) {
	return releases.Checked(ctx, s.service.config.Pool, s.service.config.Namespace, in)
}

// State implements [engine.Env]. It returns an aggregate's state, with the
// effects of the results that were kept.
func (s *session) State(ctx context.Context, id event.StreamID) (*engine.State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state := s.states[id]; state != nil {
		return state, nil
	}
	state, err := eventsql.Loader{DB: s.service.config.Pool, Schema: s.service.schema, Registry: s.service.config.Registry}.State(ctx, id, eventsql.Latest)
	if err != nil {
		return nil, err
	}
	s.hold(state)
	return state, nil
}

// Holder implements [engine.ClaimEnv], with the effects of the results that were kept.
func (s *session) Holder(ctx context.Context, key engine.ClaimKey) (event.StreamID, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if holder, moved := s.holders[key]; moved {
		return holder, nil
	}
	return claim.Holder(ctx, s.service.config.Pool, s.service.schema, key)
}

// keep lets later runs see the effects of a result, which must be the only one
// kept since it was made.
func (s *session) keep(r dryRunResult) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, read := range r.Reads {
		if read.After != read.Before {
			s.changed[read.After.Stream] = true
			s.hold(read.After)
		}
	}
	for _, c := range r.Claims {
		if c.After != c.Before {
			s.holders[c.Key] = c.After
			s.weight += len(c.Key) + len(c.After.String())
		}
	}
	if s.weight > maxSessionBytes {
		return errSessionTooLarge
	}
	return nil
}

// hold remembers a state. To make room it drops those that can be read again.
func (s *session) hold(state *engine.State) {
	s.drop(state.Stream)
	s.states[state.Stream] = state
	s.weight += state.Weight()
	if s.weight > maxSessionBytes {
		for id := range s.states {
			if !s.changed[id] {
				s.drop(id)
			}
		}
	}
}

func (s *session) drop(id event.StreamID) {
	if state := s.states[id]; state != nil {
		s.weight -= state.Weight()
		delete(s.states, id)
	}
}
