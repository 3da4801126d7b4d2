package consumer

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/telemetry"
)

// A call is one run of a command's handler. It may outlast its round, and its
// decision then joins a later batch.
type call struct {
	input    engine.Input
	ctx      context.Context
	span     telemetry.Span
	decision atomic.Pointer[engine.Decision]
	slow     atomic.Bool  // it took most of a slice, or more
	loading  atomic.Int64 // time spent waiting for PostgreSQL
	waiting  atomic.Bool
}

func failedCall(c *command, problem error) *call {
	k := &call{input: c.input()}
	k.decision.Store(&engine.Decision{Err: problem})
	return k
}

// result returns the call's decision, or nil if it has none yet.
func (k *call) result() *engine.Decision {
	if k == nil {
		return nil
	}
	return k.decision.Load()
}

func (k *call) usable() bool { return k.result() != nil && !k.result().Aborted }

func (k *call) reads() []engine.Read {
	if !k.usable() {
		return nil
	}
	return k.result().Reads
}

// output returns the size of the events and messages that the call decided on.
func (k *call) output() (bytes int) {
	if decision := k.result(); decision != nil {
		for i := range decision.Events {
			bytes += len(decision.Events[i].Data)
		}
		for i := range decision.Messages {
			bytes += len(decision.Messages[i].Body)
		}
	}
	return bytes
}

// call runs a command's handler on this goroutine. It returns nil if the turn
// cannot go on. Shared is the command itself, and c the worker's copy of it.
func (d *round) call(t *turn, shared, c *command) *call {
	ctx, cancel := context.WithTimeout(t.lane.session.ctx, d.runner.config.HandlerTimeout)
	defer cancel()
	k := &call{input: c.input()}
	k.ctx, k.span = d.runner.tracer.Handle(ctx, d.runner.registry, &k.input)
	if ctx.Err() != nil || !d.unlessSealed(func() { t.calling, shared.call = k, k }) {
		k.span.End(&engine.Decision{Aborted: true})
		return nil
	}
	k.invoke(d)
	if result := k.result(); result.Aborted {
		d.unlessSealed(func() {
			t.calling = nil
			if result.Err != nil && ctx.Err() == nil {
				d.aborted = result.Err
			}
		})
		return nil
	}
	return k
}

func (k *call) invoke(d *round) {
	var decision *engine.Decision
	began := now()
	defer func() {
		k.slow.Store(time.Duration(now()-began) > timeSlice/2)
		if decision == nil {
			decision = &engine.Decision{Err: newerr.Handler(errors.CodePanic, errors.New("the handler called runtime.Goexit"))}
		}
		k.end(d.runner, decision)
	}()
	decision = new(d.runner.registry.Decide(k.ctx, k.input, env{k, d}))
	if decision.Err == nil {
		d.runner.vetMessages(&k.input, decision)
	} else if unknown, ok := errors.AsType[*engine.Unknown](decision.Err); ok && !decision.Aborted {
		k.askPeers(d, unknown.Name, decision)
	}
}

// askPeers makes a command wait if it failed on something that another replica
// knows. Mid-rollout, that replica is about to take the partition.
func (k *call) askPeers(d *round, name string, decision *engine.Decision) {
	defer k.waitForStorage()()
	switch known, err := d.knownToPeer(name); {
	case err != nil:
		*decision = engine.Decision{Err: err, Aborted: true}
	case known:
		*decision = engine.Decision{Err: errors.Unavailable("waiting for the newer build that knows %s", name)}
	}
}

// end gives the call its decision, unless it has one. A call whose context has
// ended is late, and what it decided is discarded.
func (k *call) end(r *Runner, decision *engine.Decision) {
	switch err := k.ctx.Err(); {
	case err == nil:
	case !errors.Is(err, context.DeadlineExceeded) || k.waiting.Load() || time.Duration(k.loading.Load()) > r.config.HandlerTimeout/2:
		decision = &engine.Decision{Aborted: true} // a shutdown or slow storage is not the command's fault
	default:
		decision = &engine.Decision{Err: newerr.Handler(errors.CodeTimeout, fmt.Errorf("the handler did not return within %s", r.config.HandlerTimeout))}
	}
	if k.decision.CompareAndSwap(nil, decision) {
		k.span.End(decision)
	}
}

// await returns once the call has a decision, which it has by its deadline.
func (k *call) await(r *Runner) {
	<-k.ctx.Done() // the worker cancels it after the handler has returned
	k.end(r, nil)
}

func (k *call) waitForStorage() (done func()) {
	began := now()
	k.waiting.Store(true)
	return func() {
		k.loading.Add(int64(now() - began))
		k.waiting.Store(false)
	}
}

// env is the world as a live handler sees it.
type env struct {
	call  *call
	round *round
}

func (e env) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	defer e.call.waitForStorage()()
	return e.round.state(id)
}

func (env) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

// vetMessages fails a decision that would put something in the outbox which
// NATS could never take.
func (r *Runner) vetMessages(in *engine.Input, decision *engine.Decision) {
	for _, m := range decision.Messages {
		if err := outgoing.Check(r.config.Namespace, r.outgoing(in.Stream, m), r.maxPayload); err != nil {
			for i, read := range decision.Reads {
				decision.Reads[i].After = read.Before
			}
			// Replay knows nothing of this server, so there is nothing to compare.
			decision.Events, decision.Messages, decision.Err, decision.Handled = nil, nil, err, false
			return
		}
	}
}

func (r *Runner) outgoing(from event.StreamID, m engine.Message) outgoing.Message {
	out := outgoing.Message{ID: m.ID, Topic: m.Topic, Key: from.String(), Headers: m.Headers, Body: m.Body, At: m.At, Cancel: m.Cancel}
	if m.Command != "" {
		out.Topic, out.Key = r.config.Namespace.CommandSubject(m.Stream.Aggregate, m.Command, m.Stream.ID), m.Stream.String()
	}
	if m.Timer != "" {
		out.Timer = fmt.Sprintf("%q %s", from, m.Timer)
	}
	return out
}
