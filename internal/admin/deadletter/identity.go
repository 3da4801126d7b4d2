package deadletter

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A producer that resends a broken command under the same id, corrected or not,
// leaves several letters, each with an id of its own in the journal. Redrives
// that have one aggregate, one producer's id and one value are copies. They are
// all run under one id, so that the journal lets only the first apply.

// maxKin is how many of the latest redrives under one producer's id a redrive is
// compared with. A producer that has more uses the id for everything.
const maxKin = 100

// A target is what a redrive runs.
type target struct {
	journal.Key
	command string
	body    []byte // nil for the one that failed last
	applied bool   // the key has applied this very command
}

// aim returns what a letter's redrive runs. It finds a copy that has been
// applied under the producer's id, or as a resend. [Service.unite] finds the rest.
func (s *Service) aim(ctx context.Context, l *Letter, e Edit) (target, error) {
	t := target{
		Key: journal.Key{
			Stream:    event.StreamID{Aggregate: cmp.Or(e.Aggregate, l.Aggregate), ID: cmp.Or(e.AggregateID, l.AggregateID)},
			CommandID: l.journalID,
		},
		command: cmp.Or(e.Command, l.Command), body: e.Body,
	}
	if l.journalID == l.CommandID && !l.edited && e.IsZero() {
		return t, nil
	}
	c, err := s.content(ctx, l.ID)
	if err != nil || envelopeOf(c.headers).IDProblem != nil {
		return t, err
	}
	if t.Stream != l.Stream() {
		t.CommandID = l.CommandID // whatever kept it from that id was at the old address
	}
	body := t.bodyOr(c.body)
	keys := []journal.Key{
		{Stream: t.Stream, CommandID: l.CommandID},
		{Stream: t.Stream, CommandID: journal.ConflictID(l.CommandID, t.command, body)},
	}
	b := postgres.NewPinnedBatch()
	found := journal.QueueFind(b, s.schema, keys)
	if err := s.send(ctx, "read the journal", b); err != nil {
		return t, err
	}
	for _, key := range keys {
		if slices.ContainsFunc(found[key], func(e journal.Entry) bool {
			return e.Outcome == journal.Applied && e.Matches(s.config.Registry, t.command, body)
		}) {
			t.Key, t.applied = key, true
		}
	}
	return t, nil
}

func (t *target) bodyOr(last []byte) []byte {
	if t.body == nil {
		return last
	}
	return t.body
}

func envelopeOf(headers []byte) wire.Envelope {
	return wire.ReadEnvelope(wire.DecodeHeaders(headers), nil)
}

// A relative is a redrive that is under way or has resolved its letter.
type relative struct {
	target
	givenID string // exact, where the letter's may be cut
}

// family returns the aggregate and the producer's id, which copies share.
func (m *move) family() journal.Key {
	return journal.Key{Stream: m.target.Stream, CommandID: m.CommandID}
}

// unite gives each move the id of an earlier redrive that it is a copy of, whether
// that is stored or among the moves. To rely on it, hold the lock of [Service.lock].
func (s *Service) unite(ctx context.Context, db postgres.Querier, moves []move) error {
	sizes := map[journal.Key]int{}
	for i := range moves {
		sizes[moves[i].family()]++
	}
	kin, err := s.relatives(ctx, db, moves)
	if err != nil {
		return err
	}
	for i := range moves {
		m := &moves[i]
		family := m.family()
		if sizes[family] == 1 && len(kin[family]) == 0 {
			continue
		}
		c, err := s.contentIn(ctx, db, m.ID)
		if err != nil {
			return err
		}
		self := relative{m.target, envelopeOf(c.headers).CommandID}
		self.body = self.bodyOr(c.body)
		others := kin[family][max(len(kin[family])-maxKin, 0):]
		at := slices.IndexFunc(others, func(r relative) bool {
			return r.givenID == self.givenID && s.config.Registry.SameCommand(family.Stream.Aggregate, r.command, r.body, self.command, self.body)
		})
		switch {
		case at < 0:
			kin[family] = append(others, self)
		case !m.applied:
			m.Key = others[at].Key
		}
	}
	return nil
}

// relatives reads the stored redrives of the moves' families, oldest first.
func (s *Service) relatives(ctx context.Context, db postgres.Querier, moves []move) (map[journal.Key][]relative, error) {
	kin := map[journal.Key][]relative{}
	b := postgres.NewPinnedBatch()
	b.Queue(s.schema.SQL(`
		SELECT f.stream, f.command_id, k.journal_id, k.command, k.body, k.headers
		FROM (SELECT DISTINCT * FROM unnest($1::text[], $2::text[])) AS f (stream, command_id)
		CROSS JOIN LATERAL (
			SELECT a.journal_id, a.command, a.body, d.headers, a.acted_at FROM settle.dead_letter_actions a
			CROSS JOIN LATERAL (SELECT * FROM settle.dead_letters WHERE id = a.dead_letter LIMIT 1) d
			WHERE a.stream = f.stream AND a.command_id = f.command_id
			  AND (d.redrive = a.token OR d.status = 'resolved' AND NOT EXISTS (
				SELECT FROM settle.dead_letter_actions WHERE dead_letter = a.dead_letter AND acted_at > a.acted_at OFFSET 0))
			ORDER BY a.acted_at DESC LIMIT $3::integer) k
		ORDER BY k.acted_at`),
		postgres.Column(moves, func(m *move) string { return m.target.Stream.String() }),
		postgres.Column(moves, func(m *move) string { return m.Letter.CommandID }), maxKin,
	).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			var (
				r                 relative
				stream, commandID string
				headers           []byte
			)
			if err := rows.Scan(&stream, &commandID, &r.CommandID, &r.command, &r.body, &headers); err != nil {
				return err
			}
			r.Stream, r.givenID = event.ParseStreamID(stream), envelopeOf(headers).CommandID
			family := journal.Key{Stream: r.Stream, CommandID: commandID}
			kin[family] = append(kin[family], r)
		}
		return rows.Err()
	})
	return kin, postgres.Classify("look for copies of a command", db.SendBatch(ctx, b).Close())
}

// A fingerprint is the same for copies that have the same JSON value.
type fingerprint [sha256.Size]byte

func fingerprintOf(m *move, c content) fingerprint {
	value := journal.ConflictID(m.CommandID, m.command, m.bodyOr(c.body))
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %s", m.target.Stream, envelopeOf(c.headers).CommandID, value))
}
