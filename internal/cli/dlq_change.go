package cli

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/engine"
)

// changeFlags are common to redrive, discard and repair.
type changeFlags struct {
	Choose letterFilter `embed:""`
	Who    actorFlag    `embed:""`

	All    bool    `env:"-" help:"Take every open dead letter."`
	DryRun bool    `env:"-" help:"Show what would happen, and change nothing."`
	Yes    bool    `env:"-" short:"y" help:"Do not ask first."`
	Note   string  `env:"-" placeholder:"TEXT" help:"Why, for the record."`
	Rate   float64 `env:"-" placeholder:"N" help:"At most this many dead letters a second."`
}

func (f *changeFlags) bulk() bool { return len(f.Choose.IDs) == 0 }

// runFlags are common to redrive and repair, which run letters.
type runFlags struct {
	WithEarlier bool          `env:"-" xor:"earlier" help:"Also take the earlier open dead letters of the same aggregates, and run them first."`
	Overtake    bool          `env:"-" xor:"earlier" help:"Run dead letters ahead of earlier open ones of their aggregates, instead of leaving them out."`
	Wait        bool          `env:"-" help:"Wait for the new verdicts, and print them."`
	Timeout     time.Duration `env:"-" default:"2m" help:"How long --wait goes on when no verdict comes."`
}

// A change runs one redrive, repair or discard, and prints what comes of it.
type change struct {
	deadletter.Operation
	env      *Env
	flags    *changeFlags
	progress program.Progress
	phase    string         // the label of progress
	done     map[string]int // letters, by phase
	failed   bool           // some letter was not, or would not be, dealt with
}

func newChange(env *Env, verb deadletter.Verb, flags *changeFlags, run runFlags) *change {
	c := &change{env: env, flags: flags, done: map[string]int{}}
	c.Request = deadletter.Request{
		Verb: verb, Actor: flags.Who.name(), Filter: flags.Choose.filter(flags.All), Note: flags.Note, Rate: flags.Rate, DryRun: flags.DryRun,
		WithEarlier: run.WithEarlier, Overtake: run.Overtake, WaitForEach: true,
	}
	if run.Wait {
		c.Wait = max(run.Timeout, time.Nanosecond)
	}
	return c
}

func (c *change) run(ctx context.Context, limits dryRunLimits) error {
	switch {
	case !c.Filter.Narrowed() && !c.Filter.All:
		return program.Usagef("say which dead letters to %s: give ids, a filter or --all", c.Verb)
	case c.Filter.All && !c.flags.bulk():
		return program.Usagef("give either ids or --all")
	}
	service, err := deadLetterService(ctx, c.env, limits, !c.DryRun)
	if err != nil {
		return err
	}
	c.OnSelected, c.OnResult = c.printSelection, c.printResult
	asks := !c.flags.Yes && (c.flags.bulk() || c.Verb == deadletter.Repair || c.WithEarlier)
	if asks && !c.DryRun {
		c.Approve = func(plan deadletter.Report) error { return c.ask(ctx, plan) }
	}
	err = service.Run(ctx, &c.Operation)
	c.progress.Clear()
	if errors.Is(err, errNothingToRepair) {
		err = nil
	}
	report := c.Report()
	if err == nil && c.Verb == deadletter.Repair && (c.DryRun || !asks) {
		c.printDiagnoses(report)
	}
	if err == nil && c.DryRun {
		c.env.Notef("Dry run: nothing was changed.%s\n", describeOutcomes(" Would be: ", report.Predictions))
	}
	c.printTotals(report)
	if err == nil && c.failed {
		return program.ErrFinding
	}
	return asUsage(err)
}

func (c *change) printSelection(report deadletter.Report) {
	env := c.env
	if n := report.RejectionsLeftOut; n > 0 {
		env.Notef("Leaving out %s. To take those, pass --code rejected.\n", count(int(n), "business rejection"))
	}
	if n := report.ConflictsLeftOut; n > 0 {
		env.Notef("Leaving out %s. To take those, pass --code id_conflict, unless they were sent again under new ids.\n", count(int(n), "id conflict"))
	}
	if report.Selected == 0 && c.flags.bulk() {
		env.Notef("There are no such dead letters to %s.\n", c.Verb)
	}
	if c.WithEarlier && report.Earlier > 0 {
		env.Notef("Taking along %s.\n", count(int(report.Earlier), "earlier dead letter"))
	}
	if c.Verb != deadletter.Redrive {
		return
	}
	c.printOvertaking(report)
	if report.Conflicts > 0 {
		env.Notef("Of these, %d had an id that was taken (id_conflict). Each runs as a further command, under a new id.\n", report.Conflicts)
	}
	if edit := c.Edit; c.flags.bulk() && !edit.IsZero() {
		env.Notef("Each would run as the command %s of %s/%s.\n",
			cmp.Or(edit.Command, "(unchanged)"), cmp.Or(edit.Aggregate, "(unchanged)"), cmp.Or(edit.AggregateID, "(unchanged)"))
	}
}

func (c *change) printOvertaking(report deadletter.Report) {
	if report.OvertakingLeftOut == 0 {
		return
	}
	c.env.Notef("Leaving out %s that would run ahead of an earlier open one of the same aggregate.\n", count(int(report.OvertakingLeftOut), "dead letter"))
	if !c.WithEarlier && (report.Earlier > 0 || report.Diagnoses[repair.Redrive] > 0) {
		c.env.Notef("To take the earlier ones along, pass --with-earlier. To run ahead of them, pass --overtake.\n")
	} else {
		c.env.Notef("Deal with the earlier ones first, or pass --overtake to run ahead of them.\n")
	}
}

