package repair

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

// Limits on the search for one repair.
const (
	maxRounds   = 24 // changes tried, each of which costs at most one dry run
	maxRefusals = 16
)

// A search is the state of one call of Propose.
type search struct {
	Options
	rounds   int
	refusals []Refusal
}

// A draft is a command that has been checked, and how it was reached.
type draft struct {
	change
	parent   *draft
	err      error            // nil if the command passed its dry run
	decision *engine.Decision // of its dry run; nil if it failed a check before that
}

func (d *draft) allSteps() []Step {
	if d == nil {
		return []Step{}
	}
	return append(d.parent.allSteps(), d.steps...)
}

// visited reports whether d or a draft before it is this command.
func (d *draft) visited(c Command) bool {
	return d != nil && (d.to.Stream == c.Stream && d.to.Name == c.Name && bytes.Equal(d.to.Body, c.Body) || d.parent.visited(c))
}

// examine checks a changed command and makes a dry run of it. Every draft comes
// from here, so none passes without every check.
func (s *search) examine(ctx context.Context, parent *draft, c change) (*draft, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	d := &draft{change: c, parent: parent, err: s.check(c.to)}
	if d.err != nil {
		return d, nil //nolint:nilerr // The command's failure is the finding.
	}
	decision, err := s.DryRun(ctx, c.to)
	switch {
	case err != nil:
		return nil, fmt.Errorf("dry run: %w", err)
	case decision.Aborted:
		return nil, fmt.Errorf("dry run: %w", decision.Err)
	}
	d.decision, d.err = &decision, decision.Err
	return d, nil
}

func (s *search) check(c Command) error {
	if err := wire.CheckBodySize(c.Body, s.MaxBody); err != nil {
		return err
	}
	if err := s.Registry.Check(c.Stream.Aggregate, c.Name, c.Body); err != nil {
		return err
	}
	return c.Stream.Validate()
}

// from returns the first draft after d that passes, or else the first dead end.
func (s *search) from(ctx context.Context, d *draft) (*draft, error) {
	if d.err == nil {
		return d, nil
	}
	known := len(s.refusals)
	changes, err := s.changes(ctx, d)
	if err != nil {
		return nil, err
	}
	deadEnd := d
	for _, c := range changes {
		s.rounds++
		if s.rounds > maxRounds {
			s.refuse(c.steps[0].Strategy, "repair stops after %d rounds", maxRounds)
			break
		}
		// Forget this round's refusals: a later round either mends those faults or refuses them again.
		if deadEnd == d {
			s.refusals = s.refusals[:known]
		}
		next, err := s.examine(ctx, d, c)
		if err == nil {
			next, err = s.from(ctx, next)
		}
		if err != nil || next.err == nil {
			return next, err
		}
		if deadEnd == d {
			deadEnd = next
		}
	}
	return deadEnd, nil
}

// changes lists the changes to try on a failed draft. Only the application's
// rules ever offer more than one: to try readings until a dry run passes would
// let an account's balance choose what a command means.
func (s *search) changes(ctx context.Context, d *draft) ([]change, error) {
	if len(d.to.Body) > s.MaxBody {
		return nil, nil
	}
	own, err := s.builtIn(ctx, d)
	if err != nil {
		return nil, err
	}
	if len(own) > 0 && !own[0].guess() && own[0].steps[0].Stage == errors.StageSyntax {
		return own[:1], nil // the rules read a body better once it parses
	}
	rules := s.askRules(d)
	if sure := slices.DeleteFunc(slices.Clone(rules), change.guess); len(sure) > 0 {
		return sure, nil
	}
	switch {
	case len(own) > 0 && !own[0].guess():
		return own[:1], nil
	case s.Mode == Conservative:
		for _, c := range slices.Concat(rules, own) {
			s.refuseGuesses(c)
		}
		return nil, nil
	case len(rules) > 0:
		return rules, nil
	default:
		return own[:min(len(own), 1)], nil
	}
}

// builtIn lists this package's changes for the first thing wrong with d, best first.
func (s *search) builtIn(ctx context.Context, d *draft) ([]change, error) {
	switch {
	case !s.Registry.Knows(d.to.Stream.Aggregate, d.to.Name):
		return s.mendNames(d.to), nil
	case d.decision != nil:
		return s.mendID(ctx, d)
	default:
		return s.mendBody(d.to), nil
	}
}

// refuse records a change that neither mode makes.
func (s *search) refuse(strategy Strategy, format string, args ...any) {
	s.record(Refusal{strategy.Stage(), strategy, false, wire.Printable(fmt.Sprintf(format, args...), maxWhy)})
}

func (s *search) refuseGuesses(c change) {
	for _, step := range c.steps {
		if step.Guess {
			s.record(Refusal{step.Stage, step.Strategy, true, step.Why})
		}
	}
}

func (s *search) record(r Refusal) {
	if len(s.refusals) < maxRefusals && !slices.Contains(s.refusals, r) {
		s.refusals = append(s.refusals, r)
	}
}
