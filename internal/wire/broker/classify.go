package broker

import (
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
	return errors.Transport(errors.Retryable, op, err)
}

// IsRefusedLogin reports whether the server answered, and refused the credentials.
func IsRefusedLogin(err error) bool {
	return errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrAuthExpired) || errors.Is(err, nats.ErrAuthRevoked)
}
