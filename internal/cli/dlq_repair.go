package cli

import (
	"context"
	"time"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/cli/program"
)

type dlqRepairCmd struct {
	Change  changeFlags  `embed:""`
	Running runFlags     `embed:""`
	Limits  dryRunLimits `embed:""`

	Mode          *string       `env:"-" enum:"conservative,aggressive" placeholder:"conservative" help:"Conservative changes cannot alter the meaning. Aggressive also guesses."`
	Assist        string        `env:"-" placeholder:"COMMAND" help:"Ask this program about what no rule can fix. It reads a prompt and writes a body. Implies --mode aggressive."`
	AssistTimeout time.Duration `default:"1m" help:"Time that the assistant has for each dead letter."`
}

func (c *dlqRepairCmd) Run(ctx context.Context, env *Env) error {
	change := newChange(env, deadletter.Repair, &c.Change, c.Running)
	if c.Mode != nil {
		change.Mode = repair.Mode(*c.Mode)
	}
	switch {
	case c.Assist == "":
	case change.Mode == repair.Conservative:
		return program.Usagef("an assistant's proposals are guesses, so --assist cannot go with --mode conservative")
	case c.AssistTimeout <= 0:
		return program.Usagef("--assist-timeout must be above zero")
	default:
		change.Mode, change.Assist = repair.Aggressive, repair.Assistant{Command: c.Assist, Timeout: c.AssistTimeout}.Ask
	}
	return change.run(ctx, c.Limits)
}

// A repairRow is a line of JSON: a proposal, and what came of applying it.
type repairRow struct {
	*deadletter.Proposal
	Redrive *changeRow `json:"redrive,omitempty"`
}

func (c *change) printDiagnoses(report deadletter.Report) {
	env, found := c.env, report.Diagnoses
	if len(found) == 0 {
		return
	}
	env.Notef("Repairable: %d (by guessing: %d). Pass with no edit: %d. Not repairable: %d.\n",
		found[repair.Repaired], report.Guesses, found[repair.Redrive], found[repair.Unrepaired])
	if report.NeedsGuess > 0 {
		env.Notef("For %d, --mode aggressive has a guess to try.\n", report.NeedsGuess)
	}
	if report.Planned+report.OvertakingLeftOut < found[repair.Repaired]+found[repair.Redrive] {
		env.Notef("Those that need no edit are left for \"%s dlq redrive\".\n", env.Name)
	}
	c.printOvertaking(report)
	if report.More {
		c.failed = true
		env.Notef("There are more than one approval can cover. Repair the rest afterwards, or pass --yes to take all.\n")
	}
}

func (c *change) printProposal(p *deadletter.Proposal) error {
	env := c.env
	c.failed = c.failed || p.Outcome == repair.Unrepaired || p.Behind != 0
	c.progress.Clear()
	switch {
	case env.JSON && p.Runs() && c.flags.Yes && !c.DryRun:
		return nil // its line is printed with the result of its redrive
	case env.JSON:
		return env.PrintJSON(repairRow{Proposal: p})
	}
	if l := p.Letter(); l.Status != "" {
		env.Printf("%d  %s %s  %s: %s\n", p.ID, l.Command, l.Stream(), l.Code, l.Message)
	} else {
		env.Printf("%d\n", p.ID)
	}
	for _, step := range p.Steps {
		env.Printf("    %s: %s\n      - %s\n      + %s\n", stepName(step), step.Why, step.Before, step.After)
	}
	for _, refusal := range p.Refusals {
		env.Printf("    not done, %s: %s\n", refusal.Strategy, refusal.Why)
	}
	printWouldEmit(env, p.Events)
	env.Printf("    %s\n", p.Summary)
	return nil
}

func stepName(step repair.Step) string {
	if step.Guess {
		return string(step.Strategy) + " (GUESS)"
	}
	return string(step.Strategy)
}
