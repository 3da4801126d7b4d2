package consumer

import (
	"cmp"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/wire"
)

// obligationOf returns the open obligation that a command's message stands for, or nil.
func (r *round) obligationOf(c *command) *obligation.Open {
	namespace, open := r.batch.Namespace, r.view.obligations[c.ref]
	if open == nil || open.Topic != namespace.Subject(namespace.ParseAddress(c.subject)) {
		return nil
	}
	return open
}

// restoreBody gives a command the body that was too large to send with it.
func (r *round) restoreBody(c *command, open *obligation.Open) {
	if open != nil && open.Withheld != nil {
		c.body, c.problem = open.Withheld, cmp.Or(c.problem, wire.CheckBodySize(open.Withheld, r.batch.MaxBody))
	}
}

// unowed reports whether a step's command is to a source, and no obligation or redrive vouches for it.
// It is then a repeat of one that has its verdict, or else a stray.
func (r *round) unowed(s *step) bool {
	c := s.command
	return s.obligation == nil && c.redrive == nil && !c.renamed && r.batch.Registry.Source(c.key.Stream.Aggregate) != nil
}

var errOrphan = errors.Unauthorized("its header %s names nothing that PostgreSQL owes, as after a restore: whatever is still owed is sent anew", wire.HeaderObligation)

// orphaned reports whether a step's command claims an obligation that is not open. Unless it has its
// verdict, it is from a history that the database has lost, and would run out of turn or without a cause.
func (s *step) orphaned() bool {
	c := s.command
	return c.ref.ID != 0 && s.obligation == nil && c.redrive == nil && !c.renamed
}

// outOfTurn reports whether a step's obligation has overtaken an earlier one that is still open.
// A creating command that the scheduler has moved to the front may pass those that do not create.
func (r *round) outOfTurn(c *cursor, s *step) bool {
	if s.obligation == nil || s.obligation.Previous <= c.closed {
		return false
	}
	return !s.queued.Passed || slices.ContainsFunc(s.obligation.Earlier, func(topic string) bool {
		address := r.batch.Namespace.ParseAddress(topic)
		return r.batch.Registry.Creates(address.Aggregate, address.Command)
	})
}

// collectObligation closes a step's obligation, or records why it waits.
func (w *writes) collectObligation(s *step) {
	switch {
	case s.obligation == nil:
	case s.kind == stepOutOfTurn:
		w.outOfTurn = true
	case s.acks():
		w.closed = append(w.closed, s.obligation.ID)
	case s.ruling.Action == policy.Retry:
		if failure := obligation.NewFailure(s.obligation.ID, s.entry.Failure.Message); failure.Reason != s.obligation.Reason {
			w.failures = append(w.failures, failure)
		}
	}
}
