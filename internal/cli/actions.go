package cli

import (
	"context"
	"fmt"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/wire"
)

func (e *Env) actions(ctx context.Context) (action.Store, error) {
	pool, err := e.Pool(ctx)
	return action.Store{Pool: pool, Namespace: e.Namespace()}, err
}

type aggregateFilter struct {
	Aggregate   givenText `group:"Filters" env:"-" placeholder:"NAME" help:"A kind of aggregate, such as account."`
	AggregateID givenText `group:"Filters" env:"-" name:"id" aliases:"aggregate-id" placeholder:"ID" help:"An aggregate's id, not escaped."`
}

func aggregateCell(aggregate, id string) string {
	if aggregate+id == "" {
		return "-"
	}
	return wire.Printable(event.StreamID{Aggregate: aggregate, ID: id}.String(), nameCellBytes)
}

type actionsCmd struct {
	Of    aggregateFilter `embed:""`
	Limit limitFlag       `embed:""`
}

func (c *actionsCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	records := listing[action.Record]{
		headings: []any{"TIME", "ACTION", "BY", "AGGREGATE", "TARGET", "NOTE"}, none: "No action matches.",
		row: func(r action.Record) []any {
			return []any{stamp(r.ActedAt), r.Action, r.Actor, aggregateCell(r.Aggregate, r.AggregateID), wire.Printable(r.Target, messageCellBytes), r.Note}
		},
	}
	return printPages(env, c.Limit, records, func(after int64, limit int) ([]action.Record, int64, error) {
		listing, err := store.List(ctx, action.Filter{Aggregate: string(c.Of.Aggregate), AggregateID: string(c.Of.AggregateID)}, after, limit)
		return listing.Actions, listing.Next, err
	})
}

// actionFlags are common to the subcommands whose work `actions` lists.
type actionFlags struct {
	Who actorFlag `embed:""`

	All    bool   `env:"-" help:"Take everything, with no filter."`
	DryRun bool   `env:"-" help:"Show what would be taken, and change nothing."`
	Yes    bool   `env:"-" short:"y" help:"Do not ask first."`
	Note   string `env:"-" placeholder:"TEXT" help:"Why, for the record."`
}

func (f *actionFlags) by() action.By { return action.By{Actor: f.Who.name(), Note: f.Note} }

func (f *actionFlags) check(narrowed bool, noun string) error {
	if narrowed == f.All {
		return program.Usagef("say which %ss to take, or else give --all, but not both", noun)
	}
	return asUsage(f.by().Check())
}

// An itemChange is a subcommand that changes timers or held messages.
type itemChange[T action.Item] struct {
	verb, done, noun string // such as "Cancel", "Cancelled" and "timer"
	warning          string // why it asks first; empty if it need not
	listing          listing[T]
	narrowed         bool
	plan             func() (action.Plan[T], error)
	apply            func(context.Context, action.Plan[T], action.By) (action.Result[T], error)
}

// run exits with 1 if anything that was named or approved has gone meanwhile.
func (c itemChange[T]) run(ctx context.Context, env *Env, flags *actionFlags) error {
	if err := flags.check(c.narrowed, c.noun); err != nil {
		return err
	}
	plan, err := c.plan()
	if err != nil {
		return asUsage(err)
	}
	result := plan.Result
	if !env.JSON {
		if err := c.listing.print(env, plan.Items, true); err != nil {
			return err
		}
	}
	if more := plan.Count - len(plan.Items); more > 0 {
		env.Notef("And %d more.\n", more)
	}
	if flags.DryRun {
		env.Notef("Dry run: nothing was changed. It would take %s.\n", count(plan.Count, c.noun))
	} else {
		if c.warning != "" && !flags.Yes && plan.Count > 0 {
			if err := askApproval(ctx, env, fmt.Sprintf("%s %s %s?", c.warning, c.verb, count(plan.Count, c.noun))); err != nil {
				return err
			}
		}
		result, err = c.apply(ctx, plan, flags.by())
		env.Notef("%s %s.\n", c.done, count(result.Count, c.noun))
	}
	if err == nil && env.JSON {
		err = env.PrintJSON(result)
	}
	if err != nil || len(result.Gone) == 0 {
		return err
	}
	env.Notef("%s had gone already, or did not match: %v\n", count(len(result.Gone), c.noun), result.Gone[:min(len(result.Gone), action.Shown)])
	return program.ErrFinding
}
