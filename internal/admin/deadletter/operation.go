package deadletter

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"slices"
	"sync"

	"github.com/google/uuid"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// ErrNotApproved means that a request no longer comes to what its approval covers.
var ErrNotApproved = errors.New("these letters and edits are not the ones that were approved, so nothing was changed: count them or make a dry run again")

// An Operation is one run of a request, with the callbacks through which the
// command line or the console follows it. Every callback is optional.
type Operation struct {
	Request

	// OnSelected is called once the letters are chosen, before any handler runs.
	OnSelected func(Report)

	// Approve is asked once the plan is complete, except in a dry run. An error from
	// it means that nothing is written. With Approve or an Approval, a repair is held
	// in memory whole, up to a limit. Otherwise it goes in parts, and has no limit.
	Approve func(Report) error

	// OnResult is called with a letter's result after each of its steps: its
	// proposal or prediction, its receipt, and its verdict.
	OnResult func(Result) error

	MaxResults int  // that the report keeps
	EditsFirst bool // the report keeps guesses and other edits in preference to earlier letters
	MaxAwaited int  // how many verdicts are waited for; 0 for all

	maxMatches int // how many letters the filter may select; 0 for all

	mu     sync.Mutex // guards report
	report Report
}

// A run is the working state of an operation.
type run struct {
	*Service
	*Operation

	selected []selected // in the order of their ids
	plan     hash.Hash  // of the planned letters and their edits

	limiter  *rate.Limiter
	pageSize int
	backlog  *backlog // as the commits leave it

	awaited   []Receipt
	proposals map[int64]*Proposal // of the awaited letters
}

// Run carries out an operation: it selects the letters, plans what to do with
// each, has the plan approved, commits exactly that plan a page at a time, and
// waits for the verdicts. After an error the report says how far it got.
func (s *Service) Run(ctx context.Context, o *Operation) error {
	r, err := s.start(ctx, o)
	if err != nil {
		return err
	}
	if o.OnSelected != nil {
		o.OnSelected(o.Report())
	}
	switch {
	case o.Verb == Repair:
		return r.repair(ctx)
	case o.DryRun && o.Verb == Redrive:
		return r.predict(ctx)
	case o.DryRun:
		return nil
	}
	if err := r.approve(); err != nil {
		return err
	}
	for page := range slices.Chunk(r.selected, r.pageSize) {
		changes, err := r.changesFor(ctx, page)
		if err != nil {
			return err
		}
		if err := r.apply(ctx, changes); err != nil {
			return err
		}
	}
	return r.await(ctx)
}

// Count returns the report of a request as far as it is known without running a
// handler. That is the whole plan, except for a repair. It takes only the oldest
// letters of a very large selection, and [Report.Filter] then names just those.
func (s *Service) Count(ctx context.Context, request Request) (Report, error) {
	o := &Operation{Request: request, maxMatches: maxHeldLetters}
	o.DryRun = true
	_, err := s.start(ctx, o)
	return o.Report(), err
}

func (s *Service) newRun(o *Operation) *run {
	r := &run{Service: s, Operation: o, plan: sha256.New(), backlog: s.newBacklog(o.Request), proposals: map[int64]*Proposal{}}
	r.limiter, r.pageSize = o.newLimiter()
	r.plan.Write([]byte(o.Verb))
	return r
}

// start selects the letters, and plans a redrive or a discard.
func (s *Service) start(ctx context.Context, o *Operation) (*run, error) {
	if err := s.Check(o.Request); err != nil {
		return nil, err
	}
	r := s.newRun(o)
	if err := r.selectLetters(ctx); err != nil {
		return nil, err
	}
	if o.Verb != Repair {
		for _, l := range r.selected {
			if l.status == Open {
				r.addToPlan(l, r.editFor(l))
			}
		}
		r.sealPlan()
	}
	return r, nil
}

// addToPlan counts a letter that is to be changed, or one that is left out for an earlier letter.
func (r *run) addToPlan(l selected, e Edit) {
	if l.behind != 0 {
		r.updateReport(func(report *Report) { report.OvertakingLeftOut++ })
		return
	}
	r.plan.Write(fmt.Appendf(nil, "%d %d %q %q %q %q\n", l.id, l.failedAt.UnixMicro(), e.Aggregate, e.AggregateID, e.Command, e.Body))
	r.updateReport(func(report *Report) { report.Planned++ })
}

func (r *run) sealPlan() {
	r.updateReport(func(report *Report) { report.Approval = fmt.Sprintf("%.16x", r.plan.Sum(nil)) })
}

func (r *run) approve() error {
	switch report := r.Report(); {
	case r.Approval != "" && r.Approval != report.Approval:
		return ErrNotApproved
	case r.Approve != nil:
		return r.Approve(report)
	}
	return nil
}

// editFor returns the request's edit, which is not for the letters that are only taken along.
func (r *run) editFor(l selected) Edit {
	if !l.matched {
		return Edit{}
	}
	return r.Edit
}

// changesFor returns the redrives or discards of a page of letters.
func (r *run) changesFor(ctx context.Context, page []selected) ([]change, error) {
	letters, err := r.read(ctx, page)
	if err != nil {
		return nil, err
	}
	changes := make([]change, len(page))
	for i, l := range page {
		edit, c := r.editFor(l), &changes[i]
		*c = change{Letter: letters[i], hasEdit: !edit.IsZero(), behind: l.behind}
		c.Status, c.FailedAt = l.status, l.failedAt // so that a letter that has failed again since is refused
		switch {
		case letters[i].Status == "":
			c.refusal = r.Filter.whyMissing()
		case r.Verb == Discard || l.status != Open || l.behind != 0:
		case c.hasEdit && r.config.Registry.IsEventHandler(c.Aggregate):
			c.refusal = "it is an event handler's, and cannot be edited"
		default:
			c.target, err = r.targetOf(ctx, &c.Letter, edit)
			if err := cmp.Or(err, r.checkEditedBody(c.target)); err != nil {
				return nil, err
			}
		}
	}
	return changes, nil
}

func (s *Service) checkEditedBody(t target) error {
	if t.body == nil || !s.config.Registry.Knows(t.Stream.Aggregate, t.command) {
		return nil
	}
	if err := s.config.Registry.Check(t.Stream.Aggregate, t.command, t.body); err != nil {
		return newerr.Handler(errors.CodeInvalid, fmt.Errorf("the edited body would fail too: %w", err))
	}
	return nil
}

// apply commits one page of changes, and records their receipts.
func (r *run) apply(ctx context.Context, changes []change) error {
	if err := r.limiter.WaitN(ctx, len(changes)); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	if len(r.backlog.open) > maxBacklogStreams {
		r.backlog = r.newBacklog(r.Request) // what it knew has been committed, and can be read again
	}
	receipts, err := r.commit(ctx, changes)
	if err != nil {
		return err
	}
	results := make([]Result, len(changes))
	for i, c := range changes {
		results[i] = Result{ID: c.ID, Behind: c.behind, Proposal: c.proposal, Receipt: new(receipts[i])}
		if r.Awaits(receipts[i]) && (r.MaxAwaited == 0 || len(r.awaited) < r.MaxAwaited) {
			r.awaited = append(r.awaited, receipts[i])
			if c.proposal != nil {
				r.proposals[c.ID] = c.proposal
			}
		}
	}
	return r.record(results...)
}

// Awaits reports whether a verdict will follow a receipt.
func (r *Request) Awaits(receipt Receipt) bool {
	return r.Wait > 0 && receipt.Token != uuid.Nil
}
