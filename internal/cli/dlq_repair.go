package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/cli/program"
)

// Proposals are held in memory until they are applied: after the operator's
// answer, or with --yes as soon as they weigh approvedBatchBytes.
const (
	maxHeldBytes       = 512 << 20
	approvedBatchBytes = 2 << 20
	proposalOverhead   = 2 << 10
)

type dlqRepairCmd struct {
	Change changeFlags  `embed:""`
	Wait   waitFlags    `embed:""`
	Limits dryRunLimits `embed:""`

	Mode          *string       `env:"-" enum:"conservative,aggressive" placeholder:"conservative" help:"Conservative changes cannot alter the meaning. Aggressive also guesses."`
	Assist        string        `env:"-" placeholder:"COMMAND" help:"Ask this program about what no rule can fix. It reads a prompt and writes a body. Implies --mode aggressive."`
	AssistTimeout time.Duration `default:"1m" help:"Time that the assistant has for each dead letter."`
}

func (c *dlqRepairCmd) options() (deadletter.RepairOptions, error) {
	var options deadletter.RepairOptions
	if c.Mode != nil {
		options.Mode = repair.Mode(*c.Mode)
	}
	switch {
	case c.Assist == "":
	case options.Mode == repair.Conservative:
		return options, program.Usagef("an assistant's proposals are guesses, so --assist cannot go with --mode conservative")
	case c.AssistTimeout <= 0:
		return options, program.Usagef("--assist-timeout must be above zero")
	default:
		options.Mode, options.Assist = repair.Aggressive, repair.Assistant{Command: c.Assist, Timeout: c.AssistTimeout}.Ask
	}
	return options, nil
}

func (c *dlqRepairCmd) Run(ctx context.Context, env *Env) error {
	options, err := c.options()
	if err != nil {
		return err
	}
	service, err := deadLetterService(ctx, env, c.Limits, !c.Change.DryRun)
	if err != nil {
		return err
	}
	order, selection, err := c.Change.choose(ctx, env, service, deadletter.Repair)
	if err != nil {
		return asUsage(err)
	}
	r := &repairRun{
		changeLog: newChangeLog(env, service, c.Wait, c.Change.bulk()), flags: &c.Change, order: order,
		found: map[repair.Outcome]int{}, diagnosing: env.Progress("Diagnosing", int(selection.Count)),
	}
	err = service.Propose(ctx, order.Filter, options, func(p deadletter.Proposal) error { return r.consider(ctx, p) })
	if r.diagnosing.Clear(); err == nil {
		r.summarise()
		err = r.conclude(ctx)
	}
	r.failed = r.failed || r.found[repair.Unrepaired] > 0
	return r.finish(ctx, "Repaired and redrove", err)
}

// A repairRun shows proposals, and applies exactly those that it showed.
type repairRun struct {
	*changeLog
	flags      *changeFlags
	order      deadletter.Order
	diagnosing program.Progress

	found               map[repair.Outcome]int
	guesses, needsGuess int
	held                []deadletter.Proposal
	heldBytes           int
}

// A repairRow is a line of JSON: a proposal, and what came of applying it.
type repairRow struct {
	deadletter.Proposal
	Redrive *changeRow `json:"redrive,omitempty"`
}

func (r *repairRun) consider(ctx context.Context, p deadletter.Proposal) error {
	r.found[p.Outcome]++
	if p.Outcome == repair.Repaired && p.Guess {
		r.guesses++
	}
	if p.Finding() == deadletter.NeedsGuess {
		r.needsGuess++
	}
	r.diagnosing.Clear()
	defer r.diagnosing.Add(1)
	switch {
	case !r.env.JSON:
		printProposal(r.env, p)
	case r.flags.DryRun || !r.flags.Yes || p.Outcome != repair.Repaired:
		if err := r.env.PrintJSON(repairRow{Proposal: p}); err != nil {
			return err
		}
	}
	if r.flags.DryRun {
		return nil
	}
	r.held, r.heldBytes = append(r.held, p), r.heldBytes+weighProposal(p)
	switch {
	case r.flags.Yes && r.heldBytes >= approvedBatchBytes:
		return r.apply(ctx)
	case r.heldBytes > maxHeldBytes:
		return errors.New("these are too many to hold for one approval: narrow the filter, or pass --yes")
	}
	return nil
}

func weighProposal(p deadletter.Proposal) int {
	weight := proposalOverhead
	if p.Fixed != nil {
		weight += len(p.Fixed.Body)
	}
	for _, e := range p.Events {
		weight += len(e.Data)
	}
	return weight
}

func (r *repairRun) summarise() {
	if len(r.found) == 0 {
		return
	}
	r.env.Notef("Repairable: %d (by guessing: %d). Pass with no edit: %d. Not repairable: %d.\n",
		r.found[repair.Repaired], r.guesses, r.found[repair.Redrive], r.found[repair.Unrepaired])
	if r.needsGuess > 0 {
		r.env.Notef("For %d, --mode aggressive has a guess to try.\n", r.needsGuess)
	}
	if r.found[repair.Redrive] > 0 {
		r.env.Notef("Those that need no edit are left for \"%s dlq redrive\".\n", r.env.Name)
	}
}

func (r *repairRun) conclude(ctx context.Context) error {
	repairs := r.found[repair.Repaired]
	switch {
	case r.flags.DryRun:
		r.env.Notef("Dry run: nothing was changed.\n")
		return nil
	case r.flags.Yes:
	case repairs == 0:
		return nil
	default:
		if err := askApproval(ctx, r.env, fmt.Sprintf("Redrive %s as shown?", count(repairs, "repaired dead letter"))); err != nil {
			return err
		}
		r.progress = r.env.Progress("Redriving", repairs)
	}
	return r.apply(ctx)
}

func (r *repairRun) apply(ctx context.Context) error {
	proposals := map[int64]deadletter.Proposal{}
	for _, p := range r.held {
		proposals[p.ID] = p
	}
	r.emit = func(row changeRow) error { return r.env.PrintJSON(repairRow{proposals[row.ID], &row}) }
	_, err := r.service.Apply(ctx, r.order, r.held, r.receive)
	if r.held, r.heldBytes = nil, 0; err != nil {
		return err
	}
	return r.await(ctx)
}

func printProposal(env *Env, p deadletter.Proposal) {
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
}

func stepName(step repair.Step) string {
	if step.Guess {
		return string(step.Strategy) + " (GUESS)"
	}
	return string(step.Strategy)
}
