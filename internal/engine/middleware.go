package engine

import (
	"bytes"
	"context"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// watermillCorrelation is the metadata key of Watermill's correlation middleware.
const watermillCorrelation = "correlation_id"

type runKey struct{}

// RunOf returns the decision that a middleware's context belongs to, or nil.
func RunOf(ctx context.Context) *Run {
	run, _ := ctx.Value(runKey{}).(*Run)
	return run
}

// chain wraps the handler once for all commands, as a Watermill router would, so
// that middleware can keep state. The message's context says which run is meant.
func (m Middleware) chain() message.HandlerFunc {
	if len(m) == 0 {
		return nil
	}
	next := message.HandlerFunc(handleMessage)
	for _, wrap := range slices.Backward(m) {
		next = wrap(next)
	}
	return next
}

// handleThroughMiddleware shows middleware the command as a message, and the
// handler's messages as the ones produced, which it may change or drop.
func (run *Run) handleThroughMiddleware() error {
	ctx := run.ctx
	msg := message.NewMessage(run.in.CommandID, bytes.Clone(run.in.Body))
	maps.Copy(msg.Metadata, run.in.Headers)
	if id := run.in.Headers[wire.HeaderCorrelationID]; id != "" {
		msg.Metadata[watermillCorrelation] = id
	}
	msg.SetContext(context.WithValue(ctx, runKey{}, run))
	produced, err := run.registry.chain(msg)
	run.ctx = ctx
	if err != nil {
		return err
	}
	return run.adopt(produced)
}

func handleMessage(msg *message.Message) ([]*message.Message, error) {
	run := RunOf(msg.Context())
	if run == nil {
		return nil, newerr.InvalidState("middleware replaced the message's context with one that does not derive from it")
	}
	if run.out.mistake != nil {
		return nil, run.out.mistake
	}
	outer := run.ctx
	run.ctx = msg.Context()
	defer func() { run.ctx = outer }()
	if run.called {
		// The last call may have changed the maps and slices of its command.
		var err error
		run.value, err = run.command.check(run.in.Stream.Aggregate, run.in.Command, run.in.Body)
		if err != nil {
			return nil, err
		}
	}
	if !run.called && (len(run.out.messages) > 0 || len(run.out.appended) > 0 || len(run.out.holders) > 0) {
		return nil, run.fail(newerr.InvalidState("only a handler may send messages, append events or claim keys, not middleware"))
	}
	run.called = true
	if err := run.handle(); err != nil {
		// Middleware may swallow the error, so drop the failed call's partial output.
		run.out = output{mistake: run.out.mistake}
		return nil, err
	}
	var produced []*message.Message
	for _, m := range run.out.messages {
		if !m.Cancel {
			out := message.NewMessage(m.ID, m.Body)
			maps.Copy(out.Metadata, m.Headers)
			produced = append(produced, out)
		}
	}
	return produced, nil
}

// adopt updates the handler's messages with what middleware changed or dropped.
func (run *Run) adopt(produced []*message.Message) error {
	if len(produced) == 0 && len(run.out.messages) == 0 {
		return nil
	}
	byID := make(map[string]*message.Message, len(produced))
	for _, msg := range produced {
		byID[msg.UUID] = msg
	}
	var kept []Message
	for _, m := range run.out.messages {
		if msg := byID[m.ID]; msg != nil {
			delete(byID, m.ID)
			m.Body, m.Headers = msg.Payload, maps.Clone(msg.Metadata)
			maps.DeleteFunc(m.Headers, func(_, value string) bool { return value == "" })
			if err := run.registry.checkMessage(m); err != nil {
				return err
			}
		} else if !m.Cancel {
			continue
		}
		kept = append(kept, m)
	}
	if len(byID) > 0 {
		return newerr.InvalidState("middleware produced a message of its own, which has no topic; use Context.Publish in a handler")
	}
	run.out.messages = kept
	return nil
}
