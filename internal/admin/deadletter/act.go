package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/google/uuid"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

const (
	maxNoteBytes = 1024

	// pagesPerSecond is how finely a rate limit spreads its letters.
	pagesPerSecond = 10
)

// An Order is an operator's wish to change dead letters.
type Order struct {
	Filter Filter  `json:"filter"`
	Edit   Edit    `json:"edit,omitzero"` // for a redrive
	Actor  string  `json:"actor"`         // required
	Note   string  `json:"note,omitempty"`
	Rate   float64 `json:"rate,omitempty"` // letters a second; 0 for no limit
}

// An Effect is what an order did to one letter.
type Effect string

// The effects.
const (
	Changed   Effect = "changed"
	Resent    Effect = "resent"    // it was redriving already, and the same redrive was sent again
	Unchanged Effect = "unchanged" // it was as the order wants it already
	Refused   Effect = "refused"   // see the reason
)

// A Receipt is the answer for one letter.
type Receipt struct {
	ID     int64     `json:"id"`
	Effect Effect    `json:"effect"`
	Status Status    `json:"status,omitempty"` // afterwards; empty if there is no such letter
	Reason string    `json:"reason,omitempty"`
	Token  uuid.UUID `json:"token,omitzero"` // of its redrive, for [Service.Wait]
}

// Totals counts receipts by their effect.
type Totals struct {
	Changed   int64 `json:"changed"`
	Resent    int64 `json:"resent"`
	Unchanged int64 `json:"unchanged"`
	Refused   int64 `json:"refused"`
}

// Add counts a receipt.
func (t *Totals) Add(r Receipt) {
	switch r.Effect {
	case Changed:
		t.Changed++
	case Resent:
		t.Resent++
	case Unchanged:
		t.Unchanged++
	case Refused:
		t.Refused++
	}
}

// Redrive sends letters to the back of their aggregates' queues, in the order
// of their ids. It commits a page at a time, and then calls each, unless nil,
// with its receipts. After an error the totals say how far it got, and the
// same order can be given again.
func (s *Service) Redrive(ctx context.Context, o Order, each func(Receipt) error) (Totals, error) {
	if err := s.checkEdit(o.Edit, o.Filter); err != nil {
		return Totals{}, err
	}
	return s.act(ctx, Redrive, o, each)
}

// Discard closes letters for good, and keeps their bytes. See [Service.Redrive] for the rest.
func (s *Service) Discard(ctx context.Context, o Order, each func(Receipt) error) (Totals, error) {
	if !o.Edit.IsZero() {
		return Totals{}, errors.Invalid("a discard takes no edit")
	}
	return s.act(ctx, Discard, o, each)
}

func (s *Service) act(ctx context.Context, verb Verb, o Order, each func(Receipt) error) (Totals, error) {
	t := &teller{each: each}
	if err := o.check(); err != nil {
		return t.Totals, err
	}
	limiter, size := o.pace()
	missing, err := s.pages(ctx, verb, o.Filter, size, func(letters []Letter) error {
		moves, err := s.plan(ctx, verb, o, letters)
		if err != nil {
			return err
		}
		if err := limiter.WaitN(ctx, len(letters)); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		receipts, err := s.commit(ctx, verb, o, moves)
		return cmp.Or(err, t.tell(receipts...))
	})
	for _, id := range missing {
		err = cmp.Or(err, t.tell(Receipt{ID: id, Effect: Refused, Reason: o.Filter.whyMissing()}))
	}
	return t.Totals, err
}

// A teller counts receipts and hands them on. It counts those after an error
// too, since they are committed.
type teller struct {
	Totals
	each func(Receipt) error
}

func (t *teller) tell(receipts ...Receipt) (err error) {
	for _, r := range receipts {
		if t.Add(r); t.each != nil && err == nil {
			err = t.each(r)
		}
	}
	return err
}

const noSuchLetter = "there is no such dead letter"

// whyMissing says why one of the filter's ids gave no letter.
func (f Filter) whyMissing() string {
	if f.IDs = nil; f.Narrowed() {
		return "no dead letter has that id and matches the filter"
	}
	return noSuchLetter
}

func (o *Order) check() error {
	switch {
	case o.Actor == "":
		return errors.Invalid("an order needs an actor")
	case len(o.Actor) > wire.MaxIDBytes || len(o.Note) > maxNoteBytes:
		return errors.Invalid("the actor may have %d bytes, and the note %d", wire.MaxIDBytes, maxNoteBytes)
	case o.Rate < 0 || math.IsNaN(o.Rate) || math.IsInf(o.Rate, 0):
		return errors.Invalid("the rate must be a number of letters a second, or 0 for no limit")
	}
	o.Actor, o.Note = wire.Printable(o.Actor, math.MaxInt), wire.Printable(o.Note, math.MaxInt)
	return nil
}

// pace returns the order's rate limit, and the size of page that suits it.
func (o *Order) pace() (*rate.Limiter, int) {
	if o.Rate == 0 {
		return rate.NewLimiter(rate.Inf, 0), pageLetters
	}
	size := int(min(max(o.Rate/pagesPerSecond, 1), pageLetters))
	return rate.NewLimiter(rate.Limit(o.Rate), size), size
}

func (s *Service) plan(ctx context.Context, verb Verb, o Order, letters []Letter) ([]move, error) {
	moves := make([]move, len(letters))
	for i := range letters {
		m := &moves[i]
		m.Letter, m.hasEdit = letters[i], !o.Edit.IsZero()
		if verb == Discard || m.Status != Open {
			m.resend = m.Status == Redriving // so it was named by its id
			continue
		}
		if m.hasEdit && s.config.Registry.IsEventHandler(m.Aggregate) {
			m.refusal = "it is an event handler's, and cannot be edited"
			continue
		}
		var err error
		if m.target, err = s.aim(ctx, &m.Letter, o.Edit); err != nil {
			return nil, err
		}
		if registry, t := s.config.Registry, m.target; t.body != nil && registry.Knows(t.Stream.Aggregate, t.command) {
			if err := registry.Check(t.Stream.Aggregate, t.command, t.body); err != nil {
				return nil, newerr.Handler(errors.CodeInvalid, fmt.Errorf("the edited body would fail too: %w", err))
			}
		}
	}
	return moves, nil
}
