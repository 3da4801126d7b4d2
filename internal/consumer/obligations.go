package consumer

import (
	"cmp"

	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/wire"
)

// obligationOf returns the open obligation that a command's message stands for, or nil.
// A message that only quotes an obligation's header is a command like any other.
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

// outOfTurn reports whether a step's obligation has overtaken an earlier one that is
// still open. A creating command may, if the scheduler has moved it past those that wait for it.
func (c *cursor) outOfTurn(s *step) bool {
	return s.obligation != nil && s.obligation.Previous > c.closed && !s.queued.Passed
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
