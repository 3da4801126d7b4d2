package server

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/errors"
)

// withoutPayloads returns a logger that passes every attribute that is an error
// through [loggable]. Code that logs an error therefore passes the error itself,
// and never its text.
func withoutPayloads(logger *slog.Logger) *slog.Logger {
	return slog.New(redactor{logger.Handler()})
}

type redactor struct{ slog.Handler }

func (r redactor) Handle(ctx context.Context, record slog.Record) error {
	redacted := slog.NewRecord(record.Time, record.Level, record.Message, record.PC)
	for attr := range record.Attrs {
		redacted.AddAttrs(redact(attr))
	}
	return r.Handler.Handle(ctx, redacted)
}

func (r redactor) WithAttrs(attrs []slog.Attr) slog.Handler {
	for i := range attrs {
		attrs[i] = redact(attrs[i])
	}
	return redactor{r.Handler.WithAttrs(attrs)}
}

func (r redactor) WithGroup(name string) slog.Handler { return redactor{r.Handler.WithGroup(name)} }

func redact(attr slog.Attr) slog.Attr {
	if err, ok := attr.Value.Any().(error); ok {
		return slog.Any(attr.Key, loggable(err))
	}
	return attr
}

// serverStates are the SQLSTATEs, and classes of them, whose messages describe
// the server, the session or a lock. Any other message may quote a value.
var serverStates = []string{"08", "25", "28", "3D", "3F", "40", "42501", "42P01", "53", "55", "57", "58", "SE001"}

// loggable returns err if its text cannot quote a command, an event or a row.
// Otherwise it returns an error that has only the operation, the code and the
// names of the database objects involved.
func loggable(err error) error {
	detail := errors.Describe(err)
	summary := strings.TrimPrefix(detail.Op+": "+string(detail.Code), ": ")
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		_, connecting := errors.AsType[*pgconn.ConnectError](err)
		if connecting || slices.ContainsFunc(serverStates, func(state string) bool { return strings.HasPrefix(server.Code, state) }) {
			return err
		}
		summary = strings.Join(strings.Fields(fmt.Sprintln(summary+": SQLSTATE", server.Code, server.TableName, server.ColumnName, server.ConstraintName)), " ")
	} else if writtenBySettle(err, detail) {
		return err
	}
	return errors.New(summary + " (the message is left out, since it may quote data)")
}

// writtenBySettle reports whether the text of an error comes from Settle or from
// a connection. A handler's text has a handler's code or the code model, and pgx
// quotes a value that it cannot encode in a permanent storage error.
func writtenBySettle(err error, detail errors.Detail) bool {
	if _, ok := errors.AsType[*errors.HandlerError](err); ok {
		return false
	}
	_, lock := errors.AsType[*errors.LockError](err)
	return lock || detail.Code == errors.CodeStorage && detail.Class == errors.Retryable ||
		slices.Contains([]errors.Code{errors.CodeOther, errors.CodeTransport, errors.CodeConcurrentWrite, errors.CodeInvalidState}, detail.Code)
}
