package console

import (
	"context"
	"net/http"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/console/respond"
)

const (
	waitingCauses = 20

	// queueTimeout keeps a silent NATS from hiding what PostgreSQL knows.
	queueTimeout = 3 * time.Second
)

func (c *Console) waits() waiting.Service { return waiting.Service(c.actions()) }

func waitFilterOf(r *http.Request) waiting.Filter {
	return waiting.Filter{
		Aggregate: r.FormValue("aggregate"), AggregateID: filteredID(r), Handler: r.FormValue("handler"),
		CommandID: r.FormValue("command_id"), Cause: r.FormValue("cause"),
	}
}

type waitList struct {
	waiting.Listing
	QueueError string `json:"queue_error,omitempty"` // why the waits of one aggregate lack their queues
}

func (c *Console) getWaits(r *http.Request) (list waitList, err error) {
	filter := waitFilterOf(r)
	limit, err := limitOf(r)
	if err == nil {
		list.Listing, err = c.waits().List(r.Context(), filter, r.FormValue("cursor"), limit)
	}
	if err != nil || filter.AggregateID == "" {
		return list, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), queueTimeout)
	defer cancel()
	if problem := c.waits().AddQueues(ctx, c.js, list.Waits); problem != nil {
		list.QueueError = problem.Error()
	}
	return list, nil
}

func (c *Console) getWaitCauses(r *http.Request) (waiting.Summary, error) {
	limit, err := limitOf(r)
	if err != nil {
		return waiting.Summary{}, err
	}
	return c.waits().Summarise(r.Context(), waitFilterOf(r), limit)
}

func (c *Console) postTry(r *http.Request) (waiting.Result, error) {
	request, by, err := decodeAction[waiting.Filter](r)
	if err != nil {
		return waiting.Result{}, err
	}
	return c.waits().TryNow(r.Context(), request.Filter.value, by, request.DryRun)
}

type waitingPage struct {
	tab
	waitList
	Filter  waiting.Filter
	Summary waiting.Summary
}

func (c *Console) waitingPage(r *http.Request) (_ view, err error) {
	page := waitingPage{tab: tabOf(r, "/waiting"), Filter: waitFilterOf(r)}
	page.waitList, err = c.getWaits(r)
	if err == nil {
		page.Summary, err = c.waits().Summarise(r.Context(), page.Filter, waitingCauses)
	}
	return tabView("waiting", "Waiting", page), err
}

// tryPage asks before all the waits of a cause are tried.
func (c *Console) tryPage(r *http.Request) (_ view, err error) {
	page := waitingPage{tab: tabOf(r, "/waiting/try"), Filter: waitFilterOf(r)}
	page.Summary, err = c.waits().Summarise(r.Context(), page.Filter, waitingCauses)
	return tabView("try", "Try now", page), err
}

func (c *Console) tryNow(r *http.Request) (view, error) {
	filter := waitFilterOf(r)
	if !filter.Narrowed() {
		return view{}, errors.Invalid("choose a cause or a command to try")
	}
	result, err := c.waits().TryNow(r.Context(), filter, action.By{Actor: actorOf(r), Note: r.FormValue("note")}, false)
	if err == nil && result.Count == 0 {
		err = respond.Problemf(http.StatusConflict, "nothing was changed: it is no longer waiting")
	}
	return view{redirect: withQuery("/waiting?"+r.PostFormValue("back"), "done", action.TryNow)}, err
}
