package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/internal/admin/retention"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/server/service"
)

type pruneCmd struct {
	Retention retention.Policy `embed:""`

	DryRun bool `env:"-" help:"Count what would be pruned, and change nothing."`
}

// Run says what was done even if it is interrupted, since each batch is final.
func (c *pruneCmd) Run(ctx context.Context, env *Env) error {
	policy := c.Retention
	if policy.Off() {
		return program.Usagef("say what to prune, with --retain-journal, --retain-bodies or --retain-dead-letters")
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	js, err := env.JetStream()
	if err != nil {
		return fmt.Errorf("prune must see which commands are still waiting in NATS: %w", err)
	}
	pruner := service.Pruner(env.Registry, policy, env.Namespace(), pool, js)
	var bar program.Progress
	pruner.DryRun, pruner.Step = c.DryRun, func() { bar.Add(1) }
	pruner.Begin = func(what string, batches int) {
		bar.Clear()
		bar = env.Progress(what, batches)
	}
	pruner.Waiting = func(atMost time.Duration) {
		env.Notef("Waiting up to %s for the commands that are on their way to be decided.\n", atMost)
	}
	report, err := pruner.Prune(ctx)
	bar.Clear()
	if err != nil {
		return fmt.Errorf("%w\nup to then: %s", err, describePruned(policy, report))
	}
	if report.HeldBy != "" {
		env.Notef("Ages are counted from %s, when %s was stored.\n", report.AsOf.Format(time.RFC3339), report.HeldBy)
	}
	if env.JSON {
		return env.PrintJSON(report)
	}
	env.Printf("%s\n", describePruned(policy, report))
	return nil
}

func describePruned(policy retention.Policy, r retention.Report) string {
	text, verbs := "", [2]string{"Deleted", "Erased"}
	if r.DryRun {
		verbs = [2]string{"Would delete", "Would erase"}
	}
	if policy.DeadLetters > 0 {
		text += fmt.Sprintf(" %s %d closed dead letters.", verbs[0], r.DeadLetters)
	}
	if policy.Journal > 0 {
		text += fmt.Sprintf(" %s %d commands with %d decisions.", verbs[0], r.Commands, r.Decisions)
	}
	if r.Actions > 0 {
		text += fmt.Sprintf(" %s %s.", verbs[0], count(int(r.Actions), "operator action"))
	}
	if policy.Bodies > 0 {
		text += fmt.Sprintf(" %s %d bodies.", verbs[1], r.Bodies)
	}
	return text[1:]
}
