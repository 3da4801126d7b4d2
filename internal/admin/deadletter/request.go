package deadletter

import (
	"cmp"
	"context"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/wire"
)

const (
	maxNoteBytes = 1024

	// pageLetters is how many letters one transaction changes.
	pageLetters = 500

	// pagesPerSecond is how finely a rate limit spreads its letters.
	pagesPerSecond = 10
)

// A Verb is something that can be done to dead letters.
type Verb string

// The verbs.
const (
	Redrive Verb = "redrive" // send them to the back of their aggregates' queues, in the order of their ids
	Discard Verb = "discard" // close them for good, and keep their bytes
	Repair  Verb = "repair"  // diagnose them, and redrive those that an edit makes pass
)

// A Request says what an operator wants done, and to which dead letters. Its
// JSON form is the body of a request to the HTTP API.
type Request struct {
	Verb   Verb        `json:"-"`
	Actor  string      `json:"-"` // required, except in a dry run
	Filter Filter      `json:"filter"`
	Edit   Edit        `json:"edit"` // for a redrive
	Mode   repair.Mode `json:"mode"` // for a repair; conservative if empty
	Note   string      `json:"note"`
	Rate   float64     `json:"rate"` // letters a second; 0 for no limit
	DryRun bool        `json:"dry_run"`

	// A letter is left out if an earlier letter of its aggregate would stay open.
	// WithEarlier takes those earlier letters along. Overtake runs it ahead of them.
	WithEarlier bool `json:"with_earlier"`
	Overtake    bool `json:"overtake"`

	// Approval, if set, is the [Report.Approval] of a count or a dry run. Unless the
	// request still comes to the same letters and edits, it fails with [ErrNotApproved].
	Approval string `json:"approval"`

	// Wait is how long to wait for the verdicts: in all, or with WaitForEach since the latest one.
	Wait        time.Duration `json:"-"`
	WaitForEach bool          `json:"-"`

	// Job is the id of the [Job] that carries the request out, if one does.
	Job int64 `json:"-"`

	// Assist is [repair.Options.Assist]. It runs a program, so it never comes from JSON.
	Assist func(ctx context.Context, prompt []byte) ([]byte, error) `json:"-"`
}

// Check refuses a request that cannot be carried out, whatever is stored.
func (s *Service) Check(r Request) error {
	switch {
	case r.Verb != Redrive && r.Verb != Repair && r.Verb != Discard:
		return errors.Invalid("the verb must be redrive, repair or discard, not %.40q", r.Verb)
	case r.Verb != Redrive && !r.Edit.IsZero():
		return errors.Invalid("only a redrive takes an edit")
	case r.Verb != Repair && r.Mode != "":
		return errors.Invalid("only a repair takes a mode")
	case r.Mode != "" && r.Mode != repair.Conservative && r.Mode != repair.Aggressive:
		return errors.Invalid("the mode must be conservative or aggressive, not %.40q", r.Mode)
	case r.Verb == Discard && (r.WithEarlier || r.Overtake):
		return errors.Invalid("a discard runs nothing, so it neither overtakes earlier letters nor takes them along")
	case r.Verb == Discard && r.Wait != 0:
		return errors.Invalid("a discard runs nothing, so there is no verdict to wait for")
	case r.WithEarlier && r.Overtake:
		return errors.Invalid("either take the earlier letters along or overtake them, not both")
	case r.Actor == "" && !r.DryRun:
		return errors.Invalid("a change needs an actor")
	case len(r.Actor) > wire.MaxIDBytes || len(r.Note) > maxNoteBytes:
		return errors.Invalid("the actor may have %d bytes, and the note %d", wire.MaxIDBytes, maxNoteBytes)
	case r.Rate < 0 || math.IsNaN(r.Rate) || math.IsInf(r.Rate, 0):
		return errors.Invalid("the rate must be a number of letters a second, or 0 for no limit")
	case !r.Filter.Narrowed() && !r.Filter.All:
		return errors.Invalid("say which dead letters to %s: by id, with a filter, or all", r.Verb)
	case r.Filter.Status != "" && r.Filter.Status != Open:
		return errors.Invalid("cannot %s dead letters by the status %.40q: only open ones can be changed", r.Verb, r.Filter.Status)
	}
	return cmp.Or(s.checkEdit(r.Edit, r.Filter), r.Filter.Validate())
}

// newLimiter returns the request's rate limit, and the size of page that suits it.
func (r *Request) newLimiter() (*rate.Limiter, int) {
	if r.Rate == 0 {
		return rate.NewLimiter(rate.Inf, 0), pageLetters
	}
	size := int(min(max(r.Rate/pagesPerSecond, 1), pageLetters))
	return rate.NewLimiter(rate.Limit(r.Rate), size), size
}
