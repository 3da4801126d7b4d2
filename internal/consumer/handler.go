package consumer

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/subscription/reaction"
	"github.com/settle/settle/internal/telemetry"
)

// An env is the task of running a handler, and the world as that handler sees it.
type env struct {
	replica  *replica
	input    engine.Input
	span     telemetry.Span
	peers    *peers
	reserved bool // the lane may load large states

	// Only the worker uses these. It drops own and deliveries once they are
	// used, so that a slow handler does not keep its batch's reads alive.
	owner      link
	own        source // of the addressed aggregate
	deliveries *reaction.Deliveries
	needs      int
	assumedNew bool // nobody has looked for the command in the journal

	held      atomic.Int64 // bytes of the states and the event that the handler has been given
	inStorage atomic.Bool  // the handler is waiting for PostgreSQL
	storage   atomic.Int64 // time that it has spent waiting

	latestOther atomic.Pointer[otherStream]
}

// An otherStream is a link in the list of the streams that a handler has loaded besides its own.
type otherStream struct {
	stream   event.StreamID
	previous *otherStream
}

func (r *replica) newHandlerCall(ctx context.Context, in engine.Input, attempt int, e *env) *call {
	c := &call{attempt: attempt, task: e}
	c.limit.begin(ctx, r.HandlerTimeout)
	in.Time = r.clock.At(in.Time)
	e.input = in
	c.ctx, e.span = r.tracer.Handle(&c.limit, r.Registry, &e.input)
	return c
}

func (e *env) do(ctx context.Context) *result {
	registry := e.replica.Registry
	if !registry.IsEventHandler(e.input.Stream.Aggregate) {
		e.deliveries = nil
	}
	began := clock()
	r := &result{input: e.input, decision: registry.Decide(ctx, e.input, e)}
	if r.decision.Err == nil {
		e.checkMessages(&r.decision)
	} else if unknown, ok := errors.AsType[*engine.Unknown](r.decision.Err); ok && !r.decision.Aborted {
		e.waitForPeer(unknown.Name, &r.decision)
	} else if undecodable, ok := errors.AsType[*engine.Undecodable](r.decision.Err); ok && !r.decision.Aborted {
		e.waitForWriter(undecodable, &r.decision)
	}
	r.slow, r.needs = clock()-began > timeSlice/2, e.needs
	return r
}

func (e *env) otherwise(reason error) *result {
	r, timeout := &result{input: e.input, slow: true}, e.replica.HandlerTimeout
	switch {
	case errors.Is(reason, errGoexit):
		r.decision.Err = newerr.Handler(errors.CodePanic, reason)
	case errors.Is(reason, context.Canceled), e.inStorage.Load(), time.Duration(e.storage.Load()) > timeout/2:
		r.decision.Aborted = true // a shutdown or slow storage is not the command's fault
	default:
		r.decision.Err = newerr.Handler(errors.CodeTimeout, fmt.Errorf("the handler did not return within %s", timeout))
		e.evictStates()
	}
	return r
}

// evictStates makes the next attempt of a handler that hangs read its states afresh. No commit checks
// those of this attempt: after a conflict it would run again with their heads locked, and hang there.
func (e *env) evictStates() {
	cache := e.replica.states.cache
	cache.Invalidate(e.input.Stream)
	for other := e.latestOther.Load(); other != nil; other = other.previous {
		cache.Invalidate(other.stream)
	}
}

func (e *env) ended(r *result) { e.span.End(&r.decision) }

func (e *env) bytes() int { return len(e.input.Body) + int(e.held.Load()) }

// enterStorage begins a wait for PostgreSQL, and returns the argument of leaveStorage.
func (e *env) enterStorage() scheduler.Time {
	e.inStorage.Store(true)
	return clock()
}

func (e *env) leaveStorage(entered scheduler.Time) {
	e.storage.Add(int64(clock() - entered))
	e.inStorage.Store(false)
}

