package deadletter

import (
	"bytes"
	"cmp"
	"context"
	"iter"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A repair holds its proposals in memory until it applies them.
const (
	// One approval covers at most this many letters and bytes.
	maxHeldLetters = 100_000
	maxHeldBytes   = 64 << 20

	// A repair that needs no approval applies its proposals once they reach partBytes or fill a page.
	partBytes = 2 << 20

	// maxPageBytes limits the edits of one transaction.
	maxPageBytes = 8 << 20
)

// A Proposal is the diagnosis of one letter, with an edit if one makes it pass.
type Proposal struct {
	ID int64 `json:"id"`
	repair.Proposal

	// Behind is the id of the earlier open letter that the repair is left out for.
	Behind int64 `json:"behind,omitempty"`

	letter    Letter // as it was diagnosed
	diagnosed bool
	runs      bool // the letter is to be redriven, unless Behind is set
}

// Letter returns the letter as it was diagnosed.
func (p *Proposal) Letter() Letter { return p.letter }

// Edit returns the proposed edit, which is zero unless the outcome is repaired.
func (p *Proposal) Edit() Edit {
	if p.Fixed == nil {
		return Edit{}
	}
	return editTo(*p.Fixed)
}

func editTo(c repair.Command) Edit {
	return Edit{Aggregate: c.Stream.Aggregate, AggregateID: c.Stream.ID, Command: c.Name, Body: append(Bytes{}, c.Body...)}
}

// Runs reports whether applying the proposal redrives its letter, or would but for Behind.
func (p *Proposal) Runs() bool { return p.runs }

func (p *Proposal) size() int {
	size := len(p.Summary) + len(p.Edit().Body)
	for _, step := range p.Steps {
		size += len(step.Before) + len(step.After)
	}
	for _, e := range p.Events {
		size += len(e.Data)
	}
	return size
}

var errHeldEnough = errors.New("one approval covers no more proposals")

// repair diagnoses the selected letters, and applies exactly the proposals that it has reported.
func (r *run) repair(ctx context.Context) error {
	var (
		proposer = r.newProposer(r.Request)
		inParts  = r.Approve == nil && r.Approval == ""
		held     []*Proposal
		size     int
	)
	err := r.eachLetter(ctx, func(s selected, l Letter) error {
		if len(held) == maxHeldLetters || size >= maxHeldBytes {
			return errHeldEnough
		}
		p, err := proposer.propose(ctx, l, r.WithEarlier && s.precedes)
		if err != nil {
			return err
		}
		if p.runs {
			r.addToPlan(selected{id: l.ID, failedAt: l.FailedAt, behind: p.Behind}, p.Edit())
		}
		held, size = append(held, p), size+p.size()
		if err := r.record(Result{ID: p.ID, Behind: p.Behind, Proposal: p}); err != nil {
			return err
		}
		if inParts && (size >= partBytes || len(held) == pageLetters) {
			if !r.DryRun {
				err = r.applyProposals(ctx, held)
			}
			held, size = nil, 0
		}
		return err
	})
	if errors.Is(err, errHeldEnough) {
		r.updateReport(func(report *Report) { report.More = true })
	} else if err != nil {
		return err
	}
	r.sealPlan()
	if r.DryRun {
		return nil
	}
	if err := r.approve(); err != nil {
		return err
	}
	return r.applyProposals(ctx, held)
}

// A proposer diagnoses letters in the order of their ids, and writes nothing.
// Each dry run sees the effects of the redrives that were proposed before it.
type proposer struct {
	*dryRunner
	request Request
	backlog *backlog // as the proposed redrives would leave it
}

func (s *Service) newProposer(request Request) *proposer {
	return &proposer{dryRunner: s.newDryRunner(), request: request, backlog: s.newBacklog(request)}
}

// propose diagnoses a letter, and decides whether it is to be redriven. A letter
// that passes with no edit is redriven only if it is taken along for a later one.
func (r *proposer) propose(ctx context.Context, l Letter, takenAlong bool) (*Proposal, error) {
	p, prediction, err := r.diagnose(ctx, l)
	p.runs = p.Outcome == repair.Repaired || p.Outcome == repair.Redrive && takenAlong
	if err != nil || !p.runs {
		return &p, err
	}
	stream := p.Edit().streamOf(&l)
	if err := r.backlog.load(ctx, r.config.Pool, stream); err != nil {
		return nil, err
	}
	p.Behind = r.backlog.ahead(stream, l.ID)
	switch {
	case p.Behind != 0:
		p.Summary += " It is left out: " + whyBehind(p.Behind) + "."
		return &p, nil
	case prediction.Outcome == Duplicate:
		p.Summary += " It is a copy of a command that has been applied by then, and would change nothing."
	case p.Outcome == repair.Redrive:
		p.Summary += " It is taken along, before a later letter of its aggregate."
	}
	r.backlog.remove(l.ID)
	return &p, r.keep(prediction)
}

func undiagnosed(l Letter, reason string) Proposal {
	return Proposal{ID: l.ID, letter: l, Proposal: repair.Proposal{
		Outcome: repair.Unrepaired, Stage: l.Stage, Summary: "Not diagnosed: " + reason + ".", Steps: []repair.Step{},
	}}
}

// diagnose also returns the dry run of the command that the proposal would redrive.
func (r *proposer) diagnose(ctx context.Context, l Letter) (p Proposal, prediction Prediction, err error) {
	switch reason := r.whyNoDryRun(&l); {
	case l.Status == "":
		return undiagnosed(l, r.request.Filter.whyMissing()), prediction, nil
	case reason != "":
		return undiagnosed(l, reason), prediction, nil
	case l.Status == Redriving:
		return undiagnosed(l, "it is being redriven"), prediction, nil
	}
	c, err := r.content(ctx, l.ID)
	if err != nil {
		return p, prediction, err
	}
	if problem := r.headerProblem(c.headers); problem != nil {
		return undiagnosed(l, wire.Printable(problem.Error(), maxNoteBytes)+
			". A redrive leaves that out, which could change what the command means, so edit and redrive it by hand"), prediction, nil
	}
	var tried repair.Command
	try := func(ctx context.Context, command repair.Command) (_ engine.Decision, err error) {
		tried = command
		prediction, err = r.try(ctx, &l, c, editTo(command))
		return prediction.result.Decision, err
	}
	p = Proposal{ID: l.ID, letter: l, diagnosed: true}
	p.Proposal, err = repair.Propose(ctx,
		repair.Subject{
			Stream: l.Stream(), Command: l.Command, Body: c.body,
			Failure: &engine.Failure{Code: l.Code, Class: l.Class, Stage: l.Stage, Message: l.Message},
		},
		repair.Options{
			Registry: r.config.Registry, Mode: r.request.Mode, MaxBody: r.config.MaxBody, DryRun: try, SimilarIDs: r.similarIDs, Assist: r.request.Assist,
		})
	if fixed := p.Fixed; fixed != nil && (tried.Stream != fixed.Stream || tried.Name != fixed.Name || !bytes.Equal(tried.Body, fixed.Body)) {
		_, err = try(ctx, *fixed)
	}
	return p, prediction, err
}

// headerProblem says why a redrive would not carry all that the producer's
// headers say, such as the command's id or the version that it expects.
func (s *Service) headerProblem(block []byte) error {
	allowed := s.config.Registry.AllowedHeaders()
	envelope := wire.ReadEnvelope(wire.DecodeHeaders(block), allowed)
	return cmp.Or(wire.CheckHeaders(block, allowed), envelope.IDProblem, envelope.Problem)
}

// applyProposals redrives the letters that the proposals run, adds all of them to
// the repair counts, and waits for the verdicts.
func (r *run) applyProposals(ctx context.Context, proposals []*Proposal) error {
	for page := range pagesOf(proposals, r.pageSize) {
		var (
			changes    []change
			unrepaired []repairEntry
		)
		for _, p := range page {
			if p.diagnosed && p.Outcome != repair.Repaired {
				unrepaired = append(unrepaired, p.entries()...)
			}
			if !p.runs {
				continue
			}
			t, err := r.targetOf(ctx, &p.letter, p.Edit())
			if err != nil {
				return err
			}
			changes = append(changes, change{Letter: p.letter, target: t, hasEdit: p.Fixed != nil, proposal: p, behind: p.Behind})
		}
		if len(changes) > 0 {
			if err := r.apply(ctx, changes); err != nil {
				return err
			}
		}
		if len(unrepaired) > 0 {
			b := postgres.NewPinnedBatch()
			r.queueEntries(b, unrepaired)
			if err := r.send(ctx, "count repairs", b); err != nil {
				return err
			}
		}
	}
	return r.await(ctx)
}

// pagesOf splits proposals into pages, by their count and by their bytes.
func pagesOf(proposals []*Proposal, letters int) iter.Seq[[]*Proposal] {
	return func(yield func([]*Proposal) bool) {
		from, size := 0, 0
		for i, p := range proposals {
			size += p.size()
			if i+1-from == letters || size >= maxPageBytes || i+1 == len(proposals) {
				if !yield(proposals[from : i+1]) {
					return
				}
				from, size = i+1, 0
			}
		}
	}
}
