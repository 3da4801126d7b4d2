package cli

import (
	"cmp"
	"context"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/timers"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/wire"
)

type timersCmd struct {
	List   timersListCmd   `cmd:"" default:"withargs" help:"List the timers, soonest first. This is the default."`
	Fire   timersFireCmd   `cmd:"" help:"Send timers now, on record."`
	Cancel timersCancelCmd `cmd:"" help:"Delete timers, on record."`
}

type timerFilter struct {
	Of        aggregateFilter  `embed:""`
	Name      givenText        `group:"Filters" env:"-" placeholder:"NAME" help:"A timer's name."`
	Command   givenText        `group:"Filters" env:"-" placeholder:"NAME" help:"The command that it sends."`
	DueBefore timespec.Instant `group:"Filters" env:"-" placeholder:"TIME" help:"Due before a date or an RFC 3339 time, or overdue by an age (5m)."`
}

func (f *timerFilter) filter(ids ...int64) timers.Filter {
	return timers.Filter{
		IDs: ids, Aggregate: string(f.Of.Aggregate), AggregateID: string(f.Of.AggregateID), Name: string(f.Name), Command: string(f.Command), DueBefore: f.DueBefore.At,
	}
}

var timerListing = listing[timers.Timer]{
	headings: []any{"TIMER", "DUE", "AGGREGATE", "NAME", "SENDS"}, none: "No timer matches.",
	row: func(t timers.Timer) []any {
		return []any{
			t.ID, stamp(t.DueAt), aggregateCell(t.Aggregate, t.AggregateID), wire.Printable(cmp.Or(t.Name, "-"), nameCellBytes), wire.Printable(t.Sends(), messageCellBytes),
		}
	},
}

type timersListCmd struct {
	Choose timerFilter `embed:""`
	Limit  limitFlag   `embed:""`
}

func (c *timersListCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	return printPages(env, c.Limit, timerListing, func(after string, limit int) ([]timers.Timer, string, error) {
		listing, err := timers.Service(store).List(ctx, c.Choose.filter(), after, limit)
		return listing.Timers, listing.Next, err
	})
}

type timersChange struct {
	IDs    []int64     `arg:"" optional:"" name:"timers" help:"Numbers of timers, as the list gives them."`
	Choose timerFilter `embed:""`
	Flags  actionFlags `embed:""`
}

func (c *timersChange) run(ctx context.Context, env *Env, change func(timers.Service) itemChange[timers.Timer]) error {
	store, err := env.actions(ctx)
	if err != nil {
		return err
	}
	service, filter := timers.Service(store), c.Choose.filter(c.IDs...)
	chosen := change(service)
	chosen.noun, chosen.listing, chosen.narrowed = "timer", timerListing, filter.Narrowed()
	chosen.plan = func() (action.Plan[timers.Timer], error) { return service.Plan(ctx, filter) }
	return chosen.run(ctx, env, &c.Flags)
}

type timersFireCmd timersChange

func (c *timersFireCmd) Run(ctx context.Context, env *Env) error {
	return (*timersChange)(c).run(ctx, env, func(s timers.Service) itemChange[timers.Timer] {
		return itemChange[timers.Timer]{verb: "Fire", done: "Fired", warning: "A timer that has fired cannot be withdrawn.", apply: s.Fire}
	})
}

type timersCancelCmd timersChange

func (c *timersCancelCmd) Run(ctx context.Context, env *Env) error {
	return (*timersChange)(c).run(ctx, env, func(s timers.Service) itemChange[timers.Timer] {
		return itemChange[timers.Timer]{verb: "Cancel", done: "Cancelled", warning: "A cancelled timer is deleted, and its aggregate is not told.", apply: s.Cancel}
	})
}
