package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

type letterPage struct {
	deadletter.Detail
	Key      journal.Key // of its latest failure
	Seen     string      // the time of its latest failure, which exposes a form that was filled in before that
	Editable bool
	Draft    draft
	Note     string
	Overtake bool // the operator has agreed to run it ahead of Behind

	Mode       repair.Mode
	Proposal   *deadletter.Proposal
	Approval   string // of the proposal
	Prediction *deadletter.Prediction
	Problem    error // with what was just asked
}

// A draft is the editor's fields.
type draft struct{ Aggregate, AggregateID, Command, Body string }

// asTyped does to text what a browser's text area would.
var asTyped = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\x00", "\uFFFD")

func draftOf(d *deadletter.Detail) draft {
	body := d.Body
	if d.EditedBody != nil {
		body = d.EditedBody
	}
	return draft{
		Aggregate: wire.Printable(d.Aggregate, maxLine), AggregateID: wire.Printable(d.AggregateID, maxLine),
		Command: wire.Printable(d.Command, maxLine), Body: asTyped.Replace(strings.ToValidUTF8(string(body), "\uFFFD")),
	}
}

// changes leaves out each field that the operator left alone, so that it keeps
// its exact bytes, which a form cannot carry.
func (d draft) changes(from draft) (e deadletter.Edit) {
	changed := func(now, before string) string {
		if now == before {
			return ""
		}
		return now
	}
	e.Aggregate, e.AggregateID, e.Command = changed(d.Aggregate, from.Aggregate), changed(d.AggregateID, from.AggregateID), changed(d.Command, from.Command)
	if d.Body != from.Body {
		e.Body = append(deadletter.Bytes{}, d.Body...)
	}
	return e
}

func (c *Console) loadLetter(r *http.Request) (*letterPage, error) {
	d, err := c.getLetter(r)
	return &letterPage{
		Detail: d, Key: journal.Key{Stream: d.Stream(), CommandID: cmp.Or(d.NewID, d.CommandID)}, Draft: draftOf(&d),
		Seen: strconv.FormatInt(d.FailedAt.UnixMicro(), 10), Editable: !c.config.Registry.IsEventHandler(d.Aggregate),
	}, err
}

func (c *Console) letterPage(r *http.Request) (view, error) {
	page, err := c.loadLetter(r)
	if err != nil {
		return view{}, err
	}
	return c.showLetter(r.Context(), page), nil
}

// showLetter diagnoses a letter unasked only where a repair is the likely cure.
// A diagnosis runs the handler, and for other letters that may hang or crash.
func (c *Console) showLetter(ctx context.Context, page *letterPage) view {
	if page.Proposal == nil && page.Editable && page.NextStep.Verb == deadletter.Repair {
		page.Problem = cmp.Or(page.Problem, c.diagnose(ctx, page))
	}
	v := view{template: "letter", Title: fmt.Sprint("Dead letter #", page.ID), Section: "dead-letters", Data: page}
	if page.Problem != nil {
		v.status = respond.ProblemOf(page.Problem).Status
	}
	return v
}

// filter matches the page's letter until it fails again.
func (p *letterPage) filter() deadletter.Filter {
	return deadletter.Filter{IDs: []int64{p.ID}, FailedBy: p.FailedAt}
}

// diagnose proposes a repair. If an earlier letter holds that back, the page says
// so, and shows the repair that would run ahead of it.
func (c *Console) diagnose(ctx context.Context, page *letterPage) error {
	request := deadletter.Request{Verb: deadletter.Repair, Filter: page.filter(), Mode: page.Mode, DryRun: true, Overtake: page.Behind != 0}
	report, err := c.change(ctx, request)
	if err != nil {
		return err
	}
	if behind := report.Results[0].Behind; behind != 0 { // the repair goes to another aggregate
		page.Behind = behind
		return c.diagnose(ctx, page)
	}
	page.Proposal, page.Approval = report.Results[0].Proposal, report.Approval
	return nil
}

// submit runs a request for the page's letter, and puts its result on the page.
func (c *Console) submit(ctx context.Context, page *letterPage, request deadletter.Request) error {
	report, err := c.changeOne(ctx, request)
	for _, result := range report.Results {
		page.Prediction, page.Behind = result.Prediction, cmp.Or(result.Behind, page.Behind)
	}
	return err
}

// letterAction answers a failure with the same page, so that no edit is lost.
func (c *Console) letterAction(r *http.Request) (view, error) {
	page, err := c.loadLetter(r)
	if err != nil {
		return view{}, err
	}
	ctx, form, original := r.Context(), r.PostForm, page.Draft
	if form.Has("body") {
		page.Draft = draft{form.Get("aggregate"), form.Get("aggregate_id"), form.Get("command"), asTyped.Replace(form.Get("body"))}
	}
	page.Mode, page.Note, page.Overtake = repair.Mode(form.Get("mode")), form.Get("note"), form.Has("overtake")
	request := deadletter.Request{
		Verb: deadletter.Redrive, Actor: actorOf(r), Filter: page.filter(), Edit: page.Draft.changes(original),
		Note: page.Note, Overtake: page.Overtake, Wait: formWait,
	}
	switch action := form.Get("action"); {
	case form.Get("seen") != page.Seen:
		page.Problem = respond.Problemf(http.StatusConflict, "this command has failed again since the page was loaded: look at it once more")
	case action == "diagnose":
		page.Problem = c.diagnose(ctx, page)
		return c.showLetter(ctx, page), nil
	case action == "dry-run":
		request.DryRun = true
		page.Problem = c.submit(ctx, page, request)
		return c.showLetter(ctx, page), nil
	case action == "repair" && form.Get("approval") == "":
		page.Problem = errors.Invalid("a repair must come from the page that shows it")
	case action == "repair":
		request.Verb, request.Mode, request.Approval = deadletter.Repair, page.Mode, form.Get("approval")
		page.Problem = c.submit(ctx, page, request)
	case action == "discard":
		request.Verb, request.Wait, request.Overtake = deadletter.Discard, 0, false
		page.Problem = c.submit(ctx, page, request)
	default:
		request.Verb = deadletter.Verb(action)
		page.Problem = c.submit(ctx, page, request)
	}
	if page.Problem != nil {
		return c.showLetter(ctx, page), nil //nolint:nilerr // The page shows the problem.
	}
	return seeOther(fmt.Sprint("/dead-letters/", page.ID))
}

// A historyItem is an attempt or an action.
type historyItem struct {
	Time    time.Time
	Attempt *deadletter.Attempt
	Action  *deadletter.Action
}

// HistoryItems merges the letter's attempts and actions, newest first.
func (p *letterPage) HistoryItems() []historyItem {
	var all []historyItem
	for i, a := range p.History {
		all = append(all, historyItem{Time: a.Time, Attempt: &p.History[i]})
	}
	for i, a := range p.Actions {
		all = append(all, historyItem{Time: a.Time, Action: &p.Actions[i]})
	}
	slices.SortStableFunc(all, func(a, b historyItem) int { return a.Time.Compare(b.Time) })
	slices.Reverse(all)
	return all
}

// CanGuess reports whether the aggressive mode would try more than the proposal did.
func (p *letterPage) CanGuess() bool {
	return p.Mode != repair.Aggressive && slices.ContainsFunc(p.Proposal.Refusals, func(r repair.Refusal) bool { return r.Guess })
}

// Replayable reports whether the letter names a command that replay can look for.
func (p *letterPage) Replayable() bool { return p.Editable && p.Key.Stream.Validate() == nil }
