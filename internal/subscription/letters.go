package subscription

import (
	"context"
	"fmt"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// entry returns the journal entry for an event's dead letter or redrive. These are
// kept as if the event were a command to the model's inbox, so that `dlq` works on them.
func (t *turn) entry(ctx context.Context, c *change, held heldEvent, failure error) (*journal.Entry, error) {
	in := engine.Input{
		Stream:    event.StreamID{Aggregate: engine.InboxName(t.model.Name, c.Stream.Aggregate), ID: c.Stream.ID},
		CommandID: fmt.Sprintf("event-%d-%d", c.Version, t.id), Command: c.Type, Body: []byte("{}"), Time: time.Now().UTC().Truncate(time.Microsecond),
	}
	if held.Redrive != uuid.Nil {
		in.Stream, in.CommandID = event.ParseStreamID(held.Inbox), held.CommandID
	}
	e := journal.NewEntry(&in, &engine.Decision{Err: failure})
	e.Outcome, e.Attempt, e.Build, e.Redrive = journal.Applied, held.Attempts+1, wire.Printable(t.Build, wire.MaxNameBytes), held.Redrive
	if failure != nil {
		e.Outcome = journal.DeadLettered
	}
	err := t.tx.QueryRow(ctx, t.Schema.SQL(`SELECT coalesce(max(n), 0) + 1 FROM settle.journal WHERE stream = $1::text AND command_id = $2::text`),
		e.Stream.String(), e.CommandID).Scan(&e.N)
	return &e, err
}

// queueLetter opens a dead letter for a held event, or opens again the one that was being redriven.
func (t *turn) queueLetter(ctx context.Context, b *pgx.Batch, c *change, held heldEvent) error {
	e, err := t.entry(ctx, c, held, c.err)
	if err != nil {
		return err
	}
	if err := journal.QueueAppend(b, t.Schema, []*journal.Entry{e}); err != nil {
		return err
	}
	t.log().Warn("an event failed in a read model, and holds its aggregate there until its dead letter is closed",
		"read_model", t.model.Name, "event", c.id().String(), "error", c.err)
	if held.Redrive != uuid.Nil {
		journal.QueueReopen(b, t.Schema, []*journal.Entry{e})
		return nil
	}
	subject := wire.Namespace(t.Schema).CommandSubject(e.Stream.Aggregate, e.Command, e.Stream.ID)
	journal.QueueDeadLetters(b, t.Schema, []journal.DeadLetter{{Entry: e, Subject: subject, GivenID: e.CommandID}})
	b.Queue(t.Schema.SQL(`
		UPDATE settle.held_events
		SET letter = (SELECT max(id) FROM settle.dead_letters WHERE stream = $4::text AND journal_id = $5::text AND status = 'open')
		WHERE (copy, stream, version) = ($1::integer, $2::text, $3::bigint)`), t.id, c.Stream.String(), c.Version, e.Stream.String(), e.CommandID)
	return nil
}

// queueClosing settles the dead letters of held events that are being released.
func (t *turn) queueClosing(ctx context.Context, b *pgx.Batch, stream event.StreamID, held []heldEvent, applied []change) error {
	var entries []*journal.Entry
	for i := range applied {
		if h := held[applied[i].Position]; h.Redrive != uuid.Nil {
			e, err := t.entry(ctx, &applied[i], h, nil)
			if err != nil {
				return err
			}
			entries = append(entries, e)
		}
	}
	b.Queue(t.Schema.SQL(`
		UPDATE settle.dead_letters d SET status = CASE d.status WHEN 'open' THEN 'discarded' ELSE 'resolved' END, redrive = NULL, closed_at = now()
		FROM settle.held_events h
		WHERE h.copy = $1::integer AND h.stream = $2::text AND h.version <= $3::bigint AND d.id = h.letter AND d.status IN ('open', 'redriving')`),
		t.id, stream.String(), held[len(held)-1].Version)
	return journal.QueueAppend(b, t.Schema, entries)
}

// queueResolveAll closes the dead letters of a copy that is being replaced, and leaves its held events to be retried.
func (s Store) queueResolveAll(b *pgx.Batch, c *modelCopy) {
	b.Queue(s.Schema.SQL(`
		UPDATE settle.dead_letters d SET status = CASE WHEN s.name IS NULL THEN 'resolved' ELSE 'discarded' END, redrive = NULL, closed_at = now()
		FROM settle.held_events h LEFT JOIN settle.skipped_events s ON (s.name, s.stream, s.version) = ($2::text, h.stream, h.version)
		WHERE h.copy = $1::integer AND d.id = h.letter AND d.status IN ('open', 'redriving')`), c.ID, c.Name)
	b.Queue(s.Schema.SQL(`UPDATE settle.held_events SET letter = NULL, due_at = now() WHERE copy = $1::integer AND letter IS NOT NULL`), c.ID)
}
