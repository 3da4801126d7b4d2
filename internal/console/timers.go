package console

import (
	"context"
	"net/http"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/timers"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/console/respond"
)

const timerGone = "the timer has fired, or has been replaced or withdrawn"

func (c *Console) timers() timers.Service { return timers.Service(c.actions()) }

// A timerFilter is a [timers.Filter] as a request gives it.
type timerFilter struct {
	IDs         []int64          `json:"ids"`
	Aggregate   string           `json:"aggregate"`
	AggregateID string           `json:"aggregate_id"`
	Name        string           `json:"name"`
	Command     string           `json:"command"`
	DueBefore   timespec.Instant `json:"due_before"`
}

func (f timerFilter) filter() timers.Filter {
	return timers.Filter{IDs: f.IDs, Aggregate: f.Aggregate, AggregateID: f.AggregateID, Name: f.Name, Command: f.Command, DueBefore: f.DueBefore.At}
}

func (f timerFilter) Narrowed() bool { return f.filter().Narrowed() }

func timerFilterOf(r *http.Request) (timers.Filter, error) {
	before, err := timeOf(r, "due_before")
	return timers.Filter{
		Aggregate: r.FormValue("aggregate"), AggregateID: filteredID(r), Name: r.FormValue("name"), Command: r.FormValue("command"), DueBefore: before,
	}, err
}

func (c *Console) getTimers(r *http.Request) (timers.Listing, error) {
	filter, err := timerFilterOf(r)
	if err != nil {
		return timers.Listing{}, err
	}
	limit, err := limitOf(r)
	if err != nil {
		return timers.Listing{}, err
	}
	return c.timers().List(r.Context(), filter, r.FormValue("cursor"), limit)
}

func (c *Console) fireTimers() itemChange[timerFilter, timers.Timer] {
	return itemChange[timerFilter, timers.Timer]{
		verb: action.FireTimer, final: true, list: "/timers", gone: timerGone, apply: c.timers().Fire,
		plan: func(ctx context.Context, f timerFilter) (action.Plan[timers.Timer], error) {
			return c.timers().Plan(ctx, f.filter())
		},
	}
}

func (c *Console) cancelTimers() itemChange[timerFilter, timers.Timer] {
	change := c.fireTimers()
	change.verb, change.apply = action.CancelTimer, c.timers().Cancel
	return change
}

type timersPage struct {
	tab
	timers.Listing
	Filter timers.Filter
}

func (c *Console) timersPage(r *http.Request) (view, error) {
	listing, err := c.getTimers(r)
	filter, _ := timerFilterOf(r) // getTimers has checked it
	return tabView("timers", "Timers", timersPage{tabOf(r, "/timers"), listing, filter}), err
}

func (c *Console) timerPage(r *http.Request) (view, error) {
	id, err := numberIn(r, "timer")
	if err != nil {
		return view{}, err
	}
	listing, err := c.timers().List(r.Context(), timers.Filter{IDs: []int64{id}}, "", 1)
	switch {
	case err != nil:
		return view{}, err
	case len(listing.Timers) == 0:
		return view{}, respond.Problemf(http.StatusNotFound, "%s", timerGone)
	}
	return tabView("timer", "Timer", listing.Timers[0]), nil
}
