package deadletter

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// Retried is the outcome of a [Trial] whose error is retryable.
const Retried Outcome = "retry"

// A NewCommand is a command that has not been sent.
type NewCommand struct {
	Stream  event.StreamID
	Name    string
	Body    []byte
	Headers map[string][]string // as a producer would send them, the command id among them
}

// A Trial is what a new command would come to now. Like a [Prediction], it leaves out what only a commit can show.
type Trial struct {
	Outcome  Outcome          `json:"outcome"`
	Events   []event.Record   `json:"events"`
	Messages []engine.Message `json:"messages,omitempty"`
	Error    *engine.Failure  `json:"error,omitempty"`
	Reason   string           `json:"reason,omitempty"` // for a Duplicate
}

// Try runs a command through its real handler, lookups included, and writes nothing.
// The error is not the command's: it means that there is no result.
func (s *Service) Try(ctx context.Context, c NewCommand) (Trial, error) {
	registry := s.config.Registry
	envelope := wire.ReadEnvelope(c.Headers, registry.AllowedHeaders())
	err := errors.Join(c.Stream.Validate(), wire.CheckName("command name", c.Name), envelope.IDProblem, envelope.Problem)
	switch {
	case err != nil:
		return Trial{}, errors.Invalid("%s", err.Error())
	case registry.IsEventHandler(c.Stream.Aggregate) || registry.Source(c.Stream.Aggregate) != nil:
		return Trial{}, errors.Invalid("%s takes its messages from Settle alone", c.Stream.Aggregate)
	}
	in := engine.Input{Stream: c.Stream, Command: c.Name, CommandID: envelope.CommandID, Body: c.Body, Headers: envelope.Carried}
	if in.CommandID == "" {
		in.CommandID = "dry-run-" + rand.Text()
	}
	verdict, err := s.verdictOf(ctx, journal.Key{Stream: in.Stream, CommandID: in.CommandID})
	switch {
	case err != nil:
		return Trial{}, err
	case verdict != nil && verdict.Matches(registry, in.Command, in.Body):
		return Trial{
			Outcome: Duplicate, Events: []event.Record{}, Error: verdict.Failure,
			Reason: fmt.Sprintf("This command id has the verdict %s, which stands. Sending it again changes nothing.", verdict.Outcome),
		}, nil
	case verdict != nil:
		return trialOf(failedWith(newerr.Handler(errors.CodeIDConflict, fmt.Errorf("command id %q was first used for another command or body", in.CommandID)))), nil
	}
	runner := s.newDryRunner()
	stop, err := runner.stop(ctx, in.Stream, math.MaxInt64)
	if err != nil || stop != 0 {
		return trialOf(failedWith(newerr.Lock(errors.CodeLockPoisoned, "", fmt.Errorf("the aggregate is stopped at dead letter %d", stop)))), err
	}
	result, err := runner.session.try(ctx, in)
	return trialOf(result), err
}

// verdictOf returns a command's latest verdict, or nil.
func (s *Service) verdictOf(ctx context.Context, key journal.Key) (*journal.Entry, error) {
	b := postgres.NewPinnedBatch()
	found := journal.QueueFind(b, s.schema, []journal.Key{key})
	err := s.send(ctx, "read the journal", b)
	for _, e := range slices.Backward(found[key]) {
		if e.Outcome != journal.Retry {
			return &e, err
		}
	}
	return nil, err
}

func trialOf(result dryRunResult) Trial {
	t := Trial{Outcome: DeadLettered, Events: append([]event.Record{}, result.Events...), Messages: result.Messages, Error: engine.FailureOf(result.Err)}
	switch {
	case result.Duplicate:
		t.Outcome = Duplicate
	case result.Err == nil:
		t.Outcome = Applied
	case t.Error.Code == errors.CodeRejected:
		t.Outcome = Rejected
	case t.Error.Class == errors.Retryable:
		t.Outcome = Retried
	}
	return t
}
