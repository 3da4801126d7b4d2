package cli

import (
	"cmp"
	"context"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/cli/program"
)

type dlqRedriveCmd struct {
	Change changeFlags  `embed:""`
	Wait   waitFlags    `embed:""`
	Limits dryRunLimits `embed:""`

	Body        *string   `group:"Edit" env:"-" xor:"body" placeholder:"JSON" help:"Run this body instead. For one dead letter."`
	BodyFile    givenText `group:"Edit" env:"-" xor:"body" placeholder:"FILE" help:"Take the body from a file, or - for standard input."`
	ToAggregate givenText `group:"Edit" env:"-" placeholder:"NAME" help:"Send it to another kind of aggregate."`
	ToID        givenText `group:"Edit" env:"-" name:"to-id" placeholder:"ID" help:"Send it to the aggregate with this id."`
	ToCommand   givenText `group:"Edit" env:"-" placeholder:"NAME" help:"Run it as another command."`
}

func (c *dlqRedriveCmd) Run(ctx context.Context, env *Env) error {
	edit, err := c.edit(ctx, env)
	if err != nil {
		return err
	}
	service, err := deadLetterService(ctx, env, c.Limits, !c.Change.DryRun)
	if err != nil {
		return err
	}
	order, selection, err := c.Change.choose(ctx, env, service, deadletter.Redrive)
	if err != nil {
		return asUsage(err)
	}
	if order.Edit = edit; selection.Conflicts > 0 {
		env.Notef("Of these, %d had an id that was taken (id_conflict). Each runs as a further command, under a new id.\n", selection.Conflicts)
	}
	if c.Change.bulk() && !edit.IsZero() {
		env.Notef("Each would run as the command %s of %s/%s.\n",
			cmp.Or(edit.Command, "(unchanged)"), cmp.Or(edit.Aggregate, "(unchanged)"), cmp.Or(edit.AggregateID, "(unchanged)"))
	}
	if c.Change.DryRun {
		return asUsage(printDryRun(ctx, env, service, order, int(selection.Count)))
	}
	if err := c.Change.confirm(ctx, env, "Redrive", selection); err != nil {
		return err
	}
	log := newChangeLog(env, service, c.Wait, c.Change.bulk())
	log.progress = env.Progress("Redriving", int(selection.Count))
	_, err = service.Redrive(ctx, order, log.receive)
	return log.finish(ctx, "Redrove", err)
}

func (c *dlqRedriveCmd) edit(ctx context.Context, env *Env) (deadletter.Edit, error) {
	edit := deadletter.Edit{Aggregate: string(c.ToAggregate), AggregateID: string(c.ToID), Command: string(c.ToCommand)}
	switch {
	case c.Body != nil:
		edit.Body = append(deadletter.Bytes{}, *c.Body...)
	case c.BodyFile != "":
		text, err := readText(ctx, env, string(c.BodyFile), c.Limits.MaxBody*widestEncoding)
		if err != nil {
			return edit, err
		}
		edit.Body = append(deadletter.Bytes{}, text...)
	}
	return edit, nil
}

func printDryRun(ctx context.Context, env *Env, service *deadletter.Service, order deadletter.Order, total int) error {
	var (
		progress = env.Progress("Trying", total)
		outcomes = map[deadletter.Outcome]int{}
		failed   bool
	)
	err := service.DryRun(ctx, order.Filter, order.Edit, func(t deadletter.Trial) error {
		outcomes[t.Outcome]++
		failed = failed || !t.Outcome.Passed()
		progress.Clear()
		defer progress.Add(1)
		if env.JSON {
			return env.PrintJSON(t)
		}
		printTrial(env, t)
		return nil
	})
	if progress.Clear(); err != nil {
		return err
	}
	env.Notef("Dry run: nothing was changed.%s\n", describeOutcomes(" Would be: ", outcomes))
	if failed {
		return program.ErrFinding
	}
	return nil
}

func printTrial(env *Env, t deadletter.Trial) {
	switch t.Outcome {
	case deadletter.NotRun:
		env.Printf("%d  not run: %s\n", t.ID, t.Why())
	case deadletter.Duplicate:
		env.Printf("%d  has been applied already, and would change nothing\n", t.ID)
	case deadletter.Applied:
		env.Printf("%d  would apply\n", t.ID)
	default:
		env.Printf("%d  would fail: %s\n", t.ID, t.Why())
	}
	printWouldEmit(env, t.Events)
	for _, m := range t.Messages {
		switch {
		case m.Cancel:
			env.Printf("    cancels  %s\n", m.Timer)
		case m.Command != "":
			env.Printf("    sends  %s %s  %s\n", m.Command, m.Stream, m.Body)
		default:
			env.Printf("    sends  %s  %s\n", m.Topic, m.Body)
		}
	}
}

func printWouldEmit(env *Env, events []event.Record) {
	for _, e := range events {
		env.Printf("    emits  %s  %d  %s  %s\n", e.Stream, e.Version, e.Type, e.Data)
	}
}

type dlqDiscardCmd struct {
	Change changeFlags `embed:""`
}

func (c *dlqDiscardCmd) Run(ctx context.Context, env *Env) error {
	service, err := deadLetterService(ctx, env, dryRunLimits{}, !c.Change.DryRun)
	if err != nil {
		return err
	}
	order, selection, err := c.Change.choose(ctx, env, service, deadletter.Discard)
	if err != nil {
		return asUsage(err)
	}
	if c.Change.DryRun {
		list := dlqListCmd{Choose: c.Change.Choose, Limit: new(0)}
		list.Choose.Status = givenText(deadletter.Open)
		defer env.Notef("Dry run: nothing was changed. This would discard %s.\n", count(int(selection.Count), "dead letter"))
		return list.Run(ctx, env)
	}
	if err := c.Change.confirm(ctx, env, "Discard", selection); err != nil {
		return err
	}
	log := newChangeLog(env, service, waitFlags{}, c.Change.bulk())
	log.progress = env.Progress("Discarding", int(selection.Count))
	_, err = service.Discard(ctx, order, log.receive)
	return log.finish(ctx, "Discarded", err)
}
