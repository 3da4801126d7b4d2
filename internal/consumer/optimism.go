package consumer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// A batch's first try is optimistic. It assumes that commands which this replica has not seen
// are new, and that its states are current, and sends its transaction whole. The journal's
// primary key and the heads' versions refuse the commit if it was wrong. The batch then
// tries again with care: it reads the journal first, and locks the heads before it writes.

// carefulBatches is how many batches are careful from the start, after a sign that optimism
// would fail. So resends and conflicts waste one try in this many at most.
const carefulBatches = 32

// errNeedsJournal ends an optimistic try that cannot go on without the journal.
var errNeedsJournal = newerr.Storage(errors.Retryable, "", errors.New("the command may have a verdict already"))

// A caution knows where optimism is out of place. Goroutines share it.
type caution struct {
	left    atomic.Int64 // the batches that are still to be careful
	crashed sync.Map     // has each event.StreamID with a command that kills the process, whose resend must not run
}

// recallCrashes finds the aggregates on which earlier owners of a partition have died.
func (c *caution) recallCrashes(ctx context.Context, db *database) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	streams, err := journal.CrashedStreams(ctx, db.pool, db.schema)
	for _, stream := range streams {
		c.noteCrash(stream)
	}
	return err
}

func (c *caution) noteCrash(stream event.StreamID) { c.crashed.Store(stream, nil) }

func (c *caution) hasCrashed(stream event.StreamID) bool {
	_, found := c.crashed.Load(stream)
	return found
}

func (c *caution) raise() { c.left.Store(carefulBatches) }

// allowsOptimism is asked once for each batch.
func (c *caution) allowsOptimism() bool { return c.left.Add(-1) < 0 }

// mayAssumeNew reports whether the try can leave it to the commit to find a command in the journal.
func (b *batch) mayAssumeNew(c *command) bool {
	return b.optimistic && !c.seen && c.redrive == nil && c.needsDecision() && !b.caution.hasCrashed(c.key.Stream)
}

// needsCare reports whether an optimistic try's failure says nothing about its commands or
// the servers. That goes for any permanent one, since it may come from a resend or a stale state.
func needsCare(err error) bool {
	return err != nil && errors.CodeOf(err) != errors.CodeLockExpired && (errors.Is(err, errNeedsJournal) || !errors.IsRetryable(err))
}

// dropCallsBehindResend follows the discovery that a command which has run was a resend. The handlers behind it saw a
// state that never existed. A decision says what it read, and is checked. A call that hangs would say nothing.
func (c *cursor) dropCallsBehindResend() {
	for _, later := range c.commands[c.at+1 : c.to] {
		if later.call == nil {
			return // nor have those after it
		}
		if len(later.call.decision().Reads) == 0 {
			later.call.cancel()
			later.call = nil
		}
	}
}

// checkedByCommit reports whether each command that was assumed to be new gets a journal row, which collides with any earlier one.
func (r *round) checkedByCommit() bool {
	return !slices.ContainsFunc(r.steps, func(s *step) bool { return s.command.assumedNew && !s.recorded() })
}

// discouragesOptimism reports whether the round has met a resend, or a lookup, before which a command must be looked for anyway.
func (r *round) discouragesOptimism() bool {
	return slices.ContainsFunc(r.steps, func(s *step) bool { return s.kind == stepDuplicate || len(s.decision.Lookups) > 0 })
}

// confirmNew fails if the command was assumed to be new and is not. So a resend repeats no lookup.
func (e *env) confirmNew(ctx context.Context) error {
	if !e.assumedNew {
		return nil
	}
	defer e.leaveStorage(e.enterStorage())
	b := postgres.NewPinnedBatch()
	found := journal.QueueFind(b, e.replica.db.schema, []journal.Key{{Stream: e.input.Stream, CommandID: e.input.CommandID}})
	// Cancelling a query costs its connection, so the read outlasts a handler that times out on it.
	if err := e.replica.db.send(context.WithoutCancel(ctx), "read the journal", b); err != nil || len(found) > 0 {
		return errNeedsJournal // the careful try meets any failure again, and deals with it
	}
	e.assumedNew = false
	return nil
}
