package repair

import (
	"fmt"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

// unsafeToTry says why a dead letter must get no dry run, or returns "".
func unsafeToTry(subject Subject, registry *engine.Registry) string {
	switch {
	case registry.IsEventHandler(subject.Stream.Aggregate):
		return "This is an event for a read model or a reaction, which has no edit and no dry run. Fix the cause, then redrive it."
	case registry.Source(subject.Stream.Aggregate) != nil:
		return "This is a source's message, which has no schema to repair it by. Fix the cause, then redrive it, with an edited body if need be."
	case subject.Failure != nil && subject.Failure.Code == errors.CodeCrashed:
		return "This command kept killing the process, so it got no dry run. Fix its handler, then redrive it."
	default:
		return ""
	}
}

// diagnose reports on a search that went from start to end.
func diagnose(subject Subject, start, end *draft, refusals []Refusal) Proposal {
	p := Proposal{Stage: errors.Describe(start.err).Stage, Steps: end.allSteps()}
	p.Guess = slices.ContainsFunc(p.Steps, isGuess)
	switch {
	case end.err != nil:
		p.Outcome, p.Failure, p.Refusals = Unrepaired, engine.FailureOf(end.err), refusals
		p.Summary = stillFails(p)
	case end == start:
		p.Outcome, p.Stage, p.Events = Redrive, errors.StageExecution, end.decision.Events
		if subject.Failure != nil {
			p.Stage = subject.Failure.Stage
		}
		p.Summary = passesNow(subject.Failure)
	default:
		p.Outcome, p.Fixed, p.Events = Repaired, &end.to, end.decision.Events
		p.Summary = "It passes a dry run after " + strategiesOf(p.Steps) + "."
		if p.Guess {
			p.Summary += " Check each guess before you approve it."
		}
	}
	return p
}

func strategiesOf(steps []Step) string {
	var names []string
	for _, step := range steps {
		name := string(step.Strategy)
		if step.Guess {
			name += " (a guess)"
		}
		names = append(names, name)
	}
	return strings.Join(slices.Compact(names), ", ")
}

func cite(f *engine.Failure) string {
	return fmt.Sprintf("%s: %s", f.Code, strings.TrimSuffix(wire.Printable(f.Message, maxWhy), "."))
}

func passesNow(was *engine.Failure) string {
	const advice = "A plain redrive would pass now."
	if was == nil {
		return advice
	}
	summary := "It failed with " + cite(was) + ". " + advice
	switch was.Code {
	case errors.CodeRejected, errors.CodeUnauthorized:
		summary += " The sender may have acted on the refusal, so make sure that the command is still wanted."
	case errors.CodeIDConflict:
		summary += " It would run under a new id, as well as the command that first had this one."
	default:
	}
	return summary
}

func stillFails(p Proposal) string {
	summary := "A plain redrive would fail with " + cite(p.Failure) + "."
	if len(p.Steps) > 0 {
		summary = "After " + strategiesOf(p.Steps) + " it still fails with " + cite(p.Failure) + "."
	}
	switch {
	case slices.ContainsFunc(p.Refusals, func(r Refusal) bool { return r.Guess }):
		return summary + " Aggressive mode has a guess to try."
	case p.Failure.Code == errors.CodeNotFound:
		return summary + " Create what is missing, then try again."
	case p.Failure.Code == errors.CodeUnknownCommand:
		return summary + " Deploy a build that knows the command, or discard it."
	case p.Failure.Code == errors.CodeRejected, p.Failure.Code == errors.CodeVersionMismatch:
		return summary + " Discard it, unless the aggregate's state is what is wrong."
	case p.Failure.Stage == errors.StageExecution:
		return summary + " Fix the cause, then try again."
	default:
		return summary + " Redrive it with an edited body, or discard it."
	}
}
