// Package repair diagnoses a dead-lettered command and proposes the smallest
// change that makes it pass.
//
// [Propose] checks the command, mends the first thing wrong with it, and checks
// again, for a bounded number of rounds: its names, the syntax of its body, the
// schema, and then whatever a dry run finds. A change that could alter what the
// sender meant is a guess. [Conservative] mode refuses guesses and says why;
// [Aggressive] mode makes them and marks them. Where two readings are equally
// likely, neither mode chooses.
//
// The package writes nothing, and reads state only through [Options].
package repair

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

// A Mode says whether repair may guess.
type Mode string

// The modes.
const (
	Conservative Mode = "conservative"
	Aggressive   Mode = "aggressive"
)

// A Command is what a redrive would run.
type Command struct {
	Stream event.StreamID
	Name   string
	Body   []byte
}

// commandJSON has the body as a string, so that no reader rounds its numbers.
type commandJSON struct {
	Aggregate   string `json:"aggregate"`
	AggregateID string `json:"aggregate_id"`
	Command     string `json:"command"`
	Body        string `json:"body"`
}

// MarshalJSON implements [json.Marshaler].
func (c Command) MarshalJSON() ([]byte, error) {
	return json.Marshal(commandJSON{c.Stream.Aggregate, c.Stream.ID, c.Name, string(c.Body)})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (c *Command) UnmarshalJSON(data []byte) error {
	var j commandJSON
	err := json.Unmarshal(data, &j)
	*c = Command{event.StreamID{Aggregate: j.Aggregate, ID: j.AggregateID}, j.Command, []byte(j.Body)}
	return err
}

// A Subject is a dead letter.
type Subject struct {
	Stream  event.StreamID
	Command string
	Body    []byte
	Failure *engine.Failure // the latest; nil if unknown
}

// Options are what [Propose] works with. Registry and DryRun are required.
type Options struct {
	Registry *engine.Registry
	Mode     Mode // Conservative if empty
	MaxBody  int  // in bytes; wire.DefaultMaxBody if 0

	// DryRun decides a command on current state, and writes nothing. The
	// command's failure goes in the Decision; an error means that there is none.
	DryRun func(context.Context, Command) (engine.Decision, error)

	// SimilarIDs lists ids of existing aggregates of the same kind that differ from
	// this one only in letter case or surrounding white space. It may list
	// others too. If it is nil, ids are left alone.
	SimilarIDs func(context.Context, event.StreamID) ([]string, error)

	// Assist answers a prompt about a body that no rule could mend, as
	// [Assistant.Ask] does. Its answers are guesses, so only Aggressive asks.
	Assist func(ctx context.Context, prompt []byte) ([]byte, error)
}

// An Outcome is what an operator can do with a dead letter.
type Outcome string

// The outcomes.
const (
	Repaired   Outcome = "repaired"   // Proposal.Fixed passes the schema and a dry run
	Redrive    Outcome = "redrive"    // the command passes now as it is; the operator decides whether it should run
	Unrepaired Outcome = "unrepaired" // Proposal.Failure and Proposal.Refusals say why
)

// A Proposal is the diagnosis of one dead letter. Its summary, steps, refusals
// and failure are bounded and safe to print. Fixed and Events are exact.
type Proposal struct {
	Outcome Outcome      `json:"outcome"`
	Stage   errors.Stage `json:"stage"` // where the command as it stands fails, or last failed
	Summary string       `json:"summary"`

	Fixed  *Command       `json:"fixed,omitempty"`  // set only if Repaired
	Guess  bool           `json:"guess"`            // whether any step is one
	Events []event.Record `json:"events,omitempty"` // of the dry run that passed

	// Steps lead to Fixed. If Unrepaired, they show how far repair got.
	Steps []Step `json:"steps"`

	Failure  *engine.Failure `json:"failure,omitempty"`  // if Unrepaired, what fails after Steps
	Refusals []Refusal       `json:"refusals,omitempty"` // if Unrepaired, the changes not made
}

// A Step is one kind of change, made wherever it applies.
type Step struct {
	Stage    errors.Stage `json:"stage"`
	Strategy Strategy     `json:"strategy"`
	Guess    bool         `json:"guess"`
	Before   string       `json:"before"` // the name, id or body; of a long body, the part that changes
	After    string       `json:"after"`
	Why      string       `json:"why"`
}

// A Refusal is a change that was considered and not made.
type Refusal struct {
	Stage    errors.Stage `json:"stage"`
	Strategy Strategy     `json:"strategy"`
	Guess    bool         `json:"guess"` // Aggressive would try it
	Why      string       `json:"why"`
}

// Propose diagnoses a dead letter. An error means that it could not: the options
// are wrong, ctx ended, or DryRun or SimilarIDs failed.
func Propose(ctx context.Context, subject Subject, options Options) (Proposal, error) {
	options.Mode, options.MaxBody = cmp.Or(options.Mode, Conservative), cmp.Or(options.MaxBody, wire.DefaultMaxBody)
	switch {
	case options.Mode != Conservative && options.Mode != Aggressive:
		return Proposal{}, fmt.Errorf("the repair mode must be %s or %s, not %.40q", Conservative, Aggressive, options.Mode)
	case options.Registry == nil || options.DryRun == nil:
		return Proposal{}, errors.New("repair needs a registry and a dry run")
	}
	if why := unsafeToTry(subject, options.Registry); why != "" {
		return Proposal{Outcome: Unrepaired, Stage: errors.StageExecution, Summary: why, Steps: []Step{}, Failure: subject.Failure}, nil
	}
	s := search{Options: options}
	start, err := s.examine(ctx, nil, change{to: Command{subject.Stream, subject.Command, subject.Body}})
	if err != nil {
		return Proposal{}, err
	}
	end, err := s.from(ctx, start)
	if err == nil && end.err != nil {
		end, err = s.assist(ctx, end)
	}
	if err != nil {
		return Proposal{}, err
	}
	return diagnose(subject, start, end, s.refusals), nil
}
