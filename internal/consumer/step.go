package consumer

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/obligation"
)

type stepKind uint8

const (
	stepDecide    stepKind = iota // the command is run, and the policy rules on it
	stepDuplicate                 // it has a verdict already
	stepConflict                  // its id names another command, or it is a stray to a reaction
	stepOrphan                    // it names an obligation that has neither a row nor a verdict
	stepEarly                     // its next attempt is not due
	stepForward                   // it belongs on another subject
	stepOutOfTurn                 // it is an obligation that has overtaken another, so it is dropped, and the relay sends it again
	stepVoid                      // it is a redrive that has already run, or is addressed to a read model
)

// A step is what a round makes of one command. Nothing follows from it until
// the round is committed.
type step struct {
	kind    stepKind
	lane    *lane
	queued  queued
	command *command

	obligation *obligation.Open // nil unless the command is one
	lastN      int              // the N of the command's latest journal entry, or 0

	// entry is the new decision, the verdict of a duplicate, or the latest
	// attempt of a command that is early.
	entry    journal.Entry
	decision *engine.Decision // undecided unless kind is stepDecide; not to be changed
	ruling   policy.Ruling
}

var undecided engine.Decision

// acks reports whether the step ends with an ack.
func (s *step) acks() bool {
	return s.kind != stepConflict && s.kind != stepOrphan && s.kind != stepEarly && s.ruling.Action != policy.Retry
}

// recorded reports whether the step adds its entry to the journal.
func (s *step) recorded() bool { return s.kind == stepDecide && s.ruling.Outcome != "" }

// recall says what the journal makes of a command. For a command that is to be
// decided, the step's entry is its previous attempt, if it has had one.
func recall(registry *engine.Registry, c *command, history []journal.Entry) *step {
	s := &step{command: c, decision: &undecided}
	if len(history) == 0 {
		return s
	}
	same := func(e journal.Entry) bool { return c.renamed || e.Matches(registry, c.name, c.body) }
	var verdict *journal.Entry
	for i := range history {
		if e := &history[i]; e.Outcome != journal.Retry {
			verdict = e
			if c.redrive != nil && e.Redrive == c.redrive.Token {
				s.kind = stepVoid
				return s
			}
		}
	}
	// A redrive may differ from what failed, and may overrule any verdict but "applied".
	final := verdict != nil && (c.redrive == nil || verdict.Outcome == journal.Applied)
	switch last := history[len(history)-1]; {
	case c.redrive == nil && !slices.ContainsFunc(history, same), c.redrive != nil && final && !same(*verdict):
		s.kind = stepConflict
	case final:
		s.kind, s.entry = stepDuplicate, *verdict
	case last.Outcome == journal.Retry && last.Redrive == c.redriveToken():
		s.entry = last
	}
	return s
}

// waitAfter returns the wait that is left after an entry with the outcome Retry.
func waitAfter(e *journal.Entry) scheduler.Wait {
	notFound := e.Failure != nil && e.Failure.Code == errors.CodeNotFound
	delay := time.Until(e.DueAt)
	if !e.DueAt.Before(e.Time) { // otherwise Time is from a test's clock, which is ahead
		delay = min(delay, e.DueAt.Sub(e.Time)) // the clock that set DueAt may be another machine's
	}
	return scheduler.Wait{
		Delay:    max(delay, 0),
		NotFound: notFound,
		Missing:  notFound && e.Version == 0 && len(e.Others) == 0,
	}
}

// jitter returns a value for [policy.Attempt.Jitter].
func jitter() float64 { return 2*rand.Float64() - 1 }
