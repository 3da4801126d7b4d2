package cli

import (
	"context"
	"strings"

	"github.com/settle/settle/internal/admin/doctor"
	"github.com/settle/settle/internal/cli/program"
)

type doctorCmd struct {
	Strict  bool `env:"-" help:"Exit with status 1 for a warning too."`
	MaxBody int  `default:"524288" placeholder:"BYTES" help:"The consumers' limit on a command's body."`
}

func (c *doctorCmd) Run(ctx context.Context, env *Env) error {
	if _, err := env.HostConfig(program.ServeFlags{}); err != nil {
		return err // a URL that is not set is wrong usage, and no finding
	}
	findings := doctor.Examine(ctx, doctor.Target{Namespace: env.Namespace(), MaxBody: c.MaxBody, Postgres: env.UncheckedPool, NATS: env.NATS, API: env.API})
	if err := ctx.Err(); err != nil {
		return err
	}
	counts := map[doctor.Level]int{}
	for _, f := range findings {
		counts[f.Level]++
		if env.JSON {
			if err := env.PrintJSON(f); err != nil {
				return err
			}
			continue
		}
		env.Printf("%-8s %-18s %s\n", f.Level, f.Check, strings.Join(strings.Fields(f.Message), " "))
		if f.Fix != "" {
			env.Printf("%27s %s\n", "fix:", f.Fix)
		}
	}
	env.Notef("Problems: %d. Warnings: %d.\n", counts[doctor.Problem], counts[doctor.Warning])
	if counts[doctor.Problem] > 0 || c.Strict && counts[doctor.Warning] > 0 {
		return program.ErrFinding
	}
	return nil
}
