package pull

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	maxSilence = 2*heartbeat + heartbeat/2

	// After idleChecks checks with no change, a session compares its counts with the server's.
	idleChecks = 3
)

// An audit is the state of a session's comparisons with the server.
type audit struct {
	changes uint64 // the scheduler's count, at the latest check
	idle    int    // checks since that count changed
	agreed  bool
}

// Check returns an error if deliveries or acks may have been lost. It is meant
// to be called about once a second, with the scheduler's account of the session.
func (s *Session) Check(ctx context.Context, ours scheduler.SessionStatus) error {
	if !s.conn.IsConnected() || s.conn.Stats().Reconnects != s.reconnects {
		return errors.New("the connection to NATS was lost")
	}
	pulling := s.request.Load() != nil
	silence := time.Since(s.opened) - time.Duration(s.heardAt.Load())
	if pulling && silence > maxSilence {
		return fmt.Errorf("the server has been silent for %s", silence.Round(time.Second))
	}

	a := &s.audit
	if ours.Changes != a.changes || ours.Taken > 0 || !pulling {
		*a = audit{changes: ours.Changes}
		return nil
	}
	a.idle++
	if a.agreed || a.idle < idleChecks {
		return nil
	}
	theirs, err := s.consumer.Info(ctx)
	if err != nil {
		return broker.Classify("inspect the consumer", err)
	}
	// The first disagreement may be a message on its way, whose arrival restarts the count.
	a.agreed = theirs.NumAckPending == ours.Unacked && theirs.NumPending == 0
	if !a.agreed && a.idle > idleChecks {
		return fmt.Errorf("the server counts %d commands unacked and %d undelivered, and we hold %d", theirs.NumAckPending, theirs.NumPending, ours.Unacked)
	}
	return nil
}
