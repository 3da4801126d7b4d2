package console

import (
	"cmp"
	"net/http"
	"strconv"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/console/respond"
)

// filterOf reads a filter from a query or a form.
func filterOf(r *http.Request) (deadletter.Filter, error) {
	since, sinceErr := timeOf(r, "since")
	until, untilErr := timeOf(r, "until")
	failedBy, failedByErr := timeOf(r, "failed_by")
	through, throughErr := integer(r, "through", 0)
	return deadletter.Filter{
		Cause: r.FormValue("cause"), Code: errors.Code(r.FormValue("code")), Stage: errors.Stage(r.FormValue("stage")),
		Aggregate: r.FormValue("aggregate"), AggregateID: filteredID(r),
		Command: r.FormValue("command"), CommandID: r.FormValue("command_id"),
		Status: deadletter.Status(r.FormValue("status")), Since: since, Until: until, Through: through, FailedBy: failedBy,
	}, errors.Join(sinceErr, untilErr, failedByErr, throughErr)
}

// filterURL is the inverse of filterOf. It gives times and not ages, so that a
// link goes on meaning the same letters.
func filterURL(path string, f deadletter.Filter) string {
	pairs := []any{
		"cause", f.Cause, "code", f.Code, "stage", f.Stage, "aggregate", f.Aggregate, "aggregate_id", f.AggregateID,
		"command", f.Command, "command_id", f.CommandID, "status", f.Status,
	}
	if !f.Since.IsZero() {
		pairs = append(pairs, "since", f.Since.Format(exactTime))
	}
	if !f.Until.IsZero() {
		pairs = append(pairs, "until", f.Until.Format(exactTime))
	}
	if !f.FailedBy.IsZero() {
		pairs = append(pairs, "failed_by", f.FailedBy.Format(exactTime))
	}
	if f.Through > 0 {
		pairs = append(pairs, "through", f.Through)
	}
	return withQuery(path, pairs...)
}

const exactTime = "2006-01-02T15:04:05.999999Z07:00"

func letterID(r *http.Request) (int64, error) {
	id, err := strconv.ParseInt(r.PathValue("letter"), 10, 64)
	if err != nil {
		return 0, respond.Problemf(http.StatusNotFound, "%.40q is not the id of a dead letter", r.PathValue("letter"))
	}
	return id, nil
}

func (c *Console) getLetter(r *http.Request) (deadletter.Detail, error) {
	id, err := letterID(r)
	if err != nil {
		return deadletter.Detail{}, err
	}
	return c.letters.Show(r.Context(), id)
}

func (c *Console) getLetters(r *http.Request) (deadletter.Listing, error) {
	filter, filterErr := filterOf(r)
	limit, limitErr := limitOf(r)
	after, afterErr := integer(r, "cursor", 0)
	if err := errors.Join(filterErr, limitErr, afterErr); err != nil {
		return deadletter.Listing{}, err
	}
	return c.letters.List(r.Context(), filter, deadletter.Page{After: after, Limit: limit, Newest: true})
}

func (c *Console) getCauses(r *http.Request) (deadletter.Grouping, error) {
	filter, filterErr := filterOf(r)
	limit, limitErr := limitOf(r)
	if err := errors.Join(filterErr, limitErr); err != nil {
		return deadletter.Grouping{}, err
	}
	return c.letters.Groups(r.Context(), filter, limit)
}

type repairList struct {
	Repairs []deadletter.RepairCount `json:"repairs"`
}

func (c *Console) getRepairs(r *http.Request) (repairList, error) {
	counts, err := c.letters.RepairCounts(r.Context())
	return repairList{counts}, err
}

// A search is the filter form above both lists of dead letters.
type search struct {
	Filter deadletter.Filter
	Since  string // as it was typed
	Self   string
	Listed bool              // letter by letter, and not by cause
	Group  *deadletter.Group // if the filter names a cause

	Problem  error // with the filter, which the page shows beneath it
	BadSince bool
}

func searchOf(r *http.Request, listed bool) search {
	filter, err := filterOf(r)
	_, sinceErr := timeOf(r, "since")
	return search{
		Filter: filter, Since: r.FormValue("since"), Self: r.URL.RequestURI(), Listed: listed,
		Problem: cmp.Or(err, filter.Validate()), BadSince: sinceErr != nil,
	}
}

// Advised reports whether a verb is the likeliest cure for all that the search matches.
func (s search) Advised(verb deadletter.Verb) bool {
	return s.Group != nil && s.Group.NextStep.Verb == verb
}

// Changeable reports whether the search can have open letters.
func (s search) Changeable() bool {
	return s.Filter.Status != deadletter.Resolved && s.Filter.Status != deadletter.Discarded && s.Filter.Status != deadletter.Redriving
}

// At gives another page the same filter.
func (s search) At(path string) string {
	return withQuery(filterURL(path, s.Filter), "since", s.Since)
}

type causesPage struct {
	search
	deadletter.Grouping
	repairList
}

func (c *Console) causesPage(r *http.Request) (v view, err error) {
	page := causesPage{search: searchOf(r, false)}
	if page.Problem == nil {
		page.Grouping, err = c.getCauses(r)
	}
	if err == nil {
		page.repairList, err = c.getRepairs(r)
	}
	return view{template: "causes", status: statusOf(page.Problem), Title: "Dead letters", Section: "dead-letters", Data: page}, err
}

type lettersPage struct {
	search
	deadletter.Listing
	Closings map[int64]*deadletter.Closing
	Older    bool
}

func (c *Console) lettersPage(r *http.Request) (v view, err error) {
	page := lettersPage{search: searchOf(r, true), Older: r.FormValue("cursor") != ""}
	if page.Problem == nil {
		err = c.findLetters(r, &page)
	}
	return view{template: "letters", status: statusOf(page.Problem), Title: "Dead letters", Section: "dead-letters", Data: page}, err
}

func (c *Console) findLetters(r *http.Request, page *lettersPage) (err error) {
	page.Listing, err = c.getLetters(r)
	if err != nil {
		return err
	}
	page.Closings, err = c.letters.Closings(r.Context(), page.Letters)
	if err != nil || page.Filter.Cause == "" {
		return err
	}
	causes, err := c.getCauses(r)
	if len(causes.Groups) > 0 {
		page.Group = &causes.Groups[0]
	}
	return err
}
