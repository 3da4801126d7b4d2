package engine

import (
	"cmp"
	"fmt"
	"reflect"
	"runtime/debug"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// Limits on the stored form of an error.
const (
	maxMessageBytes = 2 << 10
	maxCauseBytes   = 512
	maxChain        = 16
	maxStackBytes   = 8 << 10

	// maxCauses ends the walk over an error that is its own cause.
	maxCauses = 10_000
)

// FailureOf gives any error its stored form: bounded, and safe to print. It
// returns nil for nil.
func FailureOf(err error) *Failure {
	if err == nil {
		return nil
	}
	err = readable(err)
	d := errors.Describe(err)
	f := &Failure{Code: d.Code, Class: d.Class, Stage: d.Stage, RetryAfter: d.RetryAfter, Message: wire.Printable(err.Error(), maxMessageBytes)}
	walk(err, new(maxCauses), func(link error) {
		causes := []string{fmt.Sprintf("%T: %s", link, wire.Printable(link.Error(), maxCauseBytes))}
		switch link := link.(type) { //nolint:errorlint // walk has done the unwrapping.
		case *panicError:
			f.Stack = cmp.Or(f.Stack, link.printableStack())
		case *storedError:
			causes, f.Stack = link.failure.Chain, cmp.Or(f.Stack, link.failure.Stack)
		}
		f.Chain = append(f.Chain, causes[:min(len(causes), maxChain-len(f.Chain))]...)
	})
	return f
}

// Err turns f back into an error with its code, class, stage and text. It
// returns nil for nil.
func (f *Failure) Err() error {
	if f == nil {
		return nil
	}
	return newerr.Of(errors.Detail{Code: f.Code, Class: f.Class, Stage: f.Stage, RetryAfter: f.RetryAfter, Err: &storedError{*f}})
}

type storedError struct{ failure Failure }

func (e *storedError) Error() string { return e.failure.Message }

// readable returns err if it has a text and all its causes can be read. Otherwise
// it returns a substitute of the same class, which says what is wrong with err.
func readable(err error) (safe error) {
	var detail errors.Detail
	substitute := func(format string, args ...any) error {
		detail.Op, detail.Err = "", fmt.Errorf(format, args...)
		detail.Code, detail.Class = cmp.Or(detail.Code, errors.CodeOther), cmp.Or(detail.Class, errors.Retryable)
		return newerr.Of(detail)
	}
	if isNilPointer(err) {
		return substitute("a nil %T was returned as an error; return a plain nil for success", err)
	}
	text := fmt.Sprintf("an error of type %T", err)
	defer func() {
		if recover() != nil {
			safe = substitute("%s (reading it or its cause panics)", text)
		}
	}()
	// Describe and Error would follow a cycle for ever, so look for one first.
	budget := maxCauses
	walk(err, &budget, func(error) {})
	if budget < 0 {
		return substitute("%s has more than %d causes, or is its own cause", text, maxCauses)
	}
	detail = errors.Describe(err)
	text = err.Error()
	if strings.TrimSpace(text) == "" {
		return substitute("an error of type %T with no text", err)
	}
	walk(err, new(maxCauses), func(link error) { _, _ = link.Error(), errors.Unwrap(link) })
	return err
}

// walk visits err and its causes, outermost first. Each visit lowers budget by
// one, and the walk stops when budget is negative.
func walk(err error, budget *int, visit func(error)) {
	if err == nil {
		return
	}
	*budget--
	if *budget < 0 {
		return
	}
	visit(err)
	if isNilPointer(err) {
		return
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			walk(part, budget, visit)
		}
		return
	}
	walk(errors.Unwrap(err), budget, visit)
}

func isNilPointer(x any) bool {
	v := reflect.ValueOf(x)
	return v.Kind() == reflect.Pointer && v.IsNil()
}

// A panicError keeps a panic's text and not its value. The value's methods might
// panic too, and a retryable error as the value must not make the panic retryable.
type panicError struct {
	text  string
	stack []byte
}

func (p *panicError) Error() string { return "panic: " + p.text }

func (p *panicError) printableStack() string {
	lines := strings.Split(strings.ReplaceAll(string(p.stack), "\t", "    "), "\n")
	for i, line := range lines {
		lines[i] = wire.Printable(line, maxCauseBytes)
	}
	return strings.Join(lines, "\n")
}

// catch, when deferred, turns a panic in the application's code into an error.
func catch(err *error, code errors.Code) {
	if value := recover(); value != nil {
		stack := debug.Stack()
		cause := &panicError{text: fmt.Sprint(value), stack: stack[:min(len(stack), maxStackBytes)]}
		*err = newerr.Of(errors.Detail{Code: code, Class: errors.Permanent, Stage: errors.StageExecution, Err: cause})
	}
}
