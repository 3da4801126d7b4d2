package errors

import (
	"fmt"
	"time"
)

// Detail is what the four error types have in common.
type Detail struct { //nolint:errname // Detail is embedded in errors, and is not returned by itself.
	_ struct{}

	Code  Code
	Class Class
	Stage Stage
	Op    string // what was being done, such as "append events"; may be empty
	Err   error  // the cause; may be nil

	// RetryAfter is how long an unavailable error asks to wait. If it is 0, the usual backoff applies.
	RetryAfter time.Duration
}

// Error gives the operation and the cause, or the code if there is no cause.
func (d *Detail) Error() string {
	text := string(d.Code)
	if d.Err != nil {
		text = d.Err.Error()
	}
	if d.Op == "" {
		return text
	}
	return d.Op + ": " + text
}

// Unwrap returns the cause.
func (d *Detail) Unwrap() error { return d.Err }

func (d *Detail) detail() Detail { return *d }

func detailFor(code Code, op string, err error) Detail {
	return Detail{Code: code, Class: code.class(), Stage: code.stage(), Op: op, Err: err}
}

// A RepositoryError is a failure to load or store aggregates.
type RepositoryError struct{ Detail }

// A LockError is a failure to get or keep a lease or an aggregate.
type LockError struct{ Detail }

// A TransportError is a failure of the message broker.
type TransportError struct{ Detail }

// A HandlerError is a failure of a command or its handler.
type HandlerError struct{ Detail }

// Transport returns a [TransportError]. A relay's publisher returns a permanent
// one for a message that its broker will never take.
func Transport(class Class, op string, cause error) error {
	d := detailFor(CodeTransport, op, cause)
	d.Class = class
	return &TransportError{d}
}

// Rejected refuses a command for a business reason, such as short funds. It is
// permanent. The arguments are those of [fmt.Errorf], %w included.
func Rejected(format string, args ...any) error {
	return &HandlerError{detailFor(CodeRejected, "", fmt.Errorf(format, args...))}
}

// Invalid refuses a command whose values could never be right. It is permanent.
func Invalid(format string, args ...any) error {
	return &HandlerError{detailFor(CodeInvalid, "", fmt.Errorf(format, args...))}
}

// Unauthorized refuses a command that its sender may not give. It is permanent.
func Unauthorized(format string, args ...any) error {
	return &HandlerError{detailFor(CodeUnauthorized, "", fmt.Errorf(format, args...))}
}

// Unavailable asks to wait for something that the handler depends on. The
// command is tried again with backoff, for as long as it takes, and spends no
// attempt. Later commands of the same aggregate wait behind it.
func Unavailable(format string, args ...any) error {
	return &HandlerError{detailFor(CodeUnavailable, "", fmt.Errorf(format, args...))}
}

// RetryAfter is [Unavailable] for a service that has said how long to wait, as
// with HTTP's Retry-After. A delay over 24 hours counts as 24 hours, and one of
// zero or less as not given.
func RetryAfter(delay time.Duration, format string, args ...any) error {
	d := detailFor(CodeUnavailable, "", fmt.Errorf(format, args...))
	d.RetryAfter = max(delay, 0)
	return &HandlerError{d}
}
