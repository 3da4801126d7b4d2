package handlers

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/internal/engine"
)

// Middleware wraps every handler in Watermill middleware, the first outermost. It
// runs after the body is checked and before any state is read, also in dry runs
// and replay.
//
// The message has the command's id as its UUID, a copy of its body as payload,
// and the headers that handlers may see as metadata, with Settle-Correlation-Id
// also under Watermill's key. Changing those does not change the command; pass
// values to the handler in the message's context. The produced messages are those
// of [Context.Send] and [Context.Publish], which middleware may change or drop.
func Middleware(middleware ...message.HandlerMiddleware) Part { return engine.Middleware(middleware) }

// ContextOf gives middleware the [Context] of the command that msg stands for, to
// see where it is addressed or to make a recorded [Lookup]. It returns nil for any
// other message.
func ContextOf(msg *message.Message) *Context {
	if run := engine.RunOf(msg.Context()); run != nil {
		return &Context{run}
	}
	return nil
}

// AllowHeaders lets handlers and middleware see these headers, beside
// Settle-Correlation-Id, Settle-Causation-Id, Settle-Expected-Version and
// traceparent. They are stored with each decision, so they should hold no secrets.
func AllowHeaders(names ...string) Part { return engine.Headers(names) }
