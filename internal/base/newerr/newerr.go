// Package newerr makes the typed errors that only Settle itself raises. Those
// that an application raises are in package errors.
package newerr

import (
	"fmt"

	"github.com/settle/settle/errors"
)

// Repository returns a RepositoryError in the class that its code has.
func Repository(code errors.Code, op string, cause error) error {
	return &errors.RepositoryError{Detail: complete(errors.Detail{Code: code, Op: op, Err: cause})}
}

// InvalidState returns the permanent error for something that cannot be done as things stand. The arguments are those of [fmt.Errorf].
func InvalidState(format string, args ...any) error {
	return Repository(errors.CodeInvalidState, "", fmt.Errorf(format, args...))
}

// Storage returns a RepositoryError with the code storage.
func Storage(class errors.Class, op string, cause error) error {
	return &errors.RepositoryError{Detail: complete(errors.Detail{Code: errors.CodeStorage, Class: class, Op: op, Err: cause})}
}

// Lock returns a LockError in the class that its code has.
func Lock(code errors.Code, op string, cause error) error {
	return &errors.LockError{Detail: complete(errors.Detail{Code: code, Op: op, Err: cause})}
}

// Handler returns a HandlerError in the class and stage that its code has.
func Handler(code errors.Code, cause error) error { return HandlerAt("", code, cause) }

// HandlerAt is [Handler] for a code that can arise at several stages.
func HandlerAt(stage errors.Stage, code errors.Code, cause error) error {
	return &errors.HandlerError{Detail: complete(errors.Detail{Code: code, Stage: stage, Err: cause})}
}

// Of returns d as the type of error that its code belongs to.
func Of(d errors.Detail) error {
	switch d.Code {
	case errors.CodeConcurrentWrite, errors.CodeNotFound, errors.CodeStorage, errors.CodeModel, errors.CodeUnreadableHistory,
		errors.CodeEncoding, errors.CodeInvalidIdentity, errors.CodeInvalidState, errors.CodeDuplicateInBatch:
		return &errors.RepositoryError{Detail: d}
	case errors.CodeLockBusy, errors.CodeLockExpired, errors.CodeLockAcquireFailed, errors.CodeLockReleaseFailed, errors.CodeLockPoisoned:
		return &errors.LockError{Detail: d}
	case errors.CodeTransport:
		return &errors.TransportError{Detail: d}
	default:
		return &errors.HandlerError{Detail: d}
	}
}

// complete gives d its code's class and stage, where it has none.
func complete(d errors.Detail) errors.Detail { return errors.Describe(&d) }
