package console

import (
	"context"
	"net/http"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/console/ingress"
	"github.com/settle/settle/internal/console/respond"
)

const (
	maxResults = 1000 // that the API lists; its counts cover everything
	maxAwaited = 100_000
)

// A waitLimit is how long a request of the API waits for verdicts.
type waitLimit time.Duration

func (d *waitLimit) UnmarshalText(text []byte) error {
	wait, err := ingress.ParseWait(string(text))
	*d = waitLimit(wait)
	return err
}

// postChange serves the API's redrive, repair or discard, of one letter or of all that a filter matches.
func (c *Console) postChange(verb deadletter.Verb) func(*http.Request) (deadletter.Report, error) {
	return func(r *http.Request) (deadletter.Report, error) {
		body, err := decode[struct {
			deadletter.Request
			Filter strictFilter `json:"filter"`
			Wait   waitLimit    `json:"wait"`
		}](r)
		if err != nil {
			return deadletter.Report{}, err
		}
		request := body.Request
		request.Verb, request.Actor, request.Filter, request.Wait = verb, actorOf(r), deadletter.Filter(body.Filter), time.Duration(body.Wait)
		if r.PathValue("letter") == "" {
			return c.change(r.Context(), request)
		}
		if len(request.Filter.IDs) > 0 {
			return deadletter.Report{}, errors.Invalid("the path names the dead letter, so the filter takes no ids")
		}
		letter, err := c.getLetter(r)
		if err != nil {
			return deadletter.Report{}, err
		}
		request.Filter.IDs = []int64{letter.ID}
		return c.changeOne(r.Context(), request)
	}
}

// change runs a request while its sender waits.
func (c *Console) change(ctx context.Context, request deadletter.Request) (deadletter.Report, error) {
	operation := &deadletter.Operation{Request: request, MaxResults: maxResults}
	err := c.runOperation(ctx, operation)
	report := operation.Report()
	if n := report.Effects[deadletter.Changed]; err != nil && n > 0 {
		problem := respond.ProblemOf(err)
		err = respond.Problemf(problem.Status, "%s (after changing %d; a request for the rest can be sent)", problem.Message, n)
	}
	return report, err
}

// changeOne turns the refusal of the request's one letter into an error.
func (c *Console) changeOne(ctx context.Context, request deadletter.Request) (deadletter.Report, error) {
	report, err := c.change(ctx, request)
	for _, result := range report.Results {
		receipt := result.Receipt
		if err == nil && result.ID == request.Filter.IDs[0] && receipt != nil && receipt.Effect == deadletter.Refused {
			err = respond.Problemf(http.StatusConflict, "%s", receipt.Reason)
		}
	}
	return report, err
}

func (c *Console) runOperation(ctx context.Context, operation *deadletter.Operation) error {
	if !operation.DryRun {
		defer c.summary.forget()
	}
	operation.MaxAwaited = maxAwaited
	operation.Approve = func(plan deadletter.Report) error {
		if plan.Guesses > 0 && operation.Approval == "" {
			return respond.Problemf(http.StatusConflict, "guesses need approval: make a dry run, and send its approval")
		}
		return nil
	}
	err := c.letters.Run(ctx, operation)
	if errors.Is(err, deadletter.ErrNotApproved) {
		return respond.Problemf(http.StatusConflict, "%v", err)
	}
	return err
}
