package cli

import (
	"context"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/wire"
)

const (
	// A row of a table shows this much of a producer's text.
	nameCellBytes    = 48
	messageCellBytes = 120
)

type dlqListCmd struct {
	Choose letterFilter `embed:""`

	Group  bool `env:"-" help:"Print the causes, largest first, in place of the letters."`
	Newest bool `env:"-" help:"Start with the newest."`
	Limit  *int `env:"-" placeholder:"N" help:"Print at most this many; 0 for all. The default is 100 on a terminal, and otherwise all."`
}

func (c *dlqListCmd) Run(ctx context.Context, env *Env) error {
	limit, err := limitFlag{c.Limit}.rows(env)
	if err != nil {
		return err
	}
	service, err := deadLetterService(ctx, env, dryRunLimits{}, false)
	if err != nil {
		return err
	}
	if c.Group {
		return asUsage(c.listGroups(ctx, env, service, limit))
	}
	return asUsage(c.listLetters(ctx, env, service, limit))
}

func (c *dlqListCmd) listLetters(ctx context.Context, env *Env, service *deadletter.Service, limit int) error {
	for page := (deadletter.Page{Newest: c.Newest}); ; {
		page.Limit = min(limit, deadletter.MaxLimit)
		listing, err := service.List(ctx, c.Choose.filter(false), page)
		if err != nil {
			return err
		}
		if len(listing.Letters) == 0 && page.After == 0 {
			env.Notef("No dead letters match.\n")
			return nil
		}
		if err := printLetters(env, listing.Letters, page.After == 0); err != nil {
			return err
		}
		page.After, limit = listing.Next, limit-len(listing.Letters)
		if page.After == 0 {
			return nil
		}
		if limit == 0 {
			env.Notef("There are more: use --group to see their causes, or --limit 0 to list all.\n")
			return nil
		}
	}
}

func printLetters(env *Env, letters []deadletter.Letter, first bool) error {
	if env.JSON {
		return printJSONLines(env, letters)
	}
	table := env.Table()
	if first {
		table.Row("ID", "STATUS", "FAILED", "AGGREGATE", "COMMAND", "CODE", "MESSAGE")
	}
	for _, l := range letters {
		table.Row(l.ID, l.Status, stamp(l.FailedAt), wire.Printable(l.Stream().String(), nameCellBytes),
			wire.Printable(l.Command, nameCellBytes), l.Code, wire.Printable(l.Message, messageCellBytes))
	}
	return table.Flush()
}

func (c *dlqListCmd) listGroups(ctx context.Context, env *Env, service *deadletter.Service, limit int) error {
	all, err := service.Groups(ctx, c.Choose.filter(false), min(limit, deadletter.MaxLimit))
	switch {
	case err != nil:
		return err
	case all.Letters == 0:
		env.Notef("No dead letters match.\n")
		return nil
	case env.JSON:
		err = printJSONLines(env, all.Groups)
	default:
		table := env.Table("COUNT", "CAUSE", "STAGE", "COMMAND", "LATEST", "EXAMPLE", "MESSAGE")
		for _, g := range all.Groups {
			table.Row(g.Count, g.Cause, g.Stage, wire.Printable(g.Aggregate+"."+g.Command, nameCellBytes), stamp(g.LastAt), g.Example,
				wire.Printable(g.Pattern, messageCellBytes))
		}
		err = table.Flush()
	}
	env.Notef("%s with %s.", count(int(all.Letters), "dead letter"), count(int(all.Causes), "cause"))
	if int64(len(all.Groups)) < all.Causes {
		env.Notef(" These are the largest %d.", len(all.Groups))
	}
	env.Notef(" Next: %s dlq show %d\n", env.Name, all.Groups[0].Example)
	return err
}

func printJSONLines[T any](env *Env, rows []T) error {
	for _, row := range rows {
		if err := env.PrintJSON(row); err != nil {
			return err
		}
	}
	return nil
}

type dlqStatsCmd struct{}

func (dlqStatsCmd) Run(ctx context.Context, env *Env) error {
	service, err := deadLetterService(ctx, env, dryRunLimits{}, false)
	if err != nil {
		return err
	}
	counts, err := service.RepairCounts(ctx)
	switch {
	case err != nil:
		return err
	case len(counts) == 0:
		env.Notef("Nothing has been repaired yet.\n")
		return nil
	case env.JSON:
		return printJSONLines(env, counts)
	}
	table := env.Table("COUNT", "STAGE", "STRATEGY", "RESULT")
	for _, n := range counts {
		table.Row(n.Count, n.Stage, n.Strategy, n.Result)
	}
	return table.Flush()
}
