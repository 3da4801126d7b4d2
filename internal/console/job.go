package console

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/console/respond"
)

func (c *Console) jobsPage(r *http.Request) (view, error) {
	all, err := c.letters.Jobs(r.Context())
	return view{template: "jobs", Title: "Bulk changes", Section: "dead-letters", Data: all}, err
}

func (c *Console) loadJob(r *http.Request) (deadletter.Job, error) {
	id, _ := strconv.ParseInt(r.PathValue("job"), 10, 64) // no job has the id 0
	found, err := c.letters.Jobs(r.Context(), id)
	if err != nil {
		return deadletter.Job{}, err
	}
	if len(found) == 0 {
		return deadletter.Job{}, respond.Problemf(http.StatusNotFound, "there is no such bulk change: the latest %d are kept", deadletter.KeptJobs)
	}
	return found[0], nil
}

func (c *Console) stopJob(r *http.Request) (view, error) {
	record, err := c.loadJob(r)
	if err != nil {
		return view{}, err
	}
	if j := c.jobs.find(record.ID); j != nil {
		j.stop(errStopped)
		return showJob(r, j)
	}
	return view{redirect: jobPath(record.ID)}, c.letters.StopJob(r.Context(), record.ID)
}

func jobPath(id int64) string { return fmt.Sprint("/jobs/", id) }

func showJob(r *http.Request, j *job) (view, error) {
	wait.Sleep(r.Context(), formWait, j.done)
	return seeOther(jobPath(j.Job))
}

type jobPage struct {
	bulkForm
	Job       deadletter.Job
	Here      bool // this replica has the job's diffs and predictions
	Done, All int64
	Left      int64  // letters that it was meant to take, and that are still open
	GoOn      string // the page that counts those
}

// Live reports whether the page will change by itself.
func (p jobPage) Live() bool {
	return p.Job.State.Active() || p.Job.Pending > 0 || p.Verdicts[deadletter.Pending] > 0
}

func (c *Console) jobPage(r *http.Request) (view, error) {
	record, err := c.loadJob(r)
	if err != nil {
		return view{}, err
	}
	j := c.jobs.find(record.ID)
	here := j != nil && !record.Erased
	if here { // after the record, so that a finished job's page has it all
		record.Request.Note = j.Note
		if report := j.Report(); report.Filter.All { // its letters have been selected
			record.Report = report
		}
	}
	if err := c.letters.ReadVerdicts(r.Context(), &record); err != nil {
		return view{}, err
	}
	request := record.Request
	slices.SortFunc(record.Report.Results, deadletter.CompareEditsFirst)
	page := jobPage{bulkForm: formFor(request, record.Report), Job: record, Here: here}
	page.Done, page.All = page.Progress(request.DryRun)
	page.GoOn = withQuery(page.Action, "approval", "", "mode", request.Mode, "rate", page.Rate, "note", request.Note)
	if record.State.EndedEarly() {
		var left deadletter.Report
		left, err = c.letters.Count(r.Context(), request)
		page.Left = left.Selected
	}
	return view{template: "job", Title: sentence(request.Verb), Section: "dead-letters", Data: page}, err
}
