package consumer

import (
	"context"
	"log/slog"

	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/telemetry"
)

// acknowledge acts on a round that has been committed, and records in each lane's
// result how far the lane got.
func (b *batch) acknowledge(ctx context.Context, r *round, w *writes) {
	b.wakeRelay(w)
	b.sendVerdicts(ctx, r.steps)
	for _, s := range r.steps {
		switch {
		case s.acks():
			s.lane.Session.source.Ack(s.queued.Seq, s.queued.Delivery)
		case s.kind == stepConflict:
			s.command.rename(b.Registry)
		case s.kind == stepOrphan:
			s.command.disown(errOrphan)
		case s.kind == stepEarly:
			s.lane.Result.Wait = new(waitAfter(&s.entry))
			b.noteWait(s)
		default:
			b.nak(s)
			b.noteWait(s)
		}
		b.logStep(ctx, s)
	}
	b.metrics.observe(r.steps, b.Registry)

	for _, c := range r.cursors {
		c.Result.Acked, c.Result.Needs = c.at, c.needs
		c.stopped, c.lane.running = c.at < c.to, c.running
		if c.exclusive {
			c.Result.Kind = scheduler.Exclusive
		}
	}
}

func (b *batch) nak(s *step) {
	s.lane.Result.Wait, s.lane.Result.FreeWait = new(waitAfter(&s.entry)), !s.recorded()
	s.lane.Session.source.Nak(s.queued.Seq, s.queued.Delivery, s.ruling.Delay)
}

// wakeRelay tells the relay about a commit.
func (b *batch) wakeRelay(w *writes) {
	wakeUp := outgoing.WakeUp{Placed: w.placed}
	switch {
	case w.outOfTurn:
		wakeUp.Reason = outgoing.WakeForLoss
	case len(w.messages)+len(w.letters)+len(w.reopened)+len(w.resolved) > 0:
		wakeUp.Reason = outgoing.WakeForAll
	case len(w.entries) > 0:
		wakeUp.Reason = outgoing.WakeForEvents
	default:
		return
	}
	b.publish(outgoing.WakeSubject(b.Namespace), wakeUp.Body())
}

// publish sends something whose loss does no harm: a lost verdict means a
// resend, and a lost wake-up the next poll.
func (b *batch) publish(subject string, data []byte) { _ = b.NATS.Publish(subject, data) }

func (b *batch) logStep(ctx context.Context, s *step) {
	if s.kind != stepDecide || s.entry.Failure == nil {
		return
	}
	level := slog.LevelDebug
	if s.ruling.Outcome == journal.DeadLettered && b.failureLog.Allow() {
		level = slog.LevelWarn
	}
	if !b.Logger.Enabled(ctx, level) {
		return
	}
	// The failure's text may quote the body, so it stays in the journal.
	b.Logger.LogAttrs(ctx, level, "a command failed",
		slog.String("aggregate", s.entry.Stream.Aggregate), slog.String("aggregate_id", s.entry.Stream.ID),
		slog.String("command", s.entry.Command), slog.String("command_id", s.command.givenID),
		slog.String("code", string(s.entry.Failure.Code)), slog.Int("attempt", s.entry.Attempt),
		slog.String("action", string(s.ruling.Action)), slog.Duration("delay", s.ruling.Delay),
		slog.String("trace_id", telemetry.TraceID(s.entry.Headers)))
}
