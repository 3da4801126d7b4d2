package consumer

import (
	"fmt"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// writes are the rows of one commit.
type writes struct {
	// changes has each stream that the decisions depend on, as it was before
	// them and as they leave it.
	changes []engine.Read
	claims  claimChanges

	events    []event.Record
	twins     []engine.Twin // one for each event
	snapshots []eventsql.Snapshot
	entries   []*journal.Entry
	letters   []journal.DeadLetter
	reopened  []*journal.Entry
	resolved  []uuid.UUID
	messages  []outgoing.Message
	unmarked  []journal.Key

	closed    []int64 // obligations
	failures  []obligation.Failure
	outOfTurn bool // an obligation is dropped

	// repeats means that commands will be acked for what the journal already says.
	repeats bool

	placed int64 // the position of the last event, if the commit has given the events theirs
}

func (w *writes) empty() bool {
	return len(w.entries)+len(w.resolved)+len(w.messages)+len(w.unmarked)+len(w.closed)+len(w.failures) == 0 && !w.repeats
}

// collect turns a round's steps into rows.
func (b *batch) collect(r *round) *writes {
	w := &writes{
		changes: changesOf(r.steps, len(r.latest)), claims: claimChangesOf(r.steps),
		events: make([]event.Record, 0, len(r.steps)), twins: make([]engine.Twin, 0, len(r.steps)),
		entries: make([]*journal.Entry, 0, len(r.steps)),
	}
	for _, s := range r.steps {
		c := s.command
		if b.Kind == scheduler.Suspect && (s.kind == stepDecide || s.kind == stepEarly) {
			w.unmarked = append(w.unmarked, c.key)
		}
		w.collectObligation(s)
		w.repeats = w.repeats || s.kind == stepDuplicate || s.kind == stepVoid
		switch {
		case s.kind == stepForward:
			w.messages = append(w.messages, *c.forward)
		case s.kind == stepDuplicate && c.redrive != nil:
			w.resolved = append(w.resolved, c.redrive.Token)
		case s.recorded():
			b.collectDecision(w, s)
		}
	}
	largestEvent := 0
	for i := range w.events {
		largestEvent = max(largestEvent, len(w.events[i].Data))
	}
	for _, change := range w.changes {
		if snapshot, due := b.states.snapshot(change, largestEvent); due {
			w.snapshots = append(w.snapshots, snapshot)
		}
	}
	return w
}

// changesOf includes what a decision to wait has read, although that leaves no row: the wait may be long.
func changesOf(steps []*step, streams int) []engine.Read {
	changes := make([]engine.Read, 0, streams)
	index := make(map[event.StreamID]int, streams)
	for _, s := range steps {
		for _, read := range s.decision.Reads {
			i, seen := index[read.Before.Stream]
			switch {
			case !seen:
				index[read.Before.Stream] = len(changes)
				changes = append(changes, read)
			case read.After != read.Before:
				changes[i].After = read.After
			}
		}
	}
	return changes
}

func (b *batch) collectDecision(w *writes, s *step) {
	c := s.command
	w.entries = append(w.entries, &s.entry)
	w.events, w.twins = append(w.events, s.decision.Events...), append(w.twins, s.decision.Twins...)
	for _, m := range s.decision.Messages {
		w.messages = append(w.messages, toOutbox(b.Namespace, c.key.Stream, m))
	}
	switch action := s.ruling.Action; {
	case action == policy.Ack && c.redrive != nil:
		w.resolved = append(w.resolved, c.redrive.Token)
	case action == policy.DeadLetter && c.redrive != nil:
		w.reopened = append(w.reopened, &s.entry)
	case action == policy.DeadLetter:
		letter := journal.DeadLetter{Entry: &s.entry, Subject: c.origin, GivenID: c.givenID, CloudEvent: c.cloudEvent}
		if letter.Subject == "" {
			letter.Subject = b.Namespace.Subject(b.Namespace.ParseAddress(c.subject))
		}
		letter.Headers = wire.EncodeHeaders(c.headers, b.parser.allowed)
		if c.garbled != nil {
			letter.Headers = wire.MaskHeaders(c.garbled, b.parser.allowed)
		}
		w.letters = append(w.letters, letter)
	}
}

// toOutbox returns the outbox row for a message that an aggregate sends.
func toOutbox(namespace wire.Namespace, from event.StreamID, m engine.Message) outgoing.Message {
	out := outgoing.Message{ID: m.ID, Topic: m.Topic, Key: from.String(), Headers: m.Headers, Body: m.Body, At: m.At, Cancel: m.Cancel}
	if m.Command != "" {
		out.Topic, out.Key = namespace.CommandSubject(m.Stream.Aggregate, m.Command, m.Stream.ID), m.Stream.String()
	}
	if m.Timer != "" {
		out.Timer = fmt.Sprintf("%q %s", from, m.Timer)
	}
	return out
}

// queue adds the statements for all but the events and the claims.
func (w *writes) queue(b *pgx.Batch, schema postgres.Schema) error {
	if err := journal.QueueAppend(b, schema, w.entries); err != nil {
		return err
	}
	eventsql.QueueSnapshots(b, schema, w.snapshots)
	journal.QueueDeadLetters(b, schema, w.letters)
	journal.QueueReopen(b, schema, w.reopened)
	journal.QueueResolve(b, schema, w.resolved)
	outgoing.Queue(b, schema, w.messages)
	obligation.QueueClose(b, schema, w.closed)
	obligation.QueueFailures(b, schema, w.failures)
	for _, key := range w.unmarked {
		journal.QueueClearMarkers(b, schema, key)
	}
	return nil
}
