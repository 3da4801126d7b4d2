package cli

import (
	"context"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/holds"
	"github.com/settle/settle/internal/wire"
)

type outboxCmd struct {
	List  outboxListCmd  `cmd:"" default:"withargs" help:"List the messages that are held or set aside. This is the default."`
	Show  outboxShowCmd  `cmd:"" help:"Print one of them, with its headers and body."`
	Retry outboxRetryCmd `cmd:"" help:"Have the relay try messages again now, on record."`
	Drop  outboxDropCmd  `cmd:"" help:"Delete messages, on record, and let the rest of their keys go."`
}

type heldFilter struct {
	Topic givenText `group:"Filters" env:"-" placeholder:"TOPIC" help:"A message's topic."`
	Key   givenText `group:"Filters" env:"-" placeholder:"KEY" help:"A message's key, such as order/7."`
	State givenText `group:"Filters" env:"-" placeholder:"STATE" help:"One of held, set_aside."`
}

func (f *heldFilter) filter(ids ...int64) holds.Filter {
	return holds.Filter{IDs: ids, Topic: string(f.Topic), Key: string(f.Key), State: string(f.State)}
}

var heldListing = listing[holds.Message]{
	headings: []any{"MESSAGE", "STATE", "SINCE", "TOPIC", "KEY", "BEHIND", "ERROR"}, none: "No held message matches.",
	row: func(m holds.Message) []any {
		return []any{
			m.ID, m.State, stamp(m.Since), wire.Printable(m.Topic, nameCellBytes), wire.Printable(m.Key, nameCellBytes), m.Behind,
			wire.Printable(m.Error, messageCellBytes),
		}
	},
}

type outboxListCmd struct {
	Choose heldFilter `embed:""`
	Limit  limitFlag  `embed:""`
}

func (c *outboxListCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	service := holds.Service(store)
	err = printPages(env, c.Limit, heldListing, func(after int64, limit int) ([]holds.Message, int64, error) {
		listing, err := service.List(ctx, c.Choose.filter(), after, limit)
		return listing.Messages, listing.Next, err
	})
	if err != nil {
		return err
	}
	refused, err := service.RefusedCommands(ctx)
	if refused.Count > 0 {
		env.Notef("The command stream refuses %s, which the relay sends again every 2 s: %s\n", count(int(refused.Count), "owed command"), refused.Error)
	}
	return err
}

type outboxShowCmd struct {
	ID int64 `arg:"" name:"message" help:"The number of a message, as the list gives it."`
}

func (c *outboxShowCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	m, err := holds.Service(store).Show(ctx, c.ID)
	if err != nil {
		return err
	}
	if env.JSON {
		return env.PrintJSON(m)
	}
	table := env.Table()
	for _, row := range [][]any{
		{"State", m.State},
		{"Since", stamp(m.Since)},
		{"Topic", m.Topic},
		{"Key", m.Key},
		{"Id", m.MessageID},
		{"Refusals", m.Attempts},
		{"Error", m.Error},
		{"Behind it", m.Behind},
		{"Headers", m.Headers},
		{"Body", m.Body},
	} {
		table.Row(row...)
	}
	return table.Flush()
}

type outboxChange struct {
	IDs    []int64     `arg:"" optional:"" name:"messages" help:"Numbers of messages, as the list gives them."`
	Choose heldFilter  `embed:""`
	Flags  actionFlags `embed:""`
}

func (c *outboxChange) run(ctx context.Context, env *Env, change func(holds.Service) itemChange[holds.Message]) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	service, filter := holds.Service(store), c.Choose.filter(c.IDs...)
	chosen := change(service)
	chosen.noun, chosen.listing, chosen.narrowed = "message", heldListing, filter.Narrowed()
	chosen.plan = func() (action.Plan[holds.Message], error) { return service.Plan(ctx, filter) }
	return chosen.run(ctx, env, &c.Flags)
}

type outboxRetryCmd outboxChange

func (c *outboxRetryCmd) Run(ctx context.Context, env *Env) error {
	return (*outboxChange)(c).run(ctx, env, func(s holds.Service) itemChange[holds.Message] {
		return itemChange[holds.Message]{done: "The relay will retry", apply: s.Retry}
	})
}

type outboxDropCmd outboxChange

func (c *outboxDropCmd) Run(ctx context.Context, env *Env) error {
	return (*outboxChange)(c).run(ctx, env, func(s holds.Service) itemChange[holds.Message] {
		return itemChange[holds.Message]{verb: "Drop", done: "Dropped", warning: "A dropped message is deleted, and no copy is kept.", apply: s.Drop}
	})
}
