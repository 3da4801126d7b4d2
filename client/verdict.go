package client

import (
	"encoding/json"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// An Outcome says what became of a command.
type Outcome string

// The outcomes. The service sends the first three.
const (
	Applied      Outcome = "applied"       // its events are committed, for good
	Rejected     Outcome = "rejected"      // a business rule refused it
	DeadLettered Outcome = "dead_lettered" // it failed, and waits for an operator
	Pending      Outcome = "pending"       // it is stored, and no verdict has come yet
)

// Errors for which the fate of a command is not known. Test with [errors.Is].
var (
	// ErrPending means that the command is stored and will get its verdict. Send
	// it again under the same id to learn which.
	ErrPending = errors.New("stored, but no verdict yet")

	// ErrUnconfirmed means that the command may or may not be stored. Send it
	// again under the same id.
	ErrUnconfirmed = errors.New("not confirmed by NATS")
)

// Errors for a command that was not sent. Test with [errors.Is].
var (
	// ErrClosed means that the client has been closed.
	ErrClosed = errors.New("the client is closed")

	// ErrSkipped means that SendAll or PublishAll held a command back, because it
	// would have overtaken an earlier one that could not be stored.
	ErrSkipped = errors.New("not sent, because an earlier command for its aggregate could not be stored")
)

// A Verdict is the service's answer to a command.
type Verdict struct {
	CommandID   string   `json:"command_id"`
	Outcome     Outcome  `json:"outcome"`
	Duplicate   bool     `json:"duplicate"` // the id was known, and this is the verdict on record
	Aggregate   string   `json:"aggregate"`
	AggregateID string   `json:"aggregate_id"`
	Version     int64    `json:"version"` // of the aggregate, after the command
	Events      []Event  `json:"events"`
	Error       *Failure `json:"error"`
}

// An Event is one that an applied command appended, to its own aggregate or another.
type Event struct {
	Aggregate   string          `json:"aggregate"`
	AggregateID string          `json:"aggregate_id"`
	Version     int64           `json:"version"`
	Type        string          `json:"type"`
	Data        json.RawMessage `json:"data,omitempty"` // left out if the verdict would not fit in a NATS message
}

// A Failure says why a command was not applied.
type Failure struct {
	_ [0]func()

	Code    errors.Code  `json:"code"`
	Class   errors.Class `json:"class"`
	Stage   errors.Stage `json:"stage"`
	Message string       `json:"message"`
}

// Err returns nil if the command was applied. Otherwise it returns the failure
// as the typed error that the service met, for [errors.CodeOf] and
// [errors.AsType]. A retryable class means that the attempts ran out: the same
// command id gets the same verdict until an operator redrives it.
func (v Verdict) Err() error {
	switch {
	case v.Outcome == Applied:
		return nil
	case v.Outcome == Pending:
		return errors.Transport(errors.Retryable, "", ErrPending)
	case v.Error == nil:
		return fmt.Errorf("command %q was not applied", v.CommandID)
	}
	return newerr.Of(errors.Detail{Code: v.Error.Code, Class: v.Error.Class, Stage: v.Error.Stage, Err: errors.New(v.Error.Message)})
}

func pending(id string, cause error) error {
	return errors.Transport(errors.Retryable, "", fmt.Errorf("command %s is %w: %w", id, ErrPending, cause))
}

func unconfirmed(id string, namespace wire.Namespace, cause error) error {
	if errors.Is(cause, jetstream.ErrNoStreamResponse) {
		cause = fmt.Errorf("%w (%s is missing or has no leader: check the namespace, and that the service has been migrated)", cause, namespace.CommandStream())
	}
	return errors.Transport(errors.Retryable, "", fmt.Errorf("command %s was %w: %w", id, ErrUnconfirmed, cause))
}
