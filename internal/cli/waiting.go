package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/wire"
)

// listedCauses is how many causes come before a list of waits.
const listedCauses = 10

const noWaitMatches = "Nothing that is waiting matches."

type waitingCmd struct {
	List waitingListCmd `cmd:"" default:"withargs" help:"List what has failed and will be tried again, with its causes. This is the default."`
	Try  waitingTryCmd  `cmd:"" help:"End the backoff of waiting commands, on record."`
}

type waitFilter struct {
	Of        aggregateFilter `embed:""`
	Handler   givenText       `group:"Filters" env:"-" placeholder:"NAME" help:"The name of a command, a reaction, a source or a read model."`
	CommandID givenText       `group:"Filters" env:"-" placeholder:"ID" help:"A command's id."`
	Cause     givenText       `group:"Filters" env:"-" placeholder:"CAUSE" help:"A cause, as the list names it."`
}

func (f *waitFilter) filter() waiting.Filter {
	return waiting.Filter{
		Aggregate: string(f.Of.Aggregate), AggregateID: string(f.Of.AggregateID), Handler: string(f.Handler), CommandID: string(f.CommandID), Cause: string(f.Cause),
	}
}

var (
	causeListing = listing[waiting.Group]{
		headings: []any{"COUNT", "BEHIND", "CAUSE", "HANDLER", "SINCE", "ERROR"},
		row: func(g waiting.Group) []any {
			return []any{g.Count, g.Behind, g.Cause, fmt.Sprint(g.Kind, " ", g.Handler), stamp(g.Since), wire.Printable(g.Pattern, messageCellBytes)}
		},
	}
	waitListing = listing[waiting.Wait]{
		headings: []any{"AGGREGATE", "HANDLER", "STATE", "ATTEMPTS", "BEHIND", "SINCE", "NEXT TRY", "ERROR"}, none: noWaitMatches,
		row: func(w waiting.Wait) []any {
			return []any{
				aggregateCell(w.Aggregate, w.AggregateID), fmt.Sprint(w.Kind, " ", w.Handler), w.State, w.Attempts, w.Behind, stamp(w.Since), describeNextTry(w),
				wire.Printable(w.Error, messageCellBytes),
			}
		},
	}
)

func describeNextTry(w waiting.Wait) string {
	switch {
	case w.HeldBy == waiting.HeldByPause:
		return "paused"
	case w.HeldBy == waiting.HeldByNoConsumer:
		return "no consumer"
	case w.Asked:
		return "now"
	}
	return stamp(w.NextTry)
}

type waitingListCmd struct {
	Choose waitFilter `embed:""`
	Group  bool       `env:"-" help:"Print only the causes, largest first."`
	Limit  limitFlag  `embed:""`
}

func (c *waitingListCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	service, filter := waiting.Service(store), c.Choose.filter()
	if c.Group || !env.JSON {
		if found, err := c.printCauses(ctx, env, service); err != nil || c.Group || !found {
			return asUsage(err)
		}
		env.Printf("\n")
	}
	var queues []waiting.Wait
	err = printPages(env, c.Limit, waitListing, func(after string, limit int) ([]waiting.Wait, string, error) {
		listing, err := service.List(ctx, filter, after, limit)
		if err == nil && filter.AggregateID != "" {
			addQueues(ctx, env, service, listing.Waits)
			queues = append(queues, listing.Waits...)
		}
		return listing.Waits, listing.Next, err
	})
	if err != nil || env.JSON {
		return err
	}
	return printQueues(env, queues)
}

func (c *waitingListCmd) printCauses(ctx context.Context, env *Env, service waiting.Service) (found bool, err error) {
	limit, err := c.Limit.rows(env)
	if err != nil {
		return false, err
	}
	if !c.Group {
		limit = listedCauses
	}
	summary, err := service.Summarise(ctx, c.Choose.filter(), min(limit, waiting.MaxCounted))
	switch {
	case err != nil:
		return false, err
	case summary.Count == 0 && c.Choose.filter().Narrowed():
		env.Notef("%s\n", noWaitMatches)
		return false, nil
	case summary.Count == 0:
		env.Notef("Nothing is waiting.\n")
		return false, nil
	case summary.More:
		env.Notef("Only the oldest %d are counted. ", waiting.MaxCounted)
	}
	env.Notef("%d waiting, with %s, and %d more behind them.\n", summary.Count, count(int(summary.Causes), "cause"), summary.Behind)
	return true, causeListing.print(env, summary.Groups, true)
}

// addQueues leaves the list as it is if NATS cannot be asked, since the rest of it is in PostgreSQL.
func addQueues(ctx context.Context, env *Env, service waiting.Service, list []waiting.Wait) {
	js, err := env.JetStream()
	if err == nil {
		err = service.AddQueues(ctx, js, list)
	}
	if err != nil {
		env.Notef("The commands behind these cannot be listed: %v\n", err)
	}
}

func printQueues(env *Env, list []waiting.Wait) error {
	table := env.Table()
	for _, w := range list {
		if len(w.Queue) > 0 {
			table.Row("BEHIND "+w.Handler, "COMMAND ID", "SINCE")
			env.Printf("\n")
		}
		for _, q := range w.Queue {
			table.Row(q.Command, cmp.Or(q.CommandID, "-"), stamp(q.Since))
		}
		if err := table.Flush(); err != nil {
			return err
		}
	}
	return nil
}

type waitingTryCmd struct {
	Choose waitFilter  `embed:""`
	Flags  actionFlags `embed:""`
}

// Run asks first only if several tries would spend attempts, since that can end in dead letters.
func (c *waitingTryCmd) Run(ctx context.Context, env *Env) error {
	filter := c.Choose.filter()
	if err := c.Flags.check(filter.Narrowed(), "waiting command"); err != nil {
		return err
	}
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	try := func(dryRun bool) (waiting.Result, error) {
		return waiting.Service(store).TryNow(ctx, filter, c.Flags.by(), dryRun)
	}
	if !c.Flags.Yes && !c.Flags.DryRun {
		plan, err := try(true)
		if err == nil && plan.Retrying > 1 {
			err = askApproval(ctx, env, fmt.Sprintf("For %d of them a try spends an attempt. Try %d now?", plan.Retrying, plan.Count))
		}
		if err != nil {
			return asUsage(err)
		}
	}
	result, err := try(c.Flags.DryRun)
	switch {
	case err != nil && result.Count > 0:
		return fmt.Errorf("%w\nup to then, a try was asked for %d", err, result.Count)
	case err != nil:
		return asUsage(err)
	case env.JSON:
		return env.PrintJSON(result)
	case result.Count == 0:
		env.Printf("%s\n", noWaitMatches)
	case result.DryRun:
		env.Printf("Dry run: nothing was changed. It would try %d, of which %d would spend an attempt.\n", result.Count, result.Retrying)
	default:
		env.Printf("Asked for a try of %d. \"%s waiting\" shows what comes of it.\n", result.Count, env.Name)
	}
	if result.Held > 0 {
		env.Notef("Of these, %d are paused or have no consumer, and are tried when that ends.\n", result.Held)
	}
	return nil
}
