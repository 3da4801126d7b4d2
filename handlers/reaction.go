package handlers

import (
	"cmp"
	"context"
	"reflect"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A Reaction acts on committed events: it charges a card, sends an e-mail, or
// tells another aggregate. It gets each aggregate's events in order, and its
// errors mean what a handler's do: a retry, a wait or a dead letter.
//
// It runs at least once for each event, so a call to the outside world should
// carry [ReactionContext.IdempotencyKey]. Its messages are queued only once.
// Replay, dry runs and rebuilds never run it, and [Middleware] does not wrap it.
type Reaction struct {
	part
	def *engine.SubscriberDef
}

// NewReaction declares a reaction, which starts with the events that follow its
// first deployment. Its progress is stored under its name, so a new name is a new reaction.
func NewReaction(name string) *Reaction {
	def := &engine.SubscriberDef{Name: name, Kind: engine.Reaction, FromNow: true}
	return &Reaction{part: def, def: def}
}

// FromBeginning makes a new reaction start with the oldest event in PostgreSQL.
// It changes nothing for one that has been deployed before.
func (r *Reaction) FromBeginning() *Reaction {
	r.def.FromNow = false
	return r
}

// StopAtDeadLetter keeps an aggregate's later events from overtaking one that is
// dead-lettered. They become dead letters too, to be redriven in order.
func (r *Reaction) StopAtDeadLetter() *Reaction {
	r.def.StopsAtDeadLetter = true
	return r
}

// Concurrency limits how many calls of the reaction each replica makes at once.
// The default is 32.
func (r *Reaction) Concurrency(calls int) *Reaction {
	r.def.Concurrency = cmp.Or(calls, -1) // 0 would mean the default, and is a mistake here
	return r
}

// Rate limits the calls of the reaction in the whole service, retries included,
// as in Rate(100, time.Second). Calls are spread evenly over the time, and each
// replica makes the share of them that it has of the partitions.
func (r *Reaction) Rate(calls int, per time.Duration) *Reaction {
	r.def.Rate, r.def.RatePer = cmp.Or(calls, -1), per // 0 would mean no limit, and is a mistake here
	return r
}

// React says what a reaction does about events of type E.
func React[E any](r *Reaction, react func(*ReactionContext, event.Of[E]) error) {
	def := engine.HandlerDef{Type: reflect.TypeFor[E]()}
	if react != nil {
		def.React = func(run *engine.Run, e *event.Record, data any) error {
			return react(&ReactionContext{run.Context(), run}, engine.Typed[E](e, data))
		}
	}
	r.def.Handlers = append(r.def.Handlers, def)
}

// A ReactionContext is one attempt of a reaction at one event. As a
// [context.Context] it ends when the attempt's time is up. Its other methods are
// for the reaction's own goroutine, until the reaction returns.
type ReactionContext struct {
	context.Context
	run *engine.Run
}

// IdempotencyKey returns a UUID that is the same for every attempt and redrive of
// this reaction at this event, and differs for any other.
func (c *ReactionContext) IdempotencyKey() string { return c.run.IdempotencyKey().String() }

// Now returns the time at which the attempt began, in UTC.
func (c *ReactionContext) Now() time.Time { return c.run.Time() }

// Send is [Context.Send]. The command is sent if the reaction returns nil, and has
// the event's id as its causation id.
func (c *ReactionContext) Send(aggregate, command, id string, body any, options ...SendOption) {
	send(c.run, engine.Message{Stream: event.StreamID{Aggregate: aggregate, ID: id}, Command: command}, body, options)
}

// Publish is [ReactionContext.Send] for a message to any other topic.
func (c *ReactionContext) Publish(topic string, body any, options ...SendOption) {
	send(c.run, engine.Message{Topic: topic}, body, options)
}

// Cancel withdraws the message that this reaction scheduled under a [Timer], for
// an event of the same aggregate.
func (c *ReactionContext) Cancel(timer string) { c.run.Cancel(timer) }
