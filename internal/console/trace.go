package console

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/store/journal"
)

const (
	maxRails  = 14   // levels of indentation; a deeper row says its depth
	spanUnits = 1000 // the width of a trace's time axis
)

// traceQuery reads a request's query. The page's own form gives the id and the aggregate as they are typed.
func traceQuery(r *http.Request) (q trace.Query, err error) {
	q.ID = cmp.Or(r.FormValue("id"), typedID(strings.TrimSpace(r.FormValue("typed_id"))))
	if in := cmp.Or(r.FormValue("in"), typedID(strings.TrimSpace(r.FormValue("typed_in")))); in != "" {
		q.In = event.ParseStreamID(in)
	}
	limit, limitErr := integer(r, "limit", trace.DefaultLimit)
	skip, skipErr := integer(r, "skip", 0)
	q.Limit, q.Skip = int(limit), int(skip)
	return q, cmp.Or(limitErr, skipErr)
}

func (c *Console) getTrace(r *http.Request) (*trace.Trace, error) {
	q, err := traceQuery(r)
	if err != nil {
		return nil, err
	}
	return c.history.Traces().Trace(r.Context(), q)
}

// traceURL is the page of a trace.
func traceURL(ref trace.Ref) string {
	if ref.In == (event.StreamID{}) {
		return withQuery("/trace", "id", ref.ID)
	}
	return withQuery("/trace", "id", ref.ID, "in", ref.In)
}

// listURL returns the function that gives a list's page for one aggregate.
func listURL(list string) func(event.StreamID) string {
	return func(s event.StreamID) string { return withQuery(list, "aggregate", s.Aggregate, "aggregate_id", s.ID) }
}

type tracePage struct {
	*trace.Trace
	Wanted  trace.Ref
	In      string // Wanted.In as the form shows it
	Self    string
	Problem error

	Rows         []traceRow
	Began        time.Time
	Took         string
	Open, Failed int // steps that are still to happen, and that have an open dead letter
}

// A traceRow is a step with its place in the drawing.
type traceRow struct {
	*trace.Step
	Depth int
	Rails []string // the line to draw at each level above it: through, none, tee or elbow

	// From and To are the ends of its bar, and Marks its failed attempts, in spanUnits.
	From, To int
	Marks    []int
	After    string // how long after the start of the trace it ended
}

// tracePage shows what is wrong with a query above its form, which keeps what was typed.
func (c *Console) tracePage(r *http.Request) (view, error) {
	q, _ := traceQuery(r) // getTrace reports the error
	page := tracePage{Wanted: q.Ref, Self: r.URL.RequestURI()}
	if q.In != (event.StreamID{}) {
		page.In = showID(strings.TrimSuffix(q.In.String(), "/"))
	}
	v := view{template: "trace", Title: "Trace", Section: "trace", Data: &page}
	if q.ID == "" {
		return v, nil
	}
	t, err := c.getTrace(r)
	if err != nil {
		page.Problem, v.status = err, statusOf(err)
		return v, nil
	}
	page.Trace = t
	page.addRows(t.Steps, nil, 0)
	page.measure(time.Now())
	return v, nil
}

// NotFound reports whether the search went well and found nothing.
func (p *tracePage) NotFound() bool { return errors.CodeOf(p.Problem) == errors.CodeNotFound }

func (p *tracePage) addRows(steps []*trace.Step, rails []string, depth int) {
	for i, s := range steps {
		own, below := "tee", "through"
		if i == len(steps)-1 {
			own, below = "elbow", "none"
		}
		row, next := traceRow{Step: s, Depth: depth}, rails
		if depth > 0 {
			kept := rails[max(len(rails)-maxRails+1, 0):len(rails):len(rails)]
			row.Rails, next = append(kept, own), append(kept, below) //nolint:gocritic // Each gets a copy, since kept has no spare room.
		}
		p.Rows = append(p.Rows, row)
		p.addRows(s.Steps, next, depth+1)
	}
}

// span returns when a step began and ended. One that is still to happen lasts until now.
func span(s *trace.Step, now time.Time) (from, to time.Time) {
	to = cmp.Or(s.Time, s.SentAt)
	switch {
	case s.State.Open():
		to = now
	case s.Timer != nil && s.Timer.By != nil:
		to = s.Timer.By.Time
	}
	from = cmp.Or(s.SentAt, to)
	if len(s.Decisions) > 0 {
		from = cmp.Or(s.SentAt, s.Decisions[0].Time)
	}
	return from, to
}

// measure puts the rows on one axis of time, and counts them.
func (p *tracePage) measure(now time.Time) {
	var ended time.Time
	for _, row := range p.Rows {
		from, to := span(row.Step, now)
		if !from.IsZero() && (p.Began.IsZero() || from.Before(p.Began)) {
			p.Began = from
		}
		if to.After(ended) {
			ended = to
		}
	}
	whole := ended.Sub(p.Began)
	p.Took = showDuration(whole)
	at := func(t time.Time) int {
		return int(spanUnits * min(max(float64(t.Sub(p.Began))/float64(max(whole, 1)), 0), 1))
	}
	for i := range p.Rows {
		row := &p.Rows[i]
		from, to := span(row.Step, now)
		row.From, row.To = at(from), at(to)
		for _, d := range row.Decisions {
			if d.Error != nil {
				row.Marks = append(row.Marks, at(d.Time))
			}
		}
		if row.State.Open() {
			p.Open++
		} else if !to.IsZero() {
			row.After = "+" + showDuration(to.Sub(p.Began))
		}
		if row.State == trace.State(journal.DeadLettered) && slices.ContainsFunc(row.DeadLetters, func(l *trace.Letter) bool { return l.Status == "open" }) {
			p.Failed++
		}
	}
}

// Deep reports whether the row is indented less than its depth.
func (r traceRow) Deep() bool { return r.Depth > maxRails }

func showDuration(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", max(d, 0).Milliseconds())
	case d < time.Minute:
		return fmt.Sprintf("%.1f s", d.Seconds())
	case d < time.Hour:
		return fmt.Sprintf("%.1f min", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("%.1f h", d.Hours())
	}
	return fmt.Sprintf("%.1f days", d.Hours()/24)
}

// stepTone names the colour of a step.
func stepTone(s *trace.Step) string {
	switch {
	case s.Kind == trace.Event:
		return "accent"
	case s.State == trace.Waiting || s.State == trace.Held:
		return "warn"
	case s.State == trace.Published:
		return "good"
	case s.State.Open():
		return "info"
	}
	return tone(string(s.State))
}
