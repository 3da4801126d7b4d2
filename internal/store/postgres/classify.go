package postgres

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/puddle/v2"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// SQLSTATEs that get a code or a treatment of their own.
const (
	stateLeaseLost          = "SE001" // raised by the function fence
	stateLockTimeout        = "55P03"
	stateUniqueViolation    = "23505"
	stateSerialization      = "40001"
	stateDeadlock           = "40P01"
	stateDiskFull           = "53100"
	stateReadOnly           = "25006"
	stateUnknownStatement   = "26000"
	stateDuplicateStatement = "42P05"
)

// outageClasses are the classes of SQLSTATE that no command can cause: a lack of
// resources, and system errors such as a failing disk.
var outageClasses = []string{"53", "58"}

// transientClasses concern the session or the server, and not of the data: the
// connection, an object that is not
// ready, an operator's intervention, and internal errors. Poolers also use the
// last class for their own time-outs.
var transientClasses = []string{"08", "55", "57", "XX"}

// outageStates cannot be caused by the data of one command.
var outageStates = []string{
	"40003",                   // statement completion unknown
	"55006",                   // object in use
	"57P02", "57P03", "57P05", // crash, starting up, idle session ended
	"25006", "25P03", "25P04", // read-only after a failover, transaction timed out
	"42501", "42P01", "3F000", // a missing grant, table or schema
	stateUnknownStatement, stateDuplicateStatement, // a pooler that does not keep prepared statements
}

// Classify gives an error from pgx its code and class. It passes nil, and
// errors that are already typed, through unchanged.
func Classify(op string, err error) error {
	if err == nil || errors.CodeOf(err) != errors.CodeOther {
		return err
	}
	switch state := State(err); {
	case state == stateLeaseLost:
		return newerr.Lock(errors.CodeLockExpired, op, err)
	case state == stateLockTimeout:
		return newerr.Lock(errors.CodeLockBusy, op, err)
	case IsOutage(err), IsContention(err), interrupted(err):
		return newerr.Storage(errors.Retryable, op, explain(err))
	default:
		return newerr.Storage(errors.Permanent, op, err)
	}
}

// explain names the server and the cause, which the driver's own words seldom do.
func explain(err error) error {
	var cause string
	switch state := State(err); {
	case IsContention(err), errors.Is(err, context.Canceled):
		return err
	case IsDiskFull(err):
		cause = "PostgreSQL's disk is full"
	case IsReadOnly(err):
		cause = "PostgreSQL is read-only"
	case state == stateUnknownStatement, state == stateDuplicateStatement:
		cause = "the pooler before PostgreSQL does not keep prepared statements; connect with default_query_exec_mode=cache_describe"
	case state != "":
		cause = "PostgreSQL refuses"
	case errors.Is(err, context.DeadlineExceeded), pgconn.Timeout(err):
		cause = "PostgreSQL did not answer in time"
	default:
		cause = "no connection to PostgreSQL"
	}
	return fmt.Errorf("%s: %w", cause, err)
}

// IsOutage reports whether err shows the server to be unusable for anyone. A
// lost connection or a cancelled statement does not: one command can cause those.
func IsOutage(err error) bool {
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		return true
	}
	server, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return errors.Is(err, puddle.ErrClosedPool)
	}
	return slices.Contains(outageClasses, stateClass(server.Code)) || slices.Contains(outageStates, server.Code) ||
		server.Code == "0A000" && server.Routine == "RevalidateCachedQuery"
}

// IsFatal reports whether the server, or a pooler, ended the session with err.
func IsFatal(err error) bool {
	server, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains([]string{"FATAL", "PANIC"}, cmp.Or(server.SeverityUnlocalized, server.Severity))
}

// IsReadOnly reports whether the connection leads to a server that takes no
// writes, as a former primary does after a failover, or was given up for that reason.
func IsReadOnly(err error) bool {
	return State(err) == stateReadOnly || errors.Is(err, pgconn.ErrReadOnlyConnection)
}

// IsDiskFull reports whether the server had no room for a file.
func IsDiskFull(err error) bool { return State(err) == stateDiskFull }

// IsContention reports whether the server rolled back in favour of another transaction.
func IsContention(err error) bool {
	state := State(err)
	return state == stateSerialization || state == stateDeadlock
}

// IsDuplicateKey reports whether err is a violation of the named unique constraint.
func IsDuplicateKey(err error, constraint string) bool {
	server, ok := errors.AsType[*pgconn.PgError](err)
	return ok && server.Code == stateUniqueViolation && server.ConstraintName == constraint
}

// IsRefusedLogin reports whether the server answered, and refused the
// credentials or the database's name. Waiting does not cure that.
func IsRefusedLogin(err error) bool {
	state := State(err)
	return stateClass(state) == "28" || state == "3D000"
}

func interrupted(err error) bool {
	if state := State(err); state != "" {
		return slices.Contains(transientClasses, stateClass(state)) || IsFatal(err)
	}
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// State returns the SQLSTATE of err, or "" if it has none.
func State(err error) string {
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		return server.Code
	}
	return ""
}

func stateClass(state string) string { return state[:min(2, len(state))] }
