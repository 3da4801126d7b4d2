package consumer

import (
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
)

type stepKind uint8

const (
	stepDecide    stepKind = iota // the command is tried, and the policy rules on it
	stepDuplicate                 // it has a verdict already
	stepConflict                  // its id names another command
	stepEarly                     // its next attempt is not due
	stepForward                   // it belongs on another subject
	stepVoid                      // it is a redrive that has already run, or a delivery that a rebuild has covered
)

// A step is what a round makes of one command. Nothing follows from it until
// the round is committed.
type step struct {
	kind    stepKind
	run     *run
	ticket  ticket
	command *command

	// entry is the new decision, the verdict of a duplicate, or the latest
	// attempt of a command that is early.
	entry  journal.Entry
	call   *call
	ruling ruling
}

// settles reports whether the step ends with an ack.
func (s *step) settles() bool {
	return s.kind != stepConflict && s.kind != stepEarly && s.ruling.action != retry
}

// recorded reports whether the step adds its entry to the journal.
func (s *step) recorded() bool { return s.kind == stepDecide && s.ruling.outcome != "" }

// recall says what the journal makes of a command. For one that is to be
// decided, the entry is its previous attempt, if it has had one.
func (r *Runner) recall(c *command, history []journal.Entry) *step {
	s := &step{}
	if len(history) == 0 {
		return s
	}
	same := func(e journal.Entry) bool { return c.renamed || e.Matches(r.registry, c.name, c.body) }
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
	// A redrive may differ from what failed, and may overrule any verdict but one.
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

// play takes the step for one command, and reports whether its lane may go on.
func (d *round) play(t *turn, at int) bool {
	// Once the round is sealed, another batch may be changing the command.
	var c command
	if !d.unlessSealed(func() { c, t.begun = *t.commands[at], t.begun+1 }) {
		return false
	}
	history := d.journal[c.key]
	if added := t.added[c.key]; added != nil {
		history = append(slices.Clip(history), *added)
	}
	s := d.runner.recall(&c, history)
	switch {
	case c.void, c.redrive == nil && d.deliveries.Overtaken(c.key):
		s.kind = stepVoid
	case c.forward != nil:
		s.kind = stepForward
	case s.kind == stepDecide && d.early(&s.entry):
		s.kind = stepEarly
	}
	d.unlessSealed(func() { s.run, s.ticket, s.command = t.run, t.tickets[at], t.commands[at] })
	if s.kind != stepDecide {
		taken, _ := d.take(t, s)
		return taken && s.settles()
	}

	n := 1
	if len(history) > 0 {
		n = history[len(history)-1].N + 1
	}
	if !d.attempt(t, s, &c, n) || !s.settles() {
		return false
	}
	if c.redrive != nil && (t.added[c.key] != nil || d.runner.registry.StopsAtDeadLetter(c.key.Stream.Aggregate)) {
		return false // its history, or what still stops the aggregate, must be read again
	}
	if at+1 < t.to {
		if t.added == nil {
			t.added = make(map[journal.Key]*journal.Entry, t.to-at)
		}
		t.added[c.key] = &s.entry
	}
	if s.ruling.outcome == journal.DeadLettered && d.runner.registry.StopsAtDeadLetter(c.key.Stream.Aggregate) {
		t.halted = true
	}
	return true
}

// early reports whether the attempt after previous is not yet due. A command
// that waits for its aggregate is due as soon as that exists.
func (d *round) early(previous *journal.Entry) bool {
	if previous.Outcome != journal.Retry || !time.Now().Before(previous.DueAt) {
		return false
	}
	if !holdAfter(previous).missing {
		return true
	}
	state, err := d.state(previous.Stream)
	return err == nil && state.Version == 0
}

// holdAfter returns the wait that is left after an entry with the outcome Retry.
func holdAfter(e *journal.Entry) hold {
	notFound := e.Failure != nil && e.Failure.Code == errors.CodeNotFound
	return hold{
		// The clock that set DueAt may be another machine's.
		delay:    max(min(time.Until(e.DueAt), e.DueAt.Sub(e.Time)), 0),
		notFound: notFound,
		missing:  notFound && e.Version == 0 && len(e.Others) == 0,
	}
}

// attempt decides a command as its nth entry, again if need be, until the round
// takes the step. It reports whether the round did.
func (d *round) attempt(t *turn, s *step, c *command, n int) bool {
	number := s.entry.Attempt + 1
	s.call = c.call
	if problem := d.obstacle(t, c); problem != nil {
		s.call = failedCall(c, problem)
	}
	if s.call != nil && s.call.result() == nil { // an earlier round left it running
		d.unlessSealed(func() { t.calling = s.call })
		return false
	}
	for ; ; s.call = nil {
		if !s.call.usable() {
			if s.call = d.call(t, s.command, c); s.call == nil {
				return false
			}
		}
		if !d.withinLocks(s.call) {
			d.unlessSealed(func() { t.hogged, t.calling = s.call != c.call && c.call != nil, nil })
			return false
		}
		d.judge(t, s, c, n, number)
		switch taken, sealed := d.take(t, s); {
		case taken || sealed:
			return taken
		case s.call.slow.Load() && !d.patient():
			d.unlessSealed(func() { t.hogged, t.calling = true, nil })
			return false
		}
	}
}

// obstacle returns why a command must not reach its handler, if it must not.
func (d *round) obstacle(t *turn, c *command) error {
	if c.problem != nil {
		return c.problem
	}
	oldest, stopped := d.stops[c.key.Stream]
	switch {
	case stopped && (c.redrive == nil || oldest < c.redrive.DeadLetter):
		return newerr.Lock(errors.CodeLockPoisoned, "", fmt.Errorf("the aggregate is stopped at dead letter %d: redrive or discard that first", oldest))
	case t.halted && c.redrive == nil:
		return newerr.Lock(errors.CodeLockPoisoned, "", errors.New("the aggregate is stopped at an earlier dead letter: redrive or discard that first"))
	}
	return nil
}

// judge applies the policy to a step's call, and writes its entry.
func (d *round) judge(t *turn, s *step, c *command, n, attempt int) {
	result := s.call.result()
	trial := trial{err: result.Err, attempt: attempt, waits: t.waits}
	if trial.err != nil {
		trial.queued = t.spell.queued(s.ticket, now())
	}
	s.ruling = d.runner.policy.rule(trial)
	s.entry = journal.NewEntry(&s.call.input, result)
	s.entry.N, s.entry.Attempt, s.entry.Outcome = n, attempt, s.ruling.outcome
	s.entry.Build, s.entry.Redrive = d.runner.config.Build, c.redriveToken()
	if s.ruling.action == retry {
		s.entry.DueAt = time.Now().Add(s.ruling.delay).UTC()
	}
}

// input returns the command as a handler that starts now sees it.
func (c *command) input() engine.Input {
	return engine.Input{
		Stream: c.key.Stream, Command: c.name, CommandID: c.key.CommandID, Body: c.body, Headers: c.carried,
		Time: time.Now().UTC().Truncate(time.Microsecond),
	}
}
