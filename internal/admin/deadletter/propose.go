package deadletter

import (
	"bytes"
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// RepairOptions say how far a repair may go.
type RepairOptions struct {
	Mode repair.Mode `json:"mode,omitempty"` // conservative if empty

	// Assist is [repair.Options.Assist]. It runs a program, so it never comes from JSON.
	Assist func(ctx context.Context, prompt []byte) ([]byte, error) `json:"-"`
}

// A Proposal is the diagnosis of one letter, with an edit if one makes it pass.
type Proposal struct {
	ID int64 `json:"id"`
	repair.Proposal

	letter    Letter // as it was diagnosed
	diagnosed bool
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

// Propose diagnoses letters in the order of their ids, and writes nothing. Each
// dry run sees the effects of the repairs proposed before it. Give the
// proposals that are approved to [Service.Apply].
func (s *Service) Propose(ctx context.Context, f Filter, options RepairOptions, each func(Proposal) error) error {
	if mode := options.Mode; mode != "" && mode != repair.Conservative && mode != repair.Aggressive {
		return errors.Invalid("the mode must be conservative or aggressive, not %.40q", mode)
	}
	r := s.rehearse()
	missing, err := s.pages(ctx, Repair, f, pageLetters, func(letters []Letter) error {
		for _, l := range letters {
			p, err := r.propose(ctx, l, options)
			if err != nil {
				return err
			}
			if err := each(p); err != nil {
				return err
			}
		}
		return nil
	})
	for _, id := range missing {
		if err == nil {
			err = each(undiagnosed(Letter{ID: id}, f.whyMissing()))
		}
	}
	return err
}

func undiagnosed(l Letter, reason string) Proposal {
	return Proposal{ID: l.ID, letter: l, Proposal: repair.Proposal{
		Outcome: repair.Unrepaired, Stage: l.Stage, Summary: "Not diagnosed: " + reason + ".", Steps: []repair.Step{},
	}}
}

func (r *rehearsal) propose(ctx context.Context, l Letter, options RepairOptions) (Proposal, error) {
	if reason := r.unrunnable(&l); reason != "" {
		return undiagnosed(l, reason), nil
	}
	if l.Status == Redriving {
		return undiagnosed(l, "it is being redriven"), nil
	}
	c, err := r.content(ctx, l.ID)
	if err != nil {
		return Proposal{}, err
	}
	if problem := r.headerProblem(c.headers); problem != "" {
		return undiagnosed(l, problem+". A redrive leaves that out, which could change what the command means, so edit and redrive it by hand"), nil
	}
	var (
		tried repair.Command
		trial Trial
	)
	try := func(ctx context.Context, command repair.Command) (_ engine.Decision, err error) {
		tried = command
		trial, err = r.try(ctx, &l, c, editTo(command))
		return trial.result.Decision, err
	}
	found, err := repair.Propose(ctx,
		repair.Subject{
			Stream: l.Stream(), Command: l.Command, Body: c.body,
			Failure: &engine.Failure{Code: l.Code, Class: l.Class, Stage: l.Stage, Message: l.Message},
		},
		repair.Options{
			Registry: r.config.Registry, Mode: options.Mode, MaxBody: r.config.MaxBody, DryRun: try, Twins: r.twins, Assist: options.Assist,
		})
	p := Proposal{ID: l.ID, Proposal: found, letter: l, diagnosed: true}
	if err != nil || found.Fixed == nil {
		return p, err
	}
	if fixed := *found.Fixed; tried.Stream != fixed.Stream || tried.Name != fixed.Name || !bytes.Equal(tried.Body, fixed.Body) {
		if _, err := try(ctx, fixed); err != nil {
			return p, err
		}
	}
	if trial.Outcome == Duplicate {
		p.Summary += " It is a copy of a command that has been applied by then, and would change nothing."
	}
	return p, r.keep(trial)
}

// headerProblem says why a redrive would not carry all that the producer's
// headers say, such as the command's id or the version that it expects.
func (s *Service) headerProblem(block []byte) string {
	allowed, headers := s.config.Registry.AllowedHeaders(), wire.DecodeHeaders(block)
	if !bytes.Equal(wire.EncodeHeaders(headers, slices.Collect(maps.Keys(headers))), block) {
		return "its headers cannot be read"
	}
	envelope := wire.ReadEnvelope(headers, allowed)
	if err := cmp.Or(envelope.IDProblem, envelope.Problem); err != nil {
		return wire.Printable(err.Error(), maxNoteBytes)
	}
	return ""
}

// Apply redrives, with their edits, those of the proposals that are repairs,
// and adds all of them to the repair counts. It refuses a letter that has
// changed since it was diagnosed. Of the order it uses the actor, the note and
// the rate. See [Service.Redrive] for the rest.
func (s *Service) Apply(ctx context.Context, o Order, proposals []Proposal, each func(Receipt) error) (Totals, error) {
	t := &teller{each: each}
	if err := o.check(); err != nil {
		return t.Totals, err
	}
	proposals = slices.SortedFunc(slices.Values(proposals), func(a, b Proposal) int { return cmp.Compare(a.ID, b.ID) })
	proposals = slices.CompactFunc(proposals, func(a, b Proposal) bool { return a.ID == b.ID })
	limiter, size := o.pace()
	for page := range pagesOf(proposals, size) {
		moves, unrepaired, err := s.planRepairs(ctx, page)
		if err != nil {
			return t.Totals, err
		}
		if err := limiter.WaitN(ctx, len(moves)); err != nil {
			return t.Totals, cmp.Or(ctx.Err(), err)
		}
		receipts, err := s.commit(ctx, Repair, o, moves)
		if err = cmp.Or(err, t.tell(receipts...)); err == nil && len(unrepaired) > 0 {
			b := postgres.NewPinnedBatch()
			s.queueTallies(b, unrepaired)
			err = s.send(ctx, "count repairs", b)
		}
		if err != nil {
			return t.Totals, err
		}
	}
	return t.Totals, nil
}

// pagesOf splits proposals into pages, by their count and by the bytes of their edits.
func pagesOf(proposals []Proposal, size int) iter.Seq[[]Proposal] {
	const maxPageBytes = 8 << 20
	return func(yield func([]Proposal) bool) {
		from, weight := 0, 0
		for i, p := range proposals {
			if p.Fixed != nil {
				weight += len(p.Fixed.Body)
			}
			if i+1-from == size || weight >= maxPageBytes || i+1 == len(proposals) {
				if !yield(proposals[from : i+1]) {
					return
				}
				from, weight = i+1, 0
			}
		}
	}
}

func (s *Service) planRepairs(ctx context.Context, proposals []Proposal) (moves []move, unrepaired []tally, err error) {
	for _, p := range proposals {
		switch {
		case !p.diagnosed:
		case p.Outcome == repair.Repaired:
			m := move{Letter: p.letter, hasEdit: true, changes: p.Steps}
			if m.target, err = s.aim(ctx, &p.letter, p.Edit()); err != nil {
				return nil, nil, err
			}
			moves = append(moves, m)
		default:
			unrepaired = append(unrepaired, p.tallies()...)
		}
	}
	return moves, unrepaired, nil
}
