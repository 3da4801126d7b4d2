package subscription

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription/reaction"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Schema version 1 sent an async model's events through the command stream, a page
// of firstPageEvents at a time, and stored its position after each page.
const firstPageEvents = 1000

// inherit gives the copies from schema version 1 the fingerprints of this build's
// declarations, where those have not changed. It must end before any consumer starts.
func (s Store) inherit(ctx context.Context) error {
	const op = "take over the read models of the previous version"
	var left bool
	if err := s.Pool.QueryRow(ctx, s.Schema.SQL(`SELECT EXISTS (SELECT FROM settle.model_copies WHERE inherited)`)).Scan(&left); err != nil || !left {
		return postgres.Classify(op, err)
	}
	return s.transact(ctx, op, func(tx pgx.Tx) error {
		if err := s.lockSwaps(ctx, tx); err != nil {
			return err
		}
		for _, m := range s.Models() {
			if err := s.inheritModel(ctx, tx, m); err != nil {
				return err
			}
		}
		return s.disown(ctx, tx)
	})
}

func (s Store) inheritModel(ctx context.Context, tx pgx.Tx, m *engine.Subscriber) error {
	rows, _ := tx.Query(ctx, s.Schema.SQL(`
		UPDATE settle.model_copies c
		SET inherited = false, fingerprint = $3::text, kind = $4::text, events = $5::text[], additions = $6::text::jsonb, seeded = $7::boolean
		WHERE inherited AND name = $1::text AND fingerprint = $2::text AND coalesce(events @> $5::text[], true)
		  AND NOT EXISTS (SELECT FROM settle.model_copies WHERE (name, fingerprint, live) = (c.name, $3::text, c.live))
		RETURNING CASE WHEN live AND kind = 'async' THEN id ELSE 0 END, position`),
		m.Name, m.FirstFingerprint(), m.Fingerprint, string(m.Kind), m.EventNames(), encodeAdditions(m), m.Seeds)
	inherited, err := pgx.CollectRows(rows, pgx.RowToStructByPos[sentCopy])
	for _, c := range inherited {
		if c.ID != 0 {
			return s.holdUndelivered(ctx, tx, m, c)
		}
	}
	return err
}

// disown keeps any later build from taking over an async copy from version 1, since
// this build's consumer is about to ack the deliveries that the copy still lacks.
// It resolves the dead letters of those that this build is going to replace.
func (s Store) disown(ctx context.Context, tx pgx.Tx) error {
	var inboxes []string
	for _, m := range s.Models() {
		for _, e := range m.Events() {
			inboxes = append(inboxes, engine.InboxName(m.Name, e.Aggregate))
		}
	}
	_, err := tx.Exec(ctx, s.Schema.SQL(`
		WITH disowned AS (
			UPDATE settle.model_copies SET inherited = false, fingerprint = 'incomplete' WHERE inherited AND live AND kind = 'async' RETURNING name)
		UPDATE settle.dead_letters d SET status = 'resolved', redrive = NULL, closed_at = now() FROM disowned
		WHERE d.status IN ('open', 'redriving') AND starts_with(d.stream, disowned.name || '-on-') AND split_part(d.stream, '/', 1) = ANY ($1::text[])`), inboxes)
	return err
}

// A sentCopy is a live async copy whose position says what was sent, and not what was applied.
type sentCopy struct {
	ID       int
	Position int64
}

// A delivery is a command by which version 1 brought an event to a model.
type delivery struct {
	EventID
	commandID string
}

