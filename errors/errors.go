// Package errors is Settle's error vocabulary. An error's [Class] decides what
// happens to the command that met it: a retryable error is tried again with
// backoff until its attempts run out, and a permanent one is dead-lettered at
// once.
//
// Handlers mostly need [Rejected], [Invalid], [Unauthorized] and [Unavailable].
// Any plain error counts as retryable, with the code [CodeOther].
//
// The class is set where an error is made, never read from its text, and
// survives wrapping with %w. [Describe] reads it back. The package forwards
// [New], [Is], [As], [AsType], [Join] and [Unwrap], so a file needs only this
// import.
package errors

import "errors"

// New is the standard library's [errors.New].
func New(text string) error { return errors.New(text) }

// Is is the standard library's [errors.Is].
func Is(err, target error) bool { return errors.Is(err, target) }

// As is the standard library's [errors.As].
func As(err error, target any) bool { return errors.As(err, target) }

// AsType is the standard library's [errors.AsType].
func AsType[E error](err error) (E, bool) { return errors.AsType[E](err) }

// Join is the standard library's [errors.Join].
func Join(errs ...error) error { return errors.Join(errs...) }

// Unwrap is the standard library's [errors.Unwrap].
func Unwrap(err error) error { return errors.Unwrap(err) }
