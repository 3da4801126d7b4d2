package cli

import (
	"context"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
)

type dlqRedriveCmd struct {
	Change  changeFlags  `embed:""`
	Running runFlags     `embed:""`
	Limits  dryRunLimits `embed:""`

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
	change := newChange(env, deadletter.Redrive, &c.Change, c.Running)
	change.Edit = edit
	return change.run(ctx, c.Limits)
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

func (c *change) printPrediction(p *deadletter.Prediction) error {
	env := c.env
	c.failed = c.failed || !p.Outcome.Passed()
	c.progress.Clear()
	if env.JSON {
		return env.PrintJSON(p)
	}
	switch p.Outcome {
	case deadletter.NotRun:
		env.Printf("%d  not run: %s\n", p.ID, p.Why())
	case deadletter.Duplicate:
		env.Printf("%d  has been applied already, and would change nothing\n", p.ID)
	case deadletter.Applied:
		env.Printf("%d  would apply\n", p.ID)
	default:
		env.Printf("%d  would fail: %s\n", p.ID, p.Why())
	}
	printWouldEmit(env, p.Events)
	for _, m := range p.Messages {
		env.Printf("    %s  %s\n", m.Describe(), m.Body)
	}
	return nil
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
	change := newChange(env, deadletter.Discard, &c.Change, runFlags{})
	if err := change.run(ctx, dryRunLimits{}); err != nil || !c.Change.DryRun {
		return err
	}
	env.Notef("This would discard %s.\n", count(int(change.Report().Planned), "dead letter"))
	list := dlqListCmd{Choose: c.Change.Choose, Limit: new(0)}
	list.Choose.Status = givenText(deadletter.Open)
	return list.Run(ctx, env)
}