// holdUndelivered makes a sentCopy's position true. Each event that may have been
// sent is held, unless the journal shows it to have been applied or discarded.
func (s Store) holdUndelivered(ctx context.Context, tx pgx.Tx, m *engine.Subscriber, c sentCopy) error {
	var (
		secret     string
		generation int64
	)
	if err := tx.QueryRow(ctx, s.Schema.SQL(`SELECT secret::text, generation FROM settle.subscriptions WHERE name = $1::text`), m.Name).Scan(&secret, &generation); err != nil {
		return err
	}
	sign := func(id EventID) delivery {
		return delivery{id, reaction.SignedID(secret, generation, id.Stream, id.Version)}
	}
	var sources, inboxes []string
	for _, e := range m.Events() {
		if !slices.Contains(sources, e.Aggregate) {
			sources, inboxes = append(sources, e.Aggregate), append(inboxes, engine.InboxName(m.Name, e.Aggregate))
		}
	}
	waiting, err := s.deliveriesInNATS(ctx, m, sources)
	if err != nil {
		return err
	}
	lettered, err := s.deliveriesInLetters(ctx, tx, m, inboxes)
	if err != nil {
		return err
	}
	deliveries := slices.DeleteFunc(append(lettered, waiting...), func(d delivery) bool { return d != sign(d.EventID) })
	logged, err := eventlog.Positions(ctx, tx, s.Schema, eventlog.Logged, c.Position, c.Position+firstPageEvents)
	if err != nil {
		return err
	}
	unrecorded, err := eventlog.Pick(ctx, tx, s.Schema, logged, m.Events(), 0)
	if err != nil {
		return err
	}
	for _, e := range unrecorded {
		deliveries = append(deliveries, sign(EventID{e.Stream, e.Version}))
	}

	b := postgres.NewPinnedBatch()
	// The due times keep the order in which the events were sent.
	b.Queue(s.Schema.SQL(`
		INSERT INTO settle.held_events (copy, stream, version, due_at, letter, reason, failed_at)
		SELECT $1::integer, e.stream, e.version, 'epoch'::timestamptz + e.i * interval '1 microsecond', d.id, d.message, d.failed_at
		FROM unnest($3::text[], $4::bigint[], $5::text[]) WITH ORDINALITY AS e (stream, version, command_id, i)
		LEFT JOIN LATERAL (
			SELECT * FROM settle.dead_letters
			WHERE stream = $2::text || e.stream AND journal_id = e.command_id AND status IN ('open', 'redriving') LIMIT 1) d ON true
		WHERE d.id IS NOT NULL OR NOT EXISTS (
			SELECT FROM settle.journal WHERE stream = $2::text || e.stream AND command_id = e.command_id AND outcome <> 'retry')
		ORDER BY e.i ON CONFLICT DO NOTHING`), c.ID, engine.InboxName(m.Name, ""),
		postgres.Column(deliveries, func(d *delivery) string { return d.Stream.String() }),
		postgres.Column(deliveries, func(d *delivery) int64 { return d.Version }),
		postgres.Column(deliveries, func(d *delivery) string { return d.commandID }))
	// The other letters are of strangers' commands, or of tables that a rebuild has replaced.
	b.Queue(s.Schema.SQL(`
		UPDATE settle.dead_letters d SET status = 'discarded', redrive = NULL, closed_at = now()
		WHERE status IN ('open', 'redriving') AND split_part(stream, '/', 1) = ANY ($1::text[])
		  AND NOT EXISTS (SELECT FROM settle.held_events WHERE letter = d.id)`), inboxes)
	b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET position = position + $2::bigint WHERE id = $1::integer`), c.ID, len(logged))
	return tx.SendBatch(ctx, b).Close()
}

// claimed returns the delivery that a command to a model's inbox claims to be.
func claimed(m *engine.Subscriber, inbox event.StreamID, commandID string) delivery {
	d := delivery{commandID: commandID}
	d.Stream = event.StreamID{Aggregate: inbox.Aggregate[len(engine.InboxName(m.Name, "")):], ID: inbox.ID}
	_, _ = fmt.Sscanf(commandID, "event-%d-", &d.Version) // any nonsense will fail the signature
	return d
}

func (s Store) deliveriesInLetters(ctx context.Context, tx pgx.Tx, m *engine.Subscriber, inboxes []string) ([]delivery, error) {
	rows, _ := tx.Query(ctx, s.Schema.SQL(`
		SELECT stream, journal_id FROM settle.dead_letters
		WHERE status IN ('open', 'redriving') AND split_part(stream, '/', 1) = ANY ($1::text[]) ORDER BY id`), inboxes)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (delivery, error) {
		var stream, commandID string
		if err := row.Scan(&stream, &commandID); err != nil {
			return delivery{}, err
		}
		return claimed(m, event.ParseStreamID(stream), commandID), nil
	})
}

func (s Store) deliveriesInNATS(ctx context.Context, m *engine.Subscriber, sources []string) (found []delivery, err error) {
	const op = "read the deliveries that wait in NATS"
	if s.JetStream == nil {
		return nil, newerr.InvalidState("read model %s is still as the previous version left it: run `consumer migrate`", m.Name)
	}
	js, err := s.JetStream()
	if err != nil {
		return nil, err
	}
	namespace := wire.Namespace(s.Schema)
	stream, err := broker.LookUp(ctx, js, namespace.CommandStream())
	if err != nil {
		return nil, broker.Classify(op, err)
	}
	for _, source := range sources {
		inbox := engine.InboxName(m.Name, source)
		for next := uint64(1); ; {
			msg, err := broker.GetNext(ctx, js, stream.CachedInfo(), next, namespace.StoredFilter(inbox+".>"))
			if errors.Is(err, jetstream.ErrMsgNotFound) {
				break
			}
			if err != nil {
				return nil, broker.Classify(op, err)
			}
			header, _ := msg.Header() // the relay wrote them, so they can be read
			id := wire.UnescapeID(namespace.ParseAddress(msg.Subject).Spelling)
			found, next = append(found, claimed(m, event.StreamID{Aggregate: inbox, ID: id}, header.Get(wire.HeaderCommandID))), msg.Sequence+1
		}
	}
	return found, nil
}
