package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
)

type letterPage struct {
	deadletter.Detail
	Key      journal.Key // of its latest failure
	Seen     string      // the time of its latest failure, which exposes a form that was filled in before that
	Editable bool
	Delivery *delivery // nil unless a reaction or a read model has failed
	Draft    draft
	Edit     deadletter.Edit // how the draft differs from the letter
	Note     string
	Why      string // the note for a discard
	Overtake bool   // the operator has agreed to run it ahead of Behind

	Mode       repair.Mode
	Proposal   *deadletter.Proposal
	Approval   string // of the proposal
	Prediction *deadletter.Prediction
	Problem    error // with what was just asked
}

// A delivery is an event on its way to a reaction or a read model.
type delivery struct {
	To *engine.Subscriber
	Of event.StreamID
}

func (c *Console) deliveryOf(d *deadletter.Detail) *delivery {
	subscriber, aggregate := c.config.Registry.Inbox(d.Aggregate)
	if subscriber == nil {
		return nil
	}
	return &delivery{To: subscriber, Of: event.StreamID{Aggregate: aggregate, ID: d.AggregateID}}
}

func (c *Console) loadLetter(r *http.Request) (*letterPage, error) {
	d, err := c.getLetter(r)
	return &letterPage{
		Detail: d, Key: journal.Key{Stream: d.Stream(), CommandID: cmp.Or(d.NewID, d.CommandID)}, Draft: draftOf(&d),
		Seen: strconv.FormatInt(d.FailedAt.UnixMicro(), 10), Editable: !c.config.Registry.IsEventHandler(d.Aggregate), Delivery: c.deliveryOf(&d),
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
	return view{template: "letter", status: statusOf(page.Problem), Title: fmt.Sprint("Dead letter #", page.ID), Section: "dead-letters", Data: page}
}

// letterBody serves the exact bytes that arrived, or those that one of the letter's actions sent.
func (c *Console) letterBody(r *http.Request) (view, error) {
	d, err := c.getLetter(r)
	if err != nil {
		return view{}, err
	}
	token := r.FormValue("action")
	if token == "" {
		return view{download: &download{fmt.Sprintf("dead-letter-%d.txt", d.ID), d.Body}}, nil
	}
	i := slices.IndexFunc(d.Actions, func(a deadletter.Action) bool { return a.Token.String() == token && a.Body != nil })
	if i < 0 {
		return view{}, respond.Problemf(http.StatusNotFound, "dead letter %d has no such edit", d.ID)
	}
	return view{download: &download{fmt.Sprintf("dead-letter-%d-edited.txt", d.ID), d.Actions[i].Body}}, nil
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

// read takes what the operator has typed. All of a letter's buttons send the one form, so none loses any of it.
func (p *letterPage) read(form url.Values) {
	if original := p.Draft; form.Has("body") && form.Get("action") != "revert" {
		p.Draft = typedDraft(form)
		p.Edit = p.Draft.changes(original)
	}
	p.Mode, p.Note, p.Why, p.Overtake = repair.Mode(form.Get("mode")), form.Get("note"), form.Get("why"), form.Has("overtake")
}

// letterAction answers a failure with the same page, so that no edit is lost.
func (c *Console) letterAction(r *http.Request) (view, error) {
	page, err := c.loadLetter(r)
	if err != nil {
		return view{}, err
	}
	page.read(r.PostForm)
	changed, err := c.actOnLetter(r, page)
	if changed && err == nil {
		return seeOther(fmt.Sprint("/dead-letters/", page.ID))
	}
	page.Problem = err
	return c.showLetter(r.Context(), page), nil
}

// actOnLetter does what the button says, and reports whether that is a change.
func (c *Console) actOnLetter(r *http.Request, page *letterPage) (change bool, err error) {
	ctx, form := r.Context(), r.PostForm
	if form.Get("seen") != page.Seen {
		return false, respond.Problemf(http.StatusConflict, "this command has failed again since the page was loaded: look at it once more")
	}
	request := deadletter.Request{
		Verb: deadletter.Redrive, Actor: actorOf(r), Filter: page.filter(), Edit: page.Edit, Note: page.Note, Overtake: page.Overtake, Wait: formWait,
	}
	switch action := form.Get("action"); action {
	case "revert":
		return false, nil
	case "guess":
		page.Mode = repair.Aggressive
		return false, c.diagnose(ctx, page)
	case "diagnose":
		return false, c.diagnose(ctx, page)
	case "dry-run":
		request.DryRun = true
	case "repair":
		if page.Edited() {
			return false, respond.Problemf(http.StatusConflict, "the repair is of the command as it failed, and you have edited that: redrive your edit, or drop it")
		}
		if form.Get("approval") == "" {
			return false, errors.Invalid("a repair must come from the page that shows it")
		}
		request.Verb, request.Mode, request.Approval = deadletter.Repair, page.Mode, form.Get("approval")
	case "discard":
		request = deadletter.Request{Verb: deadletter.Discard, Actor: request.Actor, Filter: request.Filter, Note: cmp.Or(page.Why, page.Note)}
	default:
		request.Verb = deadletter.Verb(action)
	}
	return !request.DryRun, c.submit(ctx, page, request)
}

// Edited reports whether the editor holds anything but the command as it failed.
func (p *letterPage) Edited() bool { return !p.Edit.IsZero() }

// LastBody returns what an edit of the body is compared with.
func (p *letterPage) LastBody() deadletter.Bytes { return lastBody(&p.Detail) }

// OffersRepair reports whether the main action is the proposed repair. An edit takes its place.
func (p *letterPage) OffersRepair() bool {
	return p.Proposal != nil && p.Proposal.Fixed != nil && !p.Edited()
}

// OffersRedrive reports whether the main action is to redrive what the editor holds.
func (p *letterPage) OffersRedrive() bool {
	return !p.OffersRepair() && (p.Edited() || p.NextStep.Verb == deadletter.Redrive || p.Prediction != nil && p.Prediction.Outcome.Passed())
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
