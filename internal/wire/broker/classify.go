package broker

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
)

// JetStream's codes for a message that it will never take.
var neverTaken = []jetstream.ErrorCode{
	10054, // larger than the stream's maximum message size
	10097, // header block larger than 64 KiB
}

// Classify gives an error from nats.go its class: permanent if the broker will
// never take the message, and otherwise retryable. It passes nil, and errors
// that are already typed, through unchanged.
func Classify(op string, err error) error {
	if err == nil || errors.CodeOf(err) != errors.CodeOther {
		return err
	}
	api, ok := errors.AsType[*jetstream.APIError](err)
	if ok && slices.Contains(neverTaken, api.ErrorCode) ||
		errors.Is(err, nats.ErrMaxPayload) || errors.Is(err, nats.ErrBadSubject) || errors.Is(err, nats.ErrBadHeaderMsg) {
		return errors.Transport(errors.Permanent, op, err)
	}
	return errors.Transport(errors.Retryable, op, explain(err))
}

// explain names the server and the cause, where the client library's own words do not.
func explain(err error) error {
	var cause string
	switch {
	case errors.Is(err, nats.ErrReconnectBufExceeded), errors.Is(err, nats.ErrDisconnected), errors.Is(err, nats.ErrConnectionReconnecting):
		cause = "not connected to NATS"
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, nats.ErrTimeout):
		cause = "NATS did not answer in time"
	case diskFailureIn(err) != "":
		cause = "NATS cannot write to its disk"
	case codeOf(err) == codeAccountFull:
		cause = "the NATS account is full"
	case codeOf(err) == codeServerFull:
		cause = "NATS has used up its max_file_store"
	default:
		return err
	}
	return fmt.Errorf("%s: %w", cause, err)
}

// IsRefusedLogin reports whether the server answered, and refused the credentials.
func IsRefusedLogin(err error) bool {
	return errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrAuthExpired) || errors.Is(err, nats.ErrAuthRevoked)
}

// IsOutOfSequence reports whether a stream has refused a message for its expected last sequence.
func IsOutOfSequence(err error) bool {
	code := codeOf(err)
	return code == jetstream.JSErrCodeStreamWrongLastSequence || code == jetstream.JSErrCodeStreamWrongLastSequenceConstant
}
