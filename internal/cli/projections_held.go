package cli

import (
	"context"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/subscription"
)

type projectionsHeldCmd struct {
	Name string `arg:"" help:"The read model."`
}

func (c *projectionsHeldCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.subscriptions(ctx)
	if err != nil {
		return err
	}
	if env.JSON {
		return store.Omissions(ctx, c.Name, func(o subscription.Omission) error { return env.PrintJSON(o) })
	}
	table := env.Table("EVENT", "STATE", "SINCE", "BY", "REASON")
	err = store.Omissions(ctx, c.Name, func(o subscription.Omission) error {
		table.Row(o.Event, o.State, stamp(o.Since), o.Actor, o.Reason)
		return nil
	})
	if err != nil {
		return err
	}
	return table.Flush()
}

type projectionsSkipCmd struct {
	Name   string    `arg:"" help:"The read model."`
	Events []string  `arg:"" sep:"none" help:"Events as \"projections held\" names them, such as user/ann@3."`
	Note   string    `env:"-" help:"Why, for the record."`
	Undo   bool      `env:"-" help:"Stop skipping them. The next rebuild applies them."`
	Who    actorFlag `embed:""`
}

func (c *projectionsSkipCmd) Run(ctx context.Context, env *Env) error {
	var events []subscription.EventID
	for _, text := range c.Events {
		id, err := subscription.ParseEventID(text)
		if err != nil {
			return program.Usagef("%v", err)
		}
		events = append(events, id)
	}
	store, err := env.subscriptions(ctx)
	if err != nil {
		return err
	}
	outcome := "%s now skips %s, in rebuilds too.\n"
	if c.Undo {
		outcome, err = "The next rebuild of %s applies %s more.\n", store.Unskip(ctx, c.Name, events)
	} else {
		err = store.Skip(ctx, c.Name, events, c.Who.name(), c.Note)
	}
	if err == nil {
		env.Notef(outcome, c.Name, count(len(events), "event"))
	}
	return err
}
