package consumer

import (
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
)

const (
	// snapshotEvery is the most events that a load should have to fold.
	snapshotEvery    = 128
	maxSnapshotBytes = 16 << 20
)

// writes are the rows of one commit.
type writes struct {
	events    []event.Record
	snapshots []eventsql.Snapshot
	entries   []*journal.Entry
	letters   []journal.DeadLetter
	reopened  []*journal.Entry
	resolved  []uuid.UUID
	messages  []outgoing.Message
	unmarked  []journal.Key

	// repeats means that commands will be acked for what the journal already says.
	repeats bool

	projected  []*engine.Writes
	deliveries *subscription.Deliveries
}

func (w *writes) empty() bool {
	return len(w.entries)+len(w.resolved)+len(w.messages)+len(w.unmarked) == 0 && !w.repeats
}

func (r *Runner) collect(d *round, changes []engine.Read) *writes {
	w := &writes{events: make([]event.Record, 0, len(d.steps)), entries: make([]*journal.Entry, 0, len(d.steps)), deliveries: d.deliveries}
	for _, s := range d.steps {
		c := s.command
		if d.kind == suspect && (s.kind == stepDecide || s.kind == stepEarly) {
			w.unmarked = append(w.unmarked, c.key)
		}
		w.repeats = w.repeats || s.kind == stepDuplicate || s.kind == stepVoid
		switch {
		case s.kind == stepForward:
			w.messages = append(w.messages, *c.forward)
		case s.kind == stepDuplicate && c.redrive != nil:
			w.resolved = append(w.resolved, c.redrive.Token)
		case s.recorded():
			r.collectDecision(w, s)
		}
	}
	for _, change := range changes {
		if snapshot, ok := r.snapshot(change); ok {
			w.snapshots = append(w.snapshots, snapshot)
		}
	}
	return w
}

func (r *Runner) collectDecision(w *writes, s *step) {
	c, decision := s.command, s.call.result()
	w.entries = append(w.entries, &s.entry)
	w.events = append(w.events, decision.Events...)
	if decision.Writes != nil {
		w.projected = append(w.projected, decision.Writes)
	}
	for _, m := range decision.Messages {
		w.messages = append(w.messages, r.outgoing(c.key.Stream, m))
	}
	switch action := s.ruling.action; {
	case action == ack && c.redrive != nil:
		w.resolved = append(w.resolved, c.redrive.Token)
	case action == deadLetter && c.redrive != nil:
		w.reopened = append(w.reopened, &s.entry)
	case action == deadLetter:
		letter := journal.DeadLetter{Entry: &s.entry, Subject: c.origin, Headers: c.garbled, GivenID: c.givenID}
		if letter.Subject == "" {
			letter.Subject = r.config.Namespace.Subject(r.config.Namespace.ParseAddress(c.subject))
		}
		if letter.Headers == nil {
			letter.Headers = wire.EncodeHeaders(c.headers, r.allowed)
		}
		w.letters = append(w.letters, letter)
	}
}

// snapshot returns a stream's new snapshot, if it is due for one.
func (r *Runner) snapshot(change engine.Read) (eventsql.Snapshot, bool) {
	state := change.After
	if state.Version < snapshotEvery {
		return eventsql.Snapshot{}, false
	}
	if _, costly := r.states.costly.GetIfPresent(state.Stream); !costly && state.Version/snapshotEvery == change.Before.Version/snapshotEvery {
		return eventsql.Snapshot{}, false
	}
	aggregate := state.Stream.Aggregate
	data, err := r.registry.Snapshot(state)
	if err == nil && len(data) <= maxSnapshotBytes {
		return eventsql.Snapshot{Stream: state.Stream, Version: state.Version, Shape: r.registry.Shape(aggregate), State: data}, true
	}
	r.states.costly.Invalidate(state.Stream)
	if _, warned := r.unsnapshotted.LoadOrStore(aggregate, true); !warned {
		r.log.Warn("cannot snapshot an aggregate, so loading it folds all its events", "aggregate", aggregate, "bytes", len(data), "error", err)
	}
	return eventsql.Snapshot{}, false
}

func (w *writes) queue(b *pgx.Batch, schema postgres.Schema) error {
	if err := journal.QueueAppend(b, schema, w.entries); err != nil {
		return err
	}
	eventsql.QueueEvents(b, schema, w.events)
	eventsql.QueueSnapshots(b, schema, w.snapshots)
	journal.QueueDeadLetters(b, schema, w.letters)
	journal.QueueReopen(b, schema, w.reopened)
	journal.QueueResolve(b, schema, w.resolved)
	outgoing.Queue(b, schema, w.messages)
	for _, key := range w.unmarked {
		journal.QueueClearMarkers(b, schema, key)
	}
	return nil
}
