package trace

import (
	"context"
	"fmt"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// A sender is as much of a decision as finds what became of its timers.
type sender struct {
	stream  event.StreamID
	seq     int64
	version int64 // of the stream, after the decision
}

// grow fills in a root and all that came of it, a level at a time.
func (w *walk) grow(ctx context.Context, root *Step) error {
	w.admit(root, false)
	level := []*Step{root}
	for depth := 0; len(level) > 0; depth++ {
		deliveries, err := w.fill(ctx, level)
		if err != nil {
			return err
		}
		var next []*Step
		for _, s := range slices.Concat(level, deliveries) {
			w.offerDeclared(s)
			s.Steps = slices.DeleteFunc(s.Steps, func(effect *Step) bool {
				below := s.belowFocus || s.Focus
				switch {
				case effect.isDelivery(): // it came with its event
					w.admit(effect, below)
					return false
				case effect.Kind != Withdrawal && w.seen[effect.place]:
					return true
				case !w.isNeeded(effect) && (w.left[below] <= 0 || depth == maxDepth):
					w.cut(s, effect)
					return true
				}
				w.admit(effect, below)
				next = append(next, effect)
				return false
			})
		}
		level = next
	}
	return nil
}

func (w *walk) admit(s *Step, belowFocus bool) {
	s.Focus, s.belowFocus = w.isFocus(s), belowFocus
	w.seen[s.place] = true
	w.left[belowFocus]--
}

func (w *walk) isFocus(s *Step) bool {
	return w.focus[s.place] || s.ID != "" && s.ID == w.query.ID && (!w.query.narrowed() || s.Stream == w.query.In)
}

func (w *walk) isNeeded(s *Step) bool { return w.path[s.place] || w.isFocus(s) }

func (w *walk) skipAt(s *Step) int {
	if s.Focus {
		return w.query.Skip
	}
	return 0
}

func (w *walk) cut(s, effect *Step) { s.Cut, w.anyCut = s.Cut.add(effect.index, w.skipAt(s)), true }

// offer gives a step an effect, or counts that as left out if the step has its share.
func (w *walk) offer(s, effect *Step) {
	effect.index = s.effects
	s.effects++
	if skip := w.skipAt(s); w.isNeeded(effect) || skip <= effect.index && effect.index-skip < maxWidth {
		s.Steps = append(s.Steps, effect)
	} else {
		w.cut(s, effect)
	}
}

// offerOutput offers the events and messages of a step's decision.
func (w *walk) offerOutput(s *Step, e *journal.Entry) {
	for _, read := range e.Reads() {
		for i := range int64(read.Appended) {
			w.offer(s, w.stepAt(place{stream: read.Stream, version: read.Version + i + 1, isEvent: true}))
		}
	}
	w.offerMessages(s, e)
}

func (w *walk) offerMessages(s *Step, e *journal.Entry) {
	from := &sender{stream: e.Stream, seq: e.Seq, version: e.Version + int64(e.Appended)}
	for i := range e.Messages {
		effect := messageStep(&e.Messages[i])
		effect.sender, effect.SentAt = from, e.Time
		w.offer(s, effect)
	}
}

func (w *walk) offerDeclared(s *Step) {
	for _, m := range w.declared[s.ID] {
		effect := w.stepAt(placeOf(start{key: m.Key}))
		effect.Origin, effect.SentAt = "its producer gave the step above as its cause", s.Time
		if !w.seen[effect.place] {
			w.offer(s, effect)
		}
	}
}

// stepAt returns a step of which only the place is known.
func (w *walk) stepAt(at place) *Step {
	s := &Step{Link: Link{Kind: Command, Stream: at.stream, Version: at.version}, ID: at.id, place: at}
	if at.isEvent {
		s.Kind = Event
	}
	return s
}

func messageStep(m *engine.Message) *Step {
	s := &Step{Link: Link{Kind: Command, Name: m.Command, Stream: m.Stream}, ID: m.ID, place: place{stream: m.Stream, id: m.ID}}
	s.setBody(m.Body)
	switch {
	case m.Cancel:
		s.Kind, s.Name = Withdrawal, m.Timer
	case m.Command == "":
		s.Kind, s.Name = Message, m.Topic
	}
	if !m.At.IsZero() {
		s.Timer = &Timer{Name: m.Timer, DueAt: m.At}
	}
	return s
}

func eventLink(e *event.Record) Link {
	return Link{Kind: Event, Name: e.Type, Stream: e.Stream, Version: e.Version, Time: e.Time, Ref: Ref{ID: fmt.Sprintf("%s@%d", e.Stream, e.Version)}}
}

// linkTo names the step of a decision.
func (w *walk) linkTo(e *journal.Entry) Link {
	link := Link{Kind: Command, Name: e.Command, Stream: e.Stream, Time: e.Time, Ref: Ref{ID: e.CommandID, In: e.Stream}}
	if version, isDelivery := deliveredVersion(e.Key); isDelivery {
		to, stream := w.subscriberOf(e.Stream)
		link.Kind, link.Name, link.Stream, link.Version = to.kind, to.name, stream, version
	}
	return link
}

// fill says where each step stands, and offers its effects. It does the same for the
// deliveries of the events among them, which it returns.
func (w *walk) fill(ctx context.Context, steps []*Step) ([]*Step, error) {
	var (
		events, others []*Step
		records        []*event.Record
	)
	for _, s := range steps {
		switch s.Kind {
		case Event:
			events, records = append(events, s), append(records, &event.Record{Stream: s.Stream, Version: s.Version})
		case Withdrawal:
			s.Time = s.SentAt
		default:
			others = append(others, s)
		}
	}
	if len(records) > 0 {
		b := postgres.NewPinnedBatch()
		eventlog.QueueLoad(b, w.Schema, records, eventlog.MaxBulkData)
		if err := w.send(ctx, b); err != nil {
			return nil, err
		}
	}
	var candidates []*Step
	for i, s := range events {
		s.Link, s.ID = eventLink(records[i]), records[i].ID.String()
		s.setBody(records[i].Data)
		s.BodyCut = s.BodyCut || records[i].Data == nil
		s.Steps = w.deliveriesOf(records[i])
		candidates = append(candidates, s.Steps...)
	}
	if err := w.fillSent(ctx, slices.Concat(others, candidates)); err != nil {
		return nil, err
	}
	var deliveries []*Step
	for i, s := range events {
		if err := w.keepDeliveries(ctx, s, records[i]); err != nil {
			return nil, err
		}
		deliveries = append(deliveries, s.Steps...)
	}
	return deliveries, nil
}

// fillSent fills in commands, deliveries and messages.
func (w *walk) fillSent(ctx context.Context, steps []*Step) error {
	if len(steps) == 0 {
		return nil
	}
	for _, stage := range []func(context.Context, []*Step) error{w.readDecisions, w.readLetters, w.readQueues, w.readActions, w.explainMissing} {
		if err := stage(ctx, steps); err != nil {
			return err
		}
	}
	return nil
}