// errNothingToRepair ends a repair that nobody was asked about, so that its diagnoses are not counted.
var errNothingToRepair = errors.New("nothing to repair")

// ask returns nil if the operator approves the plan, or if it changes nothing.
func (c *change) ask(ctx context.Context, plan deadletter.Report) error {
	c.progress.Clear()
	question := "Redrive " + count(int(plan.Planned), "dead letter") + "?"
	switch c.Verb {
	case deadletter.Repair:
		c.printDiagnoses(plan)
		if plan.Planned == 0 {
			return errNothingToRepair
		}
		question = "Redrive " + count(int(plan.Planned), "dead letter") + " as shown?"
	case deadletter.Discard:
		question = "Discard " + count(int(plan.Planned), "dead letter") + "?"
	case deadletter.Redrive:
	}
	if plan.Planned == 0 {
		return nil
	}
	return askApproval(ctx, c.env, question)
}

// printResult prints the latest step of a letter's result.
func (c *change) printResult(r deadletter.Result) error {
	switch {
	case r.Verdict != nil:
		defer c.advance("Waiting")
		row := changeRow{Receipt: *r.Receipt, Outcome: r.Verdict.Outcome, Version: r.Verdict.Version, Error: r.Verdict.Error}
		row.Status = r.Verdict.Status
		return c.printRow(row, r.Proposal)
	case r.Receipt != nil:
		defer c.advance("Changing")
		if c.Awaits(*r.Receipt) {
			return nil
		}
		return c.printRow(changeRow{Receipt: *r.Receipt}, r.Proposal)
	case r.Prediction != nil:
		defer c.advance("Trying")
		return c.printPrediction(r.Prediction)
	default:
		defer c.advance("Diagnosing")
		return c.printProposal(r.Proposal)
	}
}

// advance counts one more letter on the progress line, which shows one phase at a time.
func (c *change) advance(phase string) {
	if phase != c.phase {
		c.progress.Clear()
		c.progress, c.phase = c.env.Progress(phase, int(c.Report().Selected)), phase
		c.progress.Add(c.done[phase])
	}
	c.done[phase]++
	c.progress.Add(1)
}

// A changeRow is what became of one letter: its receipt, and after --wait its verdict.
type changeRow struct {
	deadletter.Receipt
	Outcome deadletter.Outcome `json:"outcome,omitempty"`
	Version int64              `json:"version,omitempty"`
	Error   *engine.Failure    `json:"error,omitempty"`
}

// printRow leaves out the text rows of a bulk change that need no attention.
func (c *change) printRow(row changeRow, proposal *deadletter.Proposal) error {
	failed := row.Effect == deadletter.Refused || row.Outcome != "" && !row.Outcome.Passed()
	c.failed = c.failed || failed
	env := c.env
	if c.flags.bulk() && !env.JSON && !failed {
		return nil
	}
	c.progress.Clear()
	switch {
	case env.JSON && proposal != nil:
		return env.PrintJSON(repairRow{proposal, &row})
	case env.JSON:
		return env.PrintJSON(row)
	case row.Error != nil:
		env.Printf("%d  %s  %s: %s\n", row.ID, row.Outcome, row.Error.Code, row.Error.Message)
	case row.Outcome == deadletter.Applied:
		env.Printf("%d  applied at version %d\n", row.ID, row.Version)
	case row.Outcome != "":
		env.Printf("%d  %s\n", row.ID, row.Outcome)
	case row.Reason != "":
		env.Printf("%d  %s: %s\n", row.ID, row.Effect, row.Reason)
	case row.Effect == deadletter.Resent:
		env.Printf("%d  redriving already, and sent again\n", row.ID)
	default:
		env.Printf("%d  %s\n", row.ID, row.Status)
	}
	return nil
}

func (c *change) printTotals(report deadletter.Report) {
	if len(report.Effects) == 0 {
		return
	}
	done := map[deadletter.Verb]string{deadletter.Redrive: "Redrove", deadletter.Repair: "Repaired and redrove", deadletter.Discard: "Discarded"}
	c.env.Notef("%s %s.", done[c.Verb], count(int(report.Effects[deadletter.Changed]), "dead letter"))
	if n := report.Effects[deadletter.Refused]; n > 0 {
		c.env.Notef(" Refused: %d.", n)
	}
	c.env.Notef("%s\n", describeOutcomes(" Verdicts: ", report.Verdicts))
	if report.Verdicts[deadletter.Pending] > 0 {
		c.env.Notef("The pending ones will still run. \"%s status\" shows what holds them up.\n", c.env.Name)
	}
}

func describeOutcomes(lead string, outcomes map[deadletter.Outcome]int64) (text string) {
	for _, outcome := range []deadletter.Outcome{
		deadletter.Applied, deadletter.Duplicate, deadletter.Rejected, deadletter.DeadLettered, deadletter.Pending, deadletter.NotRun,
	} {
		if n := outcomes[outcome]; n > 0 {
			text, lead = fmt.Sprintf("%s%s%d %s", text, lead, n, outcome), ", "
		}
	}
	if text != "" {
		text += "."
	}
	return text
}
