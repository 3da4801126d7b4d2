// Package dryrun runs the real handlers on current state, and writes nothing.
//
// Handlers only decide, so running one is harmless. Their lookups are real.
package dryrun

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
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// Config describes a Session. Every field is required.
type Config struct {
	DB             postgres.Querier
	Schema         postgres.Schema
	Registry       *engine.Registry
	HandlerTimeout time.Duration
	MaxBody        int
}

// A Session is a series of dry runs, each of which sees the effects of those
// that were kept before it. It is for one goroutine.
type Session struct {
	config Config

	mu      sync.Mutex // a handler that has timed out may still ask for state
	states  map[event.StreamID]*engine.State
	changed map[event.StreamID]bool
	weight  int
}

// NewSession returns a session that starts from the committed state.
func NewSession(config Config) *Session {
	return &Session{config: config, states: map[event.StreamID]*engine.State{}, changed: map[event.StreamID]bool{}}
}

// A Result is what a command would come to.
type Result struct {
	engine.Decision

	// Duplicate means that the command has been applied already, and would change nothing.
	Duplicate bool
}

// Try decides a command as a redrive would now. The error is not the command's:
// it means that there is no result.
func (s *Session) Try(ctx context.Context, in engine.Input) (Result, error) {
	applied, err := s.applied(ctx, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
	if err != nil {
		return Result{}, err
	}
	switch problem := cmp.Or(in.Stream.Validate(), wire.CheckBodySize(in.Body, s.config.MaxBody)); {
	case applied != nil && applied.Matches(s.config.Registry, in.Command, in.Body):
		return Result{Duplicate: true}, nil
	case applied != nil:
		return Failed(newerr.Handler(errors.CodeIDConflict, fmt.Errorf("command id %q has been applied to %s with another command or body", in.CommandID, in.Stream))), nil
	case problem != nil:
		return Failed(problem), nil
	}
	in.Time = time.Now().UTC().Truncate(time.Microsecond)
	return s.decide(ctx, in)
}

// Failed returns the result of a command that does not reach its handler.
func Failed(err error) Result { return Result{Decision: engine.Decision{Err: err}} }

func (s *Session) applied(ctx context.Context, key journal.Key) (*journal.Entry, error) {
	b := postgres.NewPinnedBatch()
	found := journal.QueueFind(b, s.config.Schema, []journal.Key{key})
	if err := s.config.DB.SendBatch(ctx, b).Close(); err != nil {
		return nil, postgres.Classify("read the journal", err)
	}
	if i := slices.IndexFunc(found[key], func(e journal.Entry) bool { return e.Outcome == journal.Applied }); i >= 0 {
		return &found[key][i], nil
	}
	return nil, nil //nolint:nilnil // It has not been applied.
}

// decide runs the handler on a goroutine of its own, which it abandons at the
// deadline, since nothing can stop a handler that ignores its context.
func (s *Session) decide(ctx context.Context, in engine.Input) (Result, error) {
	limited, cancel := context.WithTimeout(ctx, s.config.HandlerTimeout)
	defer cancel()
	done := make(chan engine.Decision, 1)
	go func() {
		decision := engine.Decision{Err: newerr.Handler(errors.CodePanic, errors.New("the handler called runtime.Goexit"))}
		defer func() { done <- decision }()
		decision = s.config.Registry.Decide(limited, in, env{s})
	}()
	var decision engine.Decision
	select {
	case decision = <-done:
	case <-limited.Done():
	}
	switch {
	case ctx.Err() != nil:
		return Result{}, ctx.Err()
	case limited.Err() != nil:
		return Failed(newerr.Handler(errors.CodeTimeout, fmt.Errorf("the handler did not return within %s", s.config.HandlerTimeout))), nil
	case decision.Aborted:
		return Result{}, decision.Err
	}
	return Result{Decision: decision}, nil
}

type env struct{ *Session }

func (env) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}
