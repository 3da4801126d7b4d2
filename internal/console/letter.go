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
	Seen     string      // tells a form that was filled in before a later failure
	Editable bool
	Draft    draft
	Note     string

	Mode        repair.Mode
	Proposal    *deadletter.Proposal
	Fingerprint string // of the proposal's edit
	Trial       *deadletter.Trial
	Problem     error // with what was just asked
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

// showLetter diagnoses unasked only where a repair is the likely cure. That
// runs the handler, which for other letters may be the very thing that hangs or crashes.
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

func (c *Console) diagnose(ctx context.Context, page *letterPage) error {
	return c.letters.Propose(ctx, deadletter.Filter{IDs: []int64{page.ID}}, deadletter.RepairOptions{Mode: page.Mode}, func(p deadletter.Proposal) error {
		page.Proposal, page.Fingerprint = &p, fingerprint(p)
		return nil
	})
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
	page.Mode, page.Note = repair.Mode(form.Get("mode")), form.Get("note")
	o := order{Filter: deadletter.Filter{IDs: []int64{page.ID}}, Note: page.Note, Wait: duration(briefly), actor: actorOf(r)}

	switch action := form.Get("action"); {
	case form.Get("seen") != page.Seen:
		err = respond.Problemf(http.StatusConflict, "this command has failed again since the page was loaded: look at it once more")
	case action == "diagnose":
		return c.showLetter(ctx, page.after(c.diagnose(ctx, page))), nil
	case action == "dry-run":
		err = c.letters.DryRun(ctx, o.Filter, page.Draft.changes(original), func(t deadletter.Trial) error { page.Trial = &t; return nil })
		return c.showLetter(ctx, page.after(err)), nil
	case action == "repair":
		err = c.applyRepair(ctx, page, o, form.Get("fingerprint"))
	case action == "redrive", action == "discard":
		o.verb, o.Edit = deadletter.Verb(action), page.Draft.changes(original)
		_, err = c.carryOutOne(ctx, o)
	default:
		err = errors.Invalid("there is no action %.40q", action)
	}
	if err != nil {
		return c.showLetter(ctx, page.after(err)), nil
	}
	return seeOther(fmt.Sprint("/dead-letters/", page.ID))
}

func (p *letterPage) after(err error) *letterPage {
	p.Problem = err
	return p
}

// applyRepair applies only the very edit that the operator was shown.
func (c *Console) applyRepair(ctx context.Context, page *letterPage, o order, shown string) error {
	if err := c.diagnose(ctx, page); err != nil {
		return err
	}
	if page.Proposal.Outcome != repair.Repaired || page.Fingerprint != shown {
		return respond.Problemf(http.StatusConflict, "the repair that was shown no longer applies: look at this letter once more")
	}
	defer c.summary.forget()
	var sent []deadletter.Receipt
	_, err := c.letters.Apply(ctx, deadletter.Order{Actor: o.actor}, []deadletter.Proposal{*page.Proposal}, func(r deadletter.Receipt) error {
		if sent = append(sent, r); r.Effect == deadletter.Refused {
			return respond.Problemf(http.StatusConflict, "%s", r.Reason)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return c.await(ctx, sent, briefly, func(deadletter.Verdict) error { return nil })
}

// A happening is an attempt or an action.
type happening struct {
	Time    time.Time
	Attempt *deadletter.Attempt
	Action  *deadletter.Action
}

// Happenings merges the letter's attempts and actions, newest first.
func (p *letterPage) Happenings() []happening {
	var all []happening
	for i, a := range p.History {
		all = append(all, happening{Time: a.Time, Attempt: &p.History[i]})
	}
	for i, a := range p.Actions {
		all = append(all, happening{Time: a.Time, Action: &p.Actions[i]})
	}
	slices.SortStableFunc(all, func(a, b happening) int { return a.Time.Compare(b.Time) })
	slices.Reverse(all)
	return all
}

// CanGuess reports whether the aggressive mode would try more than the proposal did.
func (p *letterPage) CanGuess() bool {
	return p.Mode != repair.Aggressive && slices.ContainsFunc(p.Proposal.Refusals, func(r repair.Refusal) bool { return r.Guess })
}

// Replayable reports whether the letter names a command that replay can look for.
func (p *letterPage) Replayable() bool { return p.Editable && p.Key.Stream.Validate() == nil }
