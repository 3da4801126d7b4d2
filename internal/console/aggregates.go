package console

import (
	"cmp"
	"net/http"
	"strconv"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/store/eventsql"
)

type aggregateList struct {
	Aggregates []timeline.Head `json:"aggregates"`
	Next       string          `json:"next,omitempty"`
}

func (c *Console) findAggregates(r *http.Request, aggregate, prefix string) (list aggregateList, err error) {
	limit, err := limitOf(r)
	if err != nil {
		return list, err
	}
	list.Aggregates, err = c.history.Find(r.Context(), aggregate, prefix, r.FormValue("cursor"), limit+1)
	if len(list.Aggregates) > limit {
		list.Aggregates, list.Next = list.Aggregates[:limit], list.Aggregates[limit-1].AggregateID
	}
	return list, err
}

func (c *Console) getAggregates(r *http.Request) (aggregateList, error) {
	return c.findAggregates(r, r.PathValue("aggregate"), r.FormValue("prefix"))
}

func (c *Console) getState(r *http.Request) (timeline.State, error) {
	version, err := integer(r, "version", eventsql.Latest)
	if err != nil {
		return timeline.State{}, err
	}
	return c.history.State(r.Context(), streamOf(r), version)
}

func (c *Console) getTimeline(r *http.Request) (timeline.Page, error) {
	limit, err := limitOf(r)
	if err != nil {
		return timeline.Page{}, err
	}
	page, err := c.history.Page(r.Context(), streamOf(r), r.FormValue("cursor"), limit)
	c.history.AddQueues(r.Context(), c.js, &page)
	return page, err
}

// streamOf reads an aggregate's address from the path of the API, or the query of a page.
// A form gives the id as typed_id, since a browser rewrites the line breaks in a field.
func streamOf(r *http.Request) event.StreamID {
	id := cmp.Or(r.PathValue("id"), r.FormValue("id"), typedID(r.FormValue("typed_id")))
	return event.StreamID{Aggregate: cmp.Or(r.PathValue("aggregate"), r.FormValue("aggregate")), ID: id}
}

type aggregatesPage struct {
	aggregateList
	Kinds  []string
	Wanted event.StreamID
	Self   string
}

func (c *Console) aggregatesPage(r *http.Request) (v view, err error) {
	page := aggregatesPage{Wanted: streamOf(r), Self: r.URL.RequestURI()}
	for _, a := range c.config.Registry.Aggregates() {
		page.Kinds, page.Wanted.Aggregate = append(page.Kinds, a.Name), cmp.Or(page.Wanted.Aggregate, a.Name)
	}
	page.aggregateList, err = c.findAggregates(r, page.Wanted.Aggregate, page.Wanted.ID)
	if err != nil {
		return v, err
	}
	if len(page.Aggregates) == 1 && page.Aggregates[0].AggregateID == page.Wanted.ID {
		return seeOther(timelineURL(page.Wanted))
	}
	return view{template: "aggregates", Title: "Aggregates", Section: "aggregates", Data: page}, nil
}

type timelinePage struct {
	timeline.Page
	Stream       event.StreamID
	State        timeline.State
	StateProblem error
	Shown        string // the version that was asked for, as it was typed
	Self         string
	Cursor       string // empty on the first page
}

// timelinePage shows the history even if this build cannot fold it, since that
// is when an operator needs it most.
func (c *Console) timelinePage(r *http.Request) (v view, err error) {
	page := timelinePage{Stream: streamOf(r), Self: r.URL.RequestURI(), Cursor: r.FormValue("cursor")}
	page.Page, err = c.getTimeline(r)
	if err != nil {
		return v, err
	}
	if page.Version > 0 {
		page.State, page.StateProblem = c.getState(r)
		page.Shown = cmp.Or(r.FormValue("version"), strconv.FormatInt(page.Version, 10))
	}
	return view{template: "timeline", Title: showID(page.Stream), Section: "aggregates", Data: page}, nil
}
