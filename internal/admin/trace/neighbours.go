package trace

import (
	"context"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/journal"
)

// Neighbours are the steps next to a decision and its events, without their own effects.
type Neighbours struct {
	// SentBy is the cause of the command. It is nil for a producer's command that names none,
	// and where Origin says why it is not known.
	SentBy *Link  `json:"sent_by,omitempty"`
	Origin string `json:"origin,omitempty"`

	Sent      []*Step `json:"sent,omitempty"`
	SentCut   *Cut    `json:"sent_cut,omitempty"`
	Reactions []*Step `json:"reactions,omitempty"`
}

// A Centre is a decision with those of its events that are of interest. Either may be missing.
type Centre struct {
	Decision *journal.Entry
	Events   []event.Record
}

// Neighbours returns those of each centre.
func (r Reader) Neighbours(ctx context.Context, centres []Centre) ([]Neighbours, error) {
	all := make([]Neighbours, len(centres))
	err := r.read(ctx, Query{}, func(w *walk) error {
		var steps []*Step
		events := make([][]*Step, len(centres))
		for i, centre := range centres {
			if err := w.surround(ctx, centre.Decision, &all[i]); err != nil {
				return err
			}
			for j := range centre.Events {
				events[i] = append(events[i], w.stepAt(placeOf(start{record: &centre.Events[j]})))
			}
			steps = append(append(steps, all[i].Sent...), events[i]...)
		}
		deliveries, err := w.fill(ctx, steps)
		for i := range all {
			for _, e := range events[i] {
				all[i].Reactions = append(all[i].Reactions, e.Steps...)
			}
		}
		for _, s := range append(steps, deliveries...) {
			s.Steps, s.Cut = nil, nil
		}
		return err
	})
	return all, err
}

// surround finds the cause of a decision, if there is one, and lists its messages.
func (w *walk) surround(ctx context.Context, e *journal.Entry, into *Neighbours) error {
	if e == nil {
		return nil
	}
	above, err := w.causeOfDecision(ctx, e)
	var decision Step
	w.offerMessages(&decision, e)
	into.SentBy, into.Origin, into.Sent, into.SentCut = above.link, above.note, decision.Steps, decision.Cut
	return err
}