// State implements [engine.Env].
func (e *env) State(_ context.Context, stream event.StreamID) (*engine.State, error) {
	defer e.leaveStorage(e.enterStorage())
	states := e.replica.states
	from, known := e.own, stream == e.input.Stream
	if known {
		e.own = source{}
	} else {
		e.latestOther.Store(&otherStream{stream, e.latestOther.Load()})
		from, known = e.owner.requestLoad(stream)
	}
	if !known {
		from = states.source(stream, eventsql.Latest)
	}
	state, err := states.get(from, e.reserved)
	switch {
	case errors.Is(err, eventsql.ErrLarge) && from.ready():
		e.needs += stateCopies * from.From.Weight()
	case errors.Is(err, eventsql.ErrLarge):
		e.needs += stateCopies * max(from.From.Weight(), unknownState)
	case err != nil:
	case state.Weight() > smallState:
		e.needs += stateCopies * state.Weight()
	default:
		e.held.Add(int64(stateCopies * state.Weight()))
	}
	return state, err
}

// Lookup implements [engine.Env].
func (e *env) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	if err := e.confirmNew(ctx); err != nil {
		return engine.Lookup{}, err
	}
	return fetch(ctx), nil
}

// Event implements [engine.EventEnv].
func (e *env) Event(ctx context.Context, in engine.Input) (*event.Record, error) {
	defer e.leaveStorage(e.enterStorage())
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	delivery, err := e.deliveries.Get(ctx, e.replica.Pool, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
	e.deliveries = nil
	if delivery != nil {
		e.held.Add(int64(len(delivery.Data)))
	}
	return delivery, err
}

// Stored implements [engine.StoredEnv]. A command that a newer replica may
// understand in full is left for that replica: see [env.waitForPeer].
func (e *env) Stored(_ context.Context, in engine.Input) (bool, error) {
	defer e.leaveStorage(e.enterStorage())
	ctx, cancel := context.WithTimeout(e.replica.states.ctx, statementTimeout)
	defer cancel()
	if known, err := e.peers.know(e.replica.states.ctx, engine.CommandKey(in.Stream.Aggregate, in.Command)); known || err != nil {
		return false, err
	}
	return releases.Checked(ctx, e.replica.Pool, e.replica.Namespace, in)
}

// waitForPeer makes a command wait if it failed on a name that another replica knows, which in
// a rollout is about to take the partition, or on an event that another build has stored.
func (e *env) waitForPeer(name string, d *engine.Decision) {
	defer e.leaveStorage(e.enterStorage())
	switch known, err := e.peers.know(e.replica.states.ctx, name); {
	case err != nil:
		*d = engine.Decision{Err: err, Aborted: true}
	case known:
		*d = engine.Decision{Err: errors.Unavailable("waiting for the newer build that knows %s", name)}
	}
}

// waitForWriter makes a command wait if it failed on an event whose fields a newer build has given new types.
func (e *env) waitForWriter(failure *engine.Undecodable, d *engine.Decision) {
	defer e.leaveStorage(e.enterStorage())
	ctx, cancel := context.WithTimeout(e.replica.states.ctx, statementTimeout)
	defer cancel()
	store := releases.Store{DB: e.replica.Pool, Schema: postgres.Schema(e.replica.Namespace), Registry: e.replica.Registry}
	switch superseded, err := store.Superseded(ctx, failure); {
	case err != nil:
		*d = engine.Decision{Err: err, Aborted: true}
	case superseded:
		*d = engine.Decision{Err: errors.Unavailable("waiting for the newer build that wrote %s", failure.Event)}
	}
}

// checkMessages fails a decision that would put something in the outbox which
// NATS could never take.
func (e *env) checkMessages(d *engine.Decision) {
	namespace := e.replica.Namespace
	for _, m := range d.Messages {
		if err := outgoing.Check(namespace, toOutbox(namespace, e.input.Stream, m), e.replica.maxPayload); err != nil {
			d.Fail(err)
			d.Handled = false // replay knows nothing of this server, so it has nothing to compare
			return
		}
	}
}
