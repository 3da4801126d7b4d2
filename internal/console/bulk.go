package console

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
)

// formWait is how long a form's answer waits for the change that it has started,
// so that the next page usually shows the end of it.
const formWait = 2 * time.Second

// bulkRequest reads all of a request but its rate. It waits for no verdict: a job's page reads those.
func bulkRequest(r *http.Request) (deadletter.Request, error) {
	filter, err := filterOf(r)
	filter.All = true // the operator approves the count
	request := deadletter.Request{
		Verb: deadletter.Verb(r.FormValue("verb")), Actor: actorOf(r), Filter: filter, Mode: repair.Mode(r.FormValue("mode")),
		Note: r.FormValue("note"), DryRun: r.FormValue("dry_run") != "",
		WithEarlier: r.FormValue("earlier") == "take", Overtake: r.FormValue("earlier") == "overtake", Approval: r.FormValue("approval"),
	}
	if r.FormValue("action") == "guess" {
		request.Mode, request.DryRun = repair.Aggressive, true
	}
	return request, err
}

func rateOf(r *http.Request) (float64, error) {
	text := cmp.Or(strings.TrimSpace(r.FormValue("rate")), "0")
	rate, err := strconv.ParseFloat(text, 64)
	if err != nil || rate < 0 || math.IsNaN(rate) || math.IsInf(rate, 0) {
		return 0, errors.Invalid("the rate must be a number of letters a second, such as 40 or 0.5, and is %.40q", text)
	}
	return rate, nil
}

// A bulkForm is a form that starts a bulk change, with the report that the operator approves.
type bulkForm struct {
	deadletter.Report
	Request deadletter.Request
	Count   int64  // of the letters that the form's button takes
	Action  string // holds the filter and the approval
	Recount string // the page that counts the same letters
	Back    string

	Rate        string // as it was typed
	RateProblem error
}

func formFor(request deadletter.Request, report deadletter.Report) bulkForm {
	form := bulkForm{Report: report, Request: request, Count: report.Planned}
	if request.Rate > 0 {
		form.Rate = strconv.FormatFloat(request.Rate, 'f', -1, 64)
	}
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
	page.Rate = r.FormValue("rate")
	_, page.RateProblem = rateOf(r)
	if request.Verb == deadletter.Repair {
		page.Count = report.Selected // only the preview has a plan
	}
	open := report.Filter
	open.Status = deadletter.Open
	page.Causes, err = c.letters.Groups(r.Context(), open, defaultLimit)
	page.Causes.Groups = slices.DeleteFunc(page.Causes.Groups, func(g deadletter.Group) bool {
		return g.Code == errors.CodeRejected && report.RejectionsLeftOut > 0 || g.Code == errors.CodeIDConflict && report.ConflictsLeftOut > 0
	})
	return view{template: "bulk", status: statusOf(page.RateProblem), Title: sentence(request.Verb), Section: "dead-letters", Data: page}, err
}

func (c *Console) startBulk(r *http.Request) (view, error) {
	request, err := bulkRequest(r)
	if err != nil {
		return view{}, err
	}
	if request.Approval == "" && !request.DryRun {
		return view{}, errors.Invalid("a bulk change must come from the page that counts its dead letters, and a repair from its preview")
	}
	request.Rate, err = rateOf(r)
	if err != nil {
		return c.bulkPage(r) // it shows the problem at the field
	}
	if err := c.letters.Check(request); err != nil {
		return view{}, err
	}
	j, err := c.jobs.start(r.Context(), request)
	if err != nil {
		return view{}, err
	}
	return showJob(r, j)
}
