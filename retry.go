package settle

import (
	"time"

	"github.com/settle/settle/internal/server/service"
)

// A RetryFunc decides what follows a retryable failure of a command: another
// attempt after a delay, or a dead letter. The limit on attempts holds whatever
// it answers. It must be safe for concurrent use.
type RetryFunc func(FailedAttempt) (delay time.Duration, retry bool)

// A FailedAttempt is what a [RetryFunc] is asked about.
type FailedAttempt struct {
	_ [0]func()

	Err    error
	Number int           // of the attempt, from 1
	Delay  time.Duration // that Settle would choose
}

func (f RetryFunc) forService() service.Retry {
	if f == nil {
		return nil
	}
	return func(err error, attempt int, proposed time.Duration) (time.Duration, bool) {
		return f(FailedAttempt{Err: err, Number: attempt, Delay: proposed})
	}
}
