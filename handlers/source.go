package handlers

import (
	"context"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// A Source turns the messages of a JetStream stream that is not Settle's into commands.
//
// Its function gets one message at a time, in the stream's order, and its errors mean
// what a handler's do: a retry, a wait or a dead letter. Later messages wait while one is
// retried, since any of them may be for the same aggregate. The function may run more
// than once for a message, in a dry run too, so it should only read and send. What it
// sends is queued once. [Middleware] does not wrap it.
type Source struct {
	part
	def *engine.SourceDef
}

// NewSource declares a source for the subjects of a stream that match a filter, such as
// "webhooks.payments.>". An empty filter matches all. The source starts with the messages
// that follow its first deployment. Its place is stored under its name.
func NewSource(name, stream, filter string, translate func(*SourceContext, SourceMessage) error) *Source {
	def := &engine.SourceDef{Name: name, Stream: stream, Filter: filter}
	if translate != nil {
		def.Translate = func(run *engine.Run, m engine.SourceMessage) error {
			return translate(&SourceContext{run.Context(), run}, SourceMessage{m.Subject, m.Body, m.Sequence, m.Time, run})
		}
	}
	return &Source{part: def, def: def}
}

// FromBeginning makes a new source start with the oldest message in the stream.
// It changes nothing for one that has taken a message before.
func (s *Source) FromBeginning() *Source {
	s.def.FromBeginning = true
	return s
}

// A SourceMessage is a message as its stream stored it.
type SourceMessage struct {
	Subject  string
	Body     []byte // any bytes
	Sequence uint64 // in the stream; a stream that is recreated uses its sequences again
	Time     time.Time

	run *engine.Run
}

// Header returns a header, named in any letter case. A source sees Content-Type, the
// standard attributes of a CloudEvent, such as ce-type, and what [Context.Header] does.
// Any other may be a credential, so it is not kept, and asking for it fails the message.
func (m SourceMessage) Header(name string) string { return m.run.SourceHeader(name) }

// A SourceContext is one attempt of a source at one message. As a
// [context.Context] it ends when the attempt's time is up. Its other methods are
// for the function's own goroutine, until the function returns.
type SourceContext struct {
	context.Context
	run *engine.Run
}

// Now returns the time at which the attempt began, in UTC.
func (c *SourceContext) Now() time.Time { return c.run.Time() }

// Send is [Context.Send]. The command is sent if the function returns nil.
func (c *SourceContext) Send(aggregate, command, id string, body any, options ...SendOption) {
	send(c.run, engine.Message{Stream: event.StreamID{Aggregate: aggregate, ID: id}, Command: command}, body, options)
}
