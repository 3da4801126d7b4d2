package console

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/console/respond"
)

const (
	maxResults = 1000 // that the API lists; its counts cover everything
	maxWait    = time.Minute

	// An order holds its receipts to wait for them, and a repair holds all its
	// proposals before it applies any, since each builds on those before it.
	maxHeld      = 100_000
	maxHeldBytes = 64 << 20
)

// An order is a redrive, a repair or a discard, from a form or the API.
type order struct {
	Filter deadletter.Filter `json:"filter"`
	Edit   deadletter.Edit   `json:"edit"`
	Mode   repair.Mode       `json:"mode"`
	Note   string            `json:"note"`
	Rate   float64           `json:"rate"`
	DryRun bool              `json:"dry_run"`
	Wait   duration          `json:"wait"` // for the verdicts

	// Approval is that of a dry run's report. A repair that has guesses needs it.
	Approval string `json:"approval"`

	verb  deadletter.Verb
	actor string
}

type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	wait, err := time.ParseDuration(string(text))
	if err != nil || wait < 0 || wait > maxWait {
		return errors.Invalid("wait must be a duration from 0 to 60s, such as 5s, not %.40q", text)
	}
	*d = duration(wait)
	return nil
}

func (c *Console) postOrder(verb deadletter.Verb) func(*http.Request) (report, error) {
	return func(r *http.Request) (report, error) {
		request, err := decode[struct {
			order
			Filter strictFilter `json:"filter"`
		}](r)
		if err != nil {
			return report{}, err
		}
		o := request.order
		o.Filter, o.verb, o.actor = deadletter.Filter(request.Filter), verb, actorOf(r)
		if r.PathValue("letter") == "" {
			return c.carryOutNow(r.Context(), o)
		}
		letter, err := c.getLetter(r)
		if err != nil {
			return report{}, err
		}
		o.Filter.IDs = []int64{letter.ID}
		return c.carryOutOne(r.Context(), o)
	}
}

func (c *Console) carryOutNow(ctx context.Context, o order) (report, error) {
	t := newTally(maxResults)
	err := c.carryOut(ctx, o, t)
	done := t.report()
	if n := done.Effects[deadletter.Changed]; err != nil && n > 0 {
		problem := respond.ProblemOf(err)
		err = respond.Problemf(problem.Status, "%s (after changing %d; the same request can be sent again)", problem.Message, n)
	}
	return done, err
}

// carryOutOne turns the refusal of its one letter into an error.
func (c *Console) carryOutOne(ctx context.Context, o order) (report, error) {
	done, err := c.carryOutNow(ctx, o)
	for _, result := range done.Results {
		if receipt := result.Receipt; err == nil && receipt != nil && receipt.Effect == deadletter.Refused {
			err = respond.Problemf(http.StatusConflict, "%s", receipt.Reason)
		}
	}
	return done, err
}

func (c *Console) carryOut(ctx context.Context, o order, t *tally) error {
	switch {
	case o.verb != deadletter.Redrive && !o.Edit.IsZero():
		return errors.Invalid("only a redrive takes an edit")
	case o.verb != deadletter.Repair && o.Mode != "":
		return errors.Invalid("only a repair takes a mode")
	}
	selection, err := c.letters.Select(ctx, o.verb, o.Filter)
	if err != nil {
		return err
	}
	t.selected(selection)
	var sent []deadletter.Receipt
	each := func(r deadletter.Receipt) error {
		if t.receipt(r); o.Wait > 0 && r.Token != uuid.Nil && len(sent) < maxHeld {
			sent = append(sent, r)
		}
		return nil
	}
	given := deadletter.Order{Filter: selection.Filter, Edit: o.Edit, Actor: o.actor, Note: o.Note, Rate: o.Rate}
	switch {
	case o.verb == deadletter.Repair:
		var proposals []deadletter.Proposal
		if proposals, err = c.propose(ctx, given.Filter, o, t); err == nil && !o.DryRun {
			_, err = c.letters.Apply(ctx, given, proposals, each)
		}
	case o.verb == deadletter.Redrive && o.DryRun:
		err = c.letters.DryRun(ctx, given.Filter, o.Edit, t.trial)
	case o.verb == deadletter.Redrive:
		_, err = c.letters.Redrive(ctx, given, each)
	case !o.DryRun:
		_, err = c.letters.Discard(ctx, given, each)
	}
	if !o.DryRun {
		defer c.summary.forget()
	}
	if err != nil {
		return err
	}
	return c.await(ctx, sent, time.Duration(o.Wait), t.verdict)
}

var errHeldEnough = errors.New("enough proposals for one order")

func (c *Console) propose(ctx context.Context, f deadletter.Filter, o order, t *tally) (held []deadletter.Proposal, err error) {
	count, weight, guesses := 0, 0, sha256.New()
	err = c.letters.Propose(ctx, f, deadletter.RepairOptions{Mode: o.Mode}, func(p deadletter.Proposal) error {
		if count == maxHeld || weight >= maxHeldBytes {
			return errHeldEnough
		}
		if t.proposal(p); !o.DryRun {
			held = append(held, p)
		}
		if p.Fixed != nil && p.Guess {
			guesses.Write([]byte(fingerprint(p)))
		}
		count, weight = count+1, weight+weigh(p)
		return nil
	})
	if errors.Is(err, errHeldEnough) {
		t.stoppedShort()
	} else if err != nil {
		return nil, err
	}
	approval := hex.EncodeToString(guesses.Sum(nil)[:16])
	switch {
	case t.report().Guesses == 0:
	case o.DryRun:
		t.offer(approval)
	case o.Approval != approval:
		return nil, respond.Problemf(http.StatusConflict, "these guesses are not the ones that were approved: make a dry run, and send its approval")
	}
	return held, nil
}

// fingerprint names a proposal's letter and exact edit.
func fingerprint(p deadletter.Proposal) string {
	e := p.Edit()
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%d %q %q %q %q", p.ID, e.Aggregate, e.AggregateID, e.Command, e.Body)))
}

func weigh(p deadletter.Proposal) int {
	weight := len(p.Summary) + len(p.Edit().Body)
	for _, step := range p.Steps {
		weight += len(step.Before) + len(step.After)
	}
	for _, e := range p.Events {
		weight += len(e.Data)
	}
	return weight
}

// await takes the end of the wait for no failure: the rest are reported as pending.
func (c *Console) await(ctx context.Context, sent []deadletter.Receipt, wait time.Duration, each func(deadletter.Verdict) error) error {
	if len(sent) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err := c.letters.Wait(ctx, sent, each); ctx.Err() == nil {
		return err
	}
	return nil
}
