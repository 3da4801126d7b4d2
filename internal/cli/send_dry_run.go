package cli

import (
	"context"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/admin/compose"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/cli/program"
)

// dryRun decides a command with this build, and sends nothing.
func (c *sendCmd) dryRun(ctx context.Context, env *Env, command client.Command) error {
	service, err := deadLetterService(ctx, env, dryRunLimits{MaxBody: c.MaxBody}, false)
	if err != nil {
		return err
	}
	trial, err := service.Try(ctx, compose.AsSent(command))
	switch {
	case err != nil:
		return asUsage(err)
	case env.JSON:
		err = env.PrintJSON(trial)
	default:
		printTrial(env, &trial)
	}
	if err == nil && trial.Error != nil {
		return program.ErrFinding
	}
	return err
}

func printTrial(env *Env, trial *deadletter.Trial) {
	env.Printf("dry run: %s\n", trial.Outcome)
	if trial.Reason != "" {
		env.Printf("  %s\n", trial.Reason)
	}
	if trial.Error != nil {
		env.Printf("  %s: %s\n", trial.Error.Code, trial.Error.Message)
	}
	for _, e := range trial.Events {
		env.Printf("  %s  %d  %s  %s\n", e.Stream, e.Version, e.Type, e.Data)
	}
	for _, m := range trial.Messages {
		env.Printf("  %s  %s\n", m.Describe(), m.Body)
	}
}
