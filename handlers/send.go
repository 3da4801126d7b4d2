package handlers

import (
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A Sender is a context that can send commands, such as a [*Context] or a [*ReactionContext].
type Sender interface {
	Send(aggregate, command, id string, body any, options ...SendOption)
}

// Send is [Context.Send] for this command, so a wrong name or body does not compile.
func (c *CommandType[C]) Send(ctx Sender, id string, body C, options ...SendOption) {
	ctx.Send(c.aggregate, c.def.Name, id, body, options...)
}

// Send sends a follow-up command to an aggregate of this application, if and when
// the decision commits. The body is a value to encode as JSON, bytes to take as
// they are, or nil for {}.
//
// The follow-up has a stable id, so it takes effect once, and it carries this
// command's correlation id and trace. One that could never be handled, such as
// with an unknown name or a body that does not fit, fails this command instead.
func (c *Context) Send(aggregate, command, id string, body any, options ...SendOption) {
	send(c.run, engine.Message{Stream: event.StreamID{Aggregate: aggregate, ID: id}, Command: command}, body, options)
}

// Publish is [Context.Send] for a message to any other topic. It is delivered at
// least once, so it waits in the outbox until a stream takes the topic.
func (c *Context) Publish(topic string, body any, options ...SendOption) {
	send(c.run, engine.Message{Topic: topic}, body, options)
}

// Cancel withdraws the message that this aggregate scheduled under a [Timer]. A
// message that is already due cannot be withdrawn, so the handler of a timeout
// must check that the timeout still applies.
func (c *Context) Cancel(timer string) { c.run.Cancel(timer) }

func send(run *engine.Run, m engine.Message, body any, options []SendOption) {
	for _, option := range options {
		option.apply(&m, run.Time())
	}
	run.Send(m, body)
}

// A SendOption changes a message of [Context.Send] or [Context.Publish].
type SendOption struct {
	apply func(m *engine.Message, now time.Time)
}

// At holds a message back until a time. The schedule survives restarts.
func At(t time.Time) SendOption {
	return SendOption{func(m *engine.Message, _ time.Time) { m.At = t }}
}

// After is [At] for a time counted from [Context.Now].
func After(d time.Duration) SendOption {
	return SendOption{func(m *engine.Message, now time.Time) { m.At = now.Add(d) }}
}

// Timer names a scheduled message, so that [Context.Cancel] can withdraw it. The
// name belongs to the deciding aggregate; using it again replaces the message.
func Timer(name string) SendOption {
	return SendOption{func(m *engine.Message, _ time.Time) { m.Timer = name }}
}

// WithHeader sets a header of a message.
func WithHeader(name, value string) SendOption {
	return SendOption{func(m *engine.Message, _ time.Time) {
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		m.Headers[name] = value
	}}
}
