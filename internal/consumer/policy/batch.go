package policy

import (
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// MaxFailures is how often in a row a batch is tried as it is, after a kind of
// failure that may pass, before its commands are suspected.
const MaxFailures = 3

// A BatchFailure is a batch that failed as a whole.
type BatchFailure struct {
	Err      error
	Previous error // why the try before this one failed; nil if there was none
	Failures int   // how many tries in a row have failed, this one included
	Alone    bool  // the batch is a single command
	Outage   bool  // PostgreSQL takes no batch at all
}

// Contended reports whether err only means that another transaction came first.
func Contended(err error) bool {
	code := errors.CodeOf(err)
	return code == errors.CodeConcurrentWrite || code == errors.CodeLockBusy ||
		postgres.IsContention(err) || journal.IsAlreadyDecided(err)
}

// RuleOnBatch says what follows from a batch's failure. For a command that stands
// alone, Retry means that it waits without spending an attempt. DeadLetter means
// that the failure is the command's own, and goes to [Policy.Rule].
//
// A command is blamed only for a failure that repeats while PostgreSQL takes
// other work, and never for one with which the server ended the session.
func RuleOnBatch(f BatchFailure) Action {
	retryable := Contended(f.Err) || errors.IsRetryable(f.Err)
	repeated := f.Previous != nil && errors.CodeOf(f.Previous) == errors.CodeOf(f.Err) && postgres.State(f.Previous) == postgres.State(f.Err)
	switch {
	case f.Outage:
		return Pause
	case f.Failures < MaxFailures && (retryable || f.Alone && !repeated):
		return Reload
	case !f.Alone:
		return Split
	case Contended(f.Err), postgres.IsFatal(f.Err), !repeated:
		return Retry
	default:
		return DeadLetter
	}
}
