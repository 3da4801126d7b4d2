package console

import (
	"net/http"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/console/ingress"
)

// formWait is how long a form's answer waits for the change that it has started,
// so that the next page usually shows the end of it.
const formWait = 2 * time.Second

func bulkRequest(r *http.Request) (deadletter.Request, error) {
	filter, filterErr := filterOf(r)
	rate, rateErr := integer(r, "rate", 0)
	filter.All = true // the operator approves the count
	request := deadletter.Request{
		Verb: deadletter.Verb(r.FormValue("verb")), Actor: actorOf(r), Filter: filter, Mode: repair.Mode(r.FormValue("mode")),
		Note: r.FormValue("note"), Rate: float64(rate), DryRun: r.FormValue("dry_run") != "",
		WithEarlier: r.FormValue("earlier") == "take", Overtake: r.FormValue("earlier") == "overtake", Approval: r.FormValue("approval"),
	}
	if request.Verb != deadletter.Discard {
		request.Wait = ingress.MaxWait
	}
	return request, errors.Join(filterErr, rateErr)
}

// A bulkForm is a form that starts a bulk change, with the report that the operator approves.
type bulkForm struct {
	deadletter.Report
	Request deadletter.Request
	Count   int64  // of the letters that the form's button takes
	Action  string // holds the filter and the approval
	Recount string // the page that counts the same letters
	Back    string
}

func formFor(request deadletter.Request, report deadletter.Report) bulkForm {
	form := bulkForm{Report: report, Request: request, Count: report.Planned}
	earlier := ""
	switch {
	case request.WithEarlier:
		earlier = "take"
	case request.Overtake:
		earlier = "overtake"
	}
	form.Recount = withQuery(filterURL("/bulk", report.Filter), "verb", request.Verb)
	form.Action = withQuery(form.Recount, "earlier", earlier, "approval", report.Approval)
	form.Back = withQuery(filterURL("/dead-letters", report.Filter), "through", "", "failed_by", "")
	return form
}

type bulkPage struct {
	bulkForm
	Causes deadletter.Grouping
}

func (c *Console) bulkPage(r *http.Request) (view, error) {
	request, err := bulkRequest(r)
	if err != nil {
		return view{}, err
	}
	report, err := c.letters.Count(r.Context(), request)
	if err != nil {
		return view{}, err
	}
	page := bulkPage{bulkForm: formFor(request, report)}
	if request.Verb == deadletter.Repair {
		page.Count = report.Selected // only the preview has a plan
	}
	open := report.Filter
	open.Status = deadletter.Open
	page.Causes, err = c.letters.Groups(r.Context(), open, defaultLimit)
	page.Causes.Groups = slices.DeleteFunc(page.Causes.Groups, func(g deadletter.Group) bool {
		return g.Code == errors.CodeRejected && report.RejectionsLeftOut > 0 || g.Code == errors.CodeIDConflict && report.ConflictsLeftOut > 0
	})
	return view{template: "bulk", Title: sentence(request.Verb), Section: "dead-letters", Data: page}, err
}

func (c *Console) startBulk(r *http.Request) (view, error) {
	request, err := bulkRequest(r)
	if err != nil {
		return view{}, err
	}
	if request.Approval == "" && !request.DryRun {
		return view{}, errors.Invalid("a bulk change must come from the page that counts its dead letters, and a repair from its preview")
	}
	j, err := c.jobs.start(&deadletter.Operation{Request: request, MaxResults: jobResults}, c.runOperation)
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
	wait.Sleep(r.Context(), formWait, j.done)
	return seeOther("/jobs/" + j.id)
}

type jobPage struct {
	bulkForm
	Self     string
	Finished bool
	Stopped  bool
	Problem  error
}

func (c *Console) jobPage(r *http.Request) (view, error) {
	j, err := c.jobs.find(r.PathValue("job"))
	if err != nil {
		return view{}, err
	}
	page := jobPage{Self: r.URL.Path, Finished: j.finished()}
	page.bulkForm = formFor(j.operation.Request, j.operation.Report()) // after Finished, so that the last page has it all
	if page.Finished && j.err != nil {
		page.Stopped = j.stopped.Err() != nil
		if !page.Stopped {
			page.Problem = j.err
		}
	}
	return view{template: "job", Title: sentence(j.operation.Verb), Section: "dead-letters", Data: page}, nil
}
