package console

import (
	"net/http"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
)

// briefly is how long a form's answer waits for what it has set going, so that
// the next page usually shows the end of it.
const briefly = 2 * time.Second

func bulkOrder(r *http.Request) (order, error) {
	filter, filterErr := filterOf(r)
	rate, rateErr := integer(r, "rate", 0)
	filter.All = true // the operator confirms the count, and Through holds it
	o := order{
		verb: deadletter.Verb(r.FormValue("verb")), actor: actorOf(r), Filter: filter, Mode: repair.Mode(r.FormValue("mode")),
		Note: r.FormValue("note"), Rate: float64(rate), DryRun: r.FormValue("dry_run") != "", Wait: duration(maxWait),
		Approval: r.FormValue("approval"),
	}
	if !slices.Contains([]deadletter.Verb{deadletter.Redrive, deadletter.Repair, deadletter.Discard}, o.verb) {
		return o, errors.Invalid("the verb must be redrive, repair or discard, not %.40q", o.verb)
	}
	return o, errors.Join(filterErr, rateErr)
}

// A bulkForm is a form that gives an order.
type bulkForm struct {
	Verb   deadletter.Verb
	Mode   repair.Mode
	Action string // holds the filter
	Back   string
	Count  int64
}

func formFor(o order, count int64) bulkForm {
	open := o.Filter
	open.Through, open.FailedBy = 0, time.Time{}
	return bulkForm{
		Verb: o.verb, Mode: o.Mode, Count: count,
		Action: withQuery(filterURL("/bulk", o.Filter), "verb", o.verb), Back: filterURL("/dead-letters", open),
	}
}

type bulkPage struct {
	Form      bulkForm
	Selection deadletter.Selection
	Causes    deadletter.Grouping
}

func (c *Console) bulkPage(r *http.Request) (v view, err error) {
	o, err := bulkOrder(r)
	if err != nil {
		return v, err
	}
	var page bulkPage
	if page.Selection, err = c.letters.Select(r.Context(), o.verb, o.Filter); err != nil {
		return v, err
	}
	o.Filter = page.Selection.Filter
	open := o.Filter
	open.Status = deadletter.Open
	page.Causes, err = c.letters.Groups(r.Context(), open, defaultLimit)
	page.Causes.Groups = slices.DeleteFunc(page.Causes.Groups, func(g deadletter.Group) bool {
		return g.Code == errors.CodeRejected && page.Selection.RejectionsLeftOut > 0 ||
			g.Code == errors.CodeIDConflict && page.Selection.ConflictsLeftOut > 0
	})
	page.Form = formFor(o, page.Selection.Count)
	return view{template: "bulk", Title: sentence(o.verb), Section: "dead-letters", Data: page}, err
}

func (c *Console) startBulk(r *http.Request) (view, error) {
	o, err := bulkOrder(r)
	if err != nil {
		return view{}, err
	}
	if o.Filter.Through == 0 {
		return view{}, errors.Invalid("a bulk change must come from the page that counts its dead letters")
	}
	j, err := c.jobs.start(o, c.carryOut)
	if err != nil {
		return view{}, err
	}
	return showJob(r, j)
}

func (c *Console) stopJob(r *http.Request) (view, error) {
	j, err := c.jobs.find(r.PathValue("job"))
	if err != nil {
		return view{}, err
	}
	j.stop()
	return showJob(r, j)
}

func showJob(r *http.Request, j *job) (view, error) {
	select {
	case <-j.done:
	case <-r.Context().Done():
	case <-time.After(briefly):
	}
	return seeOther("/jobs/" + j.id)
}

type jobPage struct {
	report
	Form     bulkForm
	Self     string
	DryRun   bool
	Finished bool
	Stopped  bool
	Problem  error
}

func (c *Console) jobPage(r *http.Request) (view, error) {
	j, err := c.jobs.find(r.PathValue("job"))
	if err != nil {
		return view{}, err
	}
	page := jobPage{Self: r.URL.Path, DryRun: j.order.DryRun, Finished: j.finished()}
	page.report = j.tally.report() // after Finished, so that the last page has it all
	if page.Finished && j.err != nil {
		if page.Stopped = j.stopped.Err() != nil; !page.Stopped {
			page.Problem = j.err
		}
	}
	page.Form = formFor(j.order, page.Selected)
	if j.order.verb == deadletter.Repair {
		page.Form.Count = page.Diagnoses[repair.Repaired]
	}
	return view{template: "job", Title: sentence(j.order.verb), Section: "dead-letters", Data: page}, nil
}
