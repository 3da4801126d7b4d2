package consumer

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/wire"
)

// settle acts on a round that has been committed.
func (r *Runner) settle(ctx context.Context, d *round) {
	var answers []*step
	for _, s := range d.steps {
		if s.command.replyTo != "" && s.settles() && (s.kind == stepDecide || s.kind == stepDuplicate) {
			answers = append(answers, s)
		}
	}
	r.answer(ctx, answers)

	for _, s := range d.steps {
		subject := s.run.lane.session.ackSubject(s.ticket)
		switch {
		case s.settles():
			r.publish(subject, nil)
		case s.kind == stepConflict:
			s.command.rename()
		default:
			s.run.hold, s.run.waited = new(holdAfter(&s.entry)), s.kind == stepDecide && !s.recorded()
			if s.run.waited { // no commit has checked what it read, and it may be waiting for that to change
				for _, read := range s.call.reads() {
					r.states.cache.Invalidate(read.Before.Stream)
				}
			}
			if s.kind == stepDecide {
				r.publish(subject, fmt.Appendf(nil, `-NAK {"delay":%d}`, max(s.ruling.delay, time.Millisecond)))
			}
		}
		r.logStep(ctx, s)
	}
	r.metrics.observe(d.steps, r.registry)

	for i := range d.turns {
		t := &d.turns[i]
		t.settled += t.taken
		t.stopped, t.pending = t.settled < t.to, t.calling
		if t.hogged {
			t.next = solo
		}
	}
}

// publish sends something whose loss does no harm: a lost ack or nak means a
// redelivery, a lost verdict a resend, and a lost wake-up the next poll.
func (r *Runner) publish(subject string, data []byte) { _ = r.config.NATS.Publish(subject, data) }

func (r *Runner) logStep(ctx context.Context, s *step) {
	if s.kind != stepDecide || s.entry.Failure == nil {
		return
	}
	level := slog.LevelDebug
	if s.ruling.outcome == journal.DeadLettered && r.deadLetterLogs.Allow() {
		level = slog.LevelWarn
	}
	if !r.log.Enabled(ctx, level) {
		return
	}
	// The failure's text may quote the body, so it stays in the journal.
	r.log.LogAttrs(ctx, level, "a command failed",
		slog.String("aggregate", s.entry.Stream.Aggregate), slog.String("aggregate_id", s.entry.Stream.ID),
		slog.String("command", s.entry.Command), slog.String("command_id", s.command.givenID),
		slog.String("code", string(s.entry.Failure.Code)), slog.Int("attempt", s.entry.Attempt),
		slog.String("action", string(s.ruling.action)), slog.Duration("delay", s.ruling.delay),
		slog.String("trace_id", telemetry.TraceID(s.entry.Headers)))
}

// answer sends verdicts to the producers that asked for them.
func (r *Runner) answer(ctx context.Context, steps []*step) {
	var repeats []*step
	for _, s := range steps {
		if s.kind == stepDuplicate {
			repeats = append(repeats, s)
		} else {
			r.reply(s, s.call.result().Events)
		}
	}
	if len(repeats) == 0 {
		return
	}
	var ranges []eventsql.Range
	most := 0
	for _, s := range repeats {
		for _, read := range s.entry.Reads() {
			ranges = append(ranges, eventsql.Range{Stream: read.Stream, After: read.Version, Through: read.Version + int64(read.Appended)})
			most = max(most, read.Appended)
		}
	}
	b := postgres.NewPinnedBatch()
	histories := eventsql.QueueRead(b, r.schema, ranges, most)
	if err := r.send(ctx, r.config.Pool, "load the events of a verdict", b); err != nil {
		r.log.Debug("cannot answer resent commands", "error", err)
		return
	}
	for _, s := range repeats {
		var events []event.Record
		for range s.entry.Reads() {
			events, histories = append(events, histories[0].Events...), histories[1:]
		}
		r.reply(s, events)
	}
}

func (r *Runner) reply(s *step, events []event.Record) {
	e := &s.entry
	verdict := wire.Verdict{
		CommandID: s.command.givenID, Outcome: string(e.Outcome), Duplicate: s.kind == stepDuplicate,
		Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Version: max(e.Version, 0) + int64(e.Appended),
		Events: postgres.Column(events, func(e *event.Record) wire.VerdictEvent {
			return wire.VerdictEvent{Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Version: e.Version, Type: e.Type, Data: e.Data}
		}),
	}
	if f := e.Failure; f != nil {
		verdict.Error = &wire.VerdictError{Code: f.Code, Class: f.Class, Stage: f.Stage, Message: f.Message}
	}
	// A verdict that does not fit loses its events' data, then half its events
	// at a time. The stream has them all.
	for stripped := false; ; stripped = true {
		data, err := json.Marshal(verdict)
		if err == nil && len(data) <= r.maxPayload || len(verdict.Events) == 0 {
			r.publish(s.command.replyTo, data)
			return
		}
		if stripped {
			verdict.Events = verdict.Events[:len(verdict.Events)/2]
		}
		for i := range verdict.Events {
			verdict.Events[i].Data = nil
		}
	}
}
