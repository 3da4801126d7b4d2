package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/subscription"
)

type projectionsVerifyCmd struct {
	Name  string `arg:"" help:"The read model."`
	Limit int    `env:"-" default:"20" help:"Rows to show for each table."`
}

// Run exits with 1 if any row differs.
func (c *projectionsVerifyCmd) Run(ctx context.Context, env *Env) error {
	if c.Limit < 1 || c.Limit > 100_000 {
		return program.Usagef("--limit must be from 1 to 100000")
	}
	store, err := env.modelStore(ctx, c.Name)
	if err != nil {
		return err
	}
	bar := &modelBar{env: env, verb: "Verifying"}
	comparisons, err := store.Verify(ctx, c.Name, c.Limit, bar.report)
	bar.Clear()
	switch {
	case err != nil:
	case env.JSON:
		err = printJSONLines(env, comparisons)
	default:
		printComparisons(env, c.Name, comparisons)
	}
	if err == nil && slices.ContainsFunc(comparisons, func(c subscription.Comparison) bool { return c.Differing > 0 }) {
		return program.ErrFinding
	}
	return err
}

func printComparisons(env *Env, model string, comparisons []subscription.Comparison) {
	for _, c := range comparisons {
		if c.Differing == 0 {
			env.Printf("%s equals its events.\n", c.Table)
		} else {
			env.Printf("%s differs from its events in %s. \"%s projections rebuild %s\" replaces it.\n", c.Table, count(int(c.Differing), "row"), env.Name, model)
		}
		for _, d := range c.Differences {
			env.Printf("  live      %s\n  expected  %s\n", cmp.Or(string(d.Live), "no row"), cmp.Or(string(d.Expected), "no row"))
		}
		if len(c.Ignored) > 0 {
			env.Printf("  Not compared, since their defaults differ each time: %s.\n", strings.Join(c.Ignored, ", "))
		}
	}
}
