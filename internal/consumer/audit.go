package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// An audit is the state of a session's comparisons with the server.
type audit struct {
	changes uint64 // the ledger's, at the latest check
	idle    int    // checks since it changed
	agreed  bool
}

// check returns an error if deliveries or acks may have been lost.
func (s *session) check(ctx context.Context, a *audit) error {
	conn := s.runner.config.NATS
	if !conn.IsConnected() || conn.Stats().Reconnects != s.reconnects {
		return errors.New("the connection to NATS was lost")
	}
	pulling := s.pull.Load() != nil
	if silence := time.Duration(now() - instant(s.heard.Load())); pulling && silence > maxSilence {
		return fmt.Errorf("the server has been silent for %s", silence.Round(time.Second))
	}

	ours := s.runner.scheduler.ledgerOf(s)
	if ours.changes != a.changes || ours.batches > 0 || !pulling {
		*a = audit{changes: ours.changes}
		return nil
	}
	if a.idle++; a.agreed || a.idle < idleChecks {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	theirs, err := s.consumer.Info(ctx)
	if err != nil {
		return broker.Classify("inspect the consumer", err)
	}
	// One disagreement may be a message on its way, which ends the idleness.
	a.agreed = theirs.NumAckPending == ours.unacked && theirs.NumPending == 0
	if !a.agreed && a.idle > idleChecks {
		return fmt.Errorf("the server counts %d commands unacked and %d undelivered, and we hold %d", theirs.NumAckPending, theirs.NumPending, ours.unacked)
	}
	return nil
}
