package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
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

// choose returns the order for the letters that a verb would change now.
func (f *changeFlags) choose(ctx context.Context, env *Env, service *deadletter.Service, verb deadletter.Verb) (deadletter.Order, deadletter.Selection, error) {
	filter := f.Choose.filter(f.All)
	switch {
	case !filter.Narrowed() && !f.All:
		return deadletter.Order{}, deadletter.Selection{}, program.Usagef("say which dead letters to %s: give ids, a filter or --all", verb)
	case f.All && !f.bulk():
		return deadletter.Order{}, deadletter.Selection{}, program.Usagef("give either ids or --all")
	}
	selection, err := service.Select(ctx, verb, filter)
	if n := selection.RejectionsLeftOut; n > 0 {
		env.Notef("Leaving out %s. To take those, pass --code rejected.\n", count(int(n), "business rejection"))
	}
	if n := selection.ConflictsLeftOut; n > 0 {
		env.Notef("Leaving out %s. To take those, pass --code id_conflict, unless they were sent again under new ids.\n", count(int(n), "id conflict"))
	}
	if err == nil && selection.Count == 0 && f.bulk() {
		env.Notef("There are no such dead letters to %s.\n", verb)
	}
	return deadletter.Order{Filter: selection.Filter, Actor: f.Who.name(), Note: f.Note, Rate: f.Rate}, selection, err
}

func (f *changeFlags) bulk() bool { return len(f.Choose.IDs) == 0 }

// confirm asks before a bulk change.
func (f *changeFlags) confirm(ctx context.Context, env *Env, doing string, selection deadletter.Selection) error {
	if f.Yes || !f.bulk() || selection.Count == 0 {
		return nil
	}
	return askApproval(ctx, env, fmt.Sprintf("%s %s?", doing, count(int(selection.Count), "dead letter")))
}

type waitFlags struct {
	Wait    bool          `env:"-" help:"Wait for the new verdicts, and print them."`
	Timeout time.Duration `env:"-" default:"2m" help:"How long --wait goes on when no verdict comes."`
}

// A changeRow is what became of one letter: its receipt, and after --wait its verdict.
type changeRow struct {
	deadletter.Receipt
	Outcome deadletter.Outcome `json:"outcome,omitempty"`
	Version int64              `json:"version,omitempty"`
	Error   *engine.Failure    `json:"error,omitempty"`
}

func (r *changeRow) failed() bool {
	return r.Effect == deadletter.Refused || r.Outcome != "" && !r.Outcome.Passed()
}

// A changeLog follows a change from its receipts to its verdicts, and prints one row for each letter.
type changeLog struct {
	env      *Env
	service  *deadletter.Service
	wait     waitFlags
	terse    bool // print only the rows that need attention
	progress program.Progress
	emit     func(changeRow) error // prints a row of JSON

	totals   deadletter.Totals
	outcomes map[deadletter.Outcome]int
	awaited  []deadletter.Receipt
	failed   bool
}

func newChangeLog(env *Env, service *deadletter.Service, wait waitFlags, terse bool) *changeLog {
	return &changeLog{
		env: env, service: service, wait: wait, terse: terse, outcomes: map[deadletter.Outcome]int{},
		emit: func(row changeRow) error { return env.PrintJSON(row) },
	}
}

func (l *changeLog) receive(r deadletter.Receipt) error {
	l.totals.Add(r)
	l.progress.Add(1)
	if l.wait.Wait && r.Status == deadletter.Redriving && r.Effect != deadletter.Refused {
		l.awaited = append(l.awaited, r)
		return nil
	}
	return l.print(changeRow{Receipt: r})
}

func (l *changeLog) print(row changeRow) error {
	l.failed = l.failed || row.failed()
	if l.terse && !l.env.JSON && !row.failed() {
		return nil
	}
	l.progress.Clear()
	switch {
	case l.env.JSON:
		return l.emit(row)
	case row.Error != nil:
		l.env.Printf("%d  %s  %s: %s\n", row.ID, row.Outcome, row.Error.Code, row.Error.Message)
	case row.Outcome == deadletter.Applied:
		l.env.Printf("%d  applied at version %d\n", row.ID, row.Version)
	case row.Outcome != "":
		l.env.Printf("%d  %s\n", row.ID, row.Outcome)
	case row.Reason != "":
		l.env.Printf("%d  %s: %s\n", row.ID, row.Effect, row.Reason)
	case row.Effect == deadletter.Resent:
		l.env.Printf("%d  redriving already, and sent again\n", row.ID)
	default:
		l.env.Printf("%d  %s\n", row.ID, row.Status)
	}
	return nil
}

// await prints the verdicts of the receipts so far. Once it has timed out, it only looks.
func (l *changeLog) await(ctx context.Context) error {
	if len(l.awaited) == 0 {
		return nil
	}
	l.progress.Clear()
	l.progress = l.env.Progress("Waiting", len(l.awaited))
	defer func() { l.progress.Clear(); l.progress, l.awaited = program.Progress{}, nil }()
	patience := l.wait.Timeout
	if l.outcomes[deadletter.Pending] > 0 {
		patience = min(patience, time.Second)
	}
	limited, giveUp := context.WithCancel(ctx)
	defer giveUp()
	quiet := time.AfterFunc(patience, giveUp)
	defer quiet.Stop()

	receipts := map[int64]deadletter.Receipt{}
	for _, r := range l.awaited {
		receipts[r.ID] = r
	}
	err := l.service.Wait(limited, l.awaited, func(v deadletter.Verdict) error {
		quiet.Reset(patience)
		l.outcomes[v.Outcome]++
		l.progress.Add(1)
		row := changeRow{Receipt: receipts[v.ID], Outcome: v.Outcome, Version: v.Version, Error: v.Error}
		row.Status = v.Status
		return l.print(row)
	})
	if errors.Is(err, context.Canceled) {
		return ctx.Err()
	}
	return err
}

// finish prints the totals, also after an error, and returns the command's result.
func (l *changeLog) finish(ctx context.Context, done string, err error) error {
	if err == nil {
		err = l.await(ctx)
	}
	l.progress.Clear()
	if l.totals != (deadletter.Totals{}) {
		l.env.Notef("%s %s.", done, count(int(l.totals.Changed), "dead letter"))
		if l.totals.Refused > 0 {
			l.env.Notef(" Refused: %d.", l.totals.Refused)
		}
		l.env.Notef("%s\n", describeOutcomes(" Verdicts: ", l.outcomes))
	}
	if l.outcomes[deadletter.Pending] > 0 {
		l.env.Notef("The pending ones will still run. \"%s status\" shows what holds them up.\n", l.env.Name)
	}
	if err == nil && l.failed {
		return program.ErrFinding
	}
	return asUsage(err)
}

func describeOutcomes(lead string, outcomes map[deadletter.Outcome]int) (text string) {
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
