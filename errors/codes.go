package errors

// A Class says whether trying again can help.
type Class string

// The two classes.
const (
	Retryable Class = "retryable"
	Permanent Class = "permanent"
)

// A Stage says how far a command got before it failed.
type Stage string

// The stages, in the order that a command passes them.
const (
	StageSyntax    Stage = "syntax"    // the body is not one JSON object within the limits
	StageSchema    Stage = "schema"    // the body does not fit the command's type
	StageSemantic  Stage = "semantic"  // the command is wrongly addressed, or its values make no sense
	StageExecution Stage = "execution" // the command is well formed, and running it failed
)

// A Code names a cause. Codes are stable: they appear in verdicts, dead
// letters, subjects and metrics.
type Code string

// Codes of a [RepositoryError].
const (
	CodeConcurrentWrite   Code = "concurrent_write"   // retryable: a stream is not at the expected version
	CodeNotFound          Code = "not_found"          // retryable: the aggregate does not exist yet
	CodeStorage           Code = "storage"            // either class: PostgreSQL failed
	CodeModel             Code = "model"              // a read model could not be written
	CodeUnreadableHistory Code = "unreadable_history" // stored events cannot be turned into state
	CodeEncoding          Code = "encoding"           // a value cannot be stored as JSON
	CodeInvalidIdentity   Code = "invalid_identity"   // a name or id breaks the rules for it
	CodeInvalidState      Code = "invalid_state"      // the operation is impossible in the current state
	CodeDuplicateInBatch  Code = "duplicate_in_batch" // one append names a stream twice
)

// Codes of a [LockError].
const (
	CodeLockBusy          Code = "lock_busy"           // retryable: someone else holds the lock
	CodeLockExpired       Code = "lock_expired"        // retryable: the lease has passed to another owner
	CodeLockAcquireFailed Code = "lock_acquire_failed" // retryable: the lease could not be taken
	CodeLockReleaseFailed Code = "lock_release_failed" // retryable: the lease could not be given up
	CodeLockPoisoned      Code = "lock_poisoned"       // the aggregate takes no commands until an operator acts
)

// CodeTransport is the code of every [TransportError], in either class.
const CodeTransport Code = "transport"

// Codes of a [HandlerError].
const (
	CodeTimeout         Code = "timeout"          // retryable: the handler ran out of time
	CodeUnavailable     Code = "unavailable"      // retryable: waits without spending an attempt
	CodeOther           Code = "other"            // retryable: any plain error
	CodeRejected        Code = "rejected"         // a business rule refused the command
	CodeUnauthorized    Code = "unauthorized"     // the sender may not do this
	CodeUnknownCommand  Code = "unknown_command"  // no handler has this name
	CodeMalformed       Code = "malformed"        // the body is not one JSON object
	CodeInvalid         Code = "invalid"          // a field or header is wrong
	CodeTooLarge        Code = "too_large"        // a stated limit is exceeded
	CodeIDConflict      Code = "id_conflict"      // the command id already names another command
	CodeVersionMismatch Code = "version_mismatch" // the aggregate is not at the version the sender expected
	CodePanic           Code = "panic"            // the handler panicked
	CodeCrashed         Code = "crashed"          // the handler keeps killing the process
)

func (c Code) class() Class {
	switch c {
	case CodeConcurrentWrite, CodeNotFound, CodeStorage, CodeTransport,
		CodeLockBusy, CodeLockExpired, CodeLockAcquireFailed, CodeLockReleaseFailed,
		CodeTimeout, CodeUnavailable, CodeOther:
		return Retryable
	default:
		return Permanent
	}
}

func (c Code) stage() Stage {
	switch c {
	case CodeMalformed, CodeTooLarge:
		return StageSyntax
	case CodeInvalid, CodeUnknownCommand, CodeInvalidIdentity, CodeIDConflict:
		return StageSemantic
	default:
		return StageExecution
	}
}
