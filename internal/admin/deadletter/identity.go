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

// maxCompared is how many of the latest redrives under one producer's id a redrive is
// compared with. A producer that has more uses the id for everything.
const maxCompared = 100

// A target is what a redrive runs.
type target struct {
	journal.Key
	command string
	body    []byte // nil for the one that failed last
	applied bool   // this very command has been applied under the key
}

// targetOf returns what a letter's redrive runs. It finds a copy that has been
// applied under the producer's id, or as a resend. [Service.shareCopyIDs] finds the rest.
func (s *Service) targetOf(ctx context.Context, l *Letter, e Edit) (target, error) {
	t := target{
		Key:     journal.Key{Stream: e.streamOf(l), CommandID: l.journalID},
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
		t.CommandID = l.CommandID // a conflict over the producer's id was at the old address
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

// A pastRedrive is a redrive that is under way or has resolved its letter.
type pastRedrive struct {
	target
	givenID string // the producer's exact id; the letter's CommandID may be shortened
}

// copyKey returns the aggregate and the producer's id, which copies share.
func (m *change) copyKey() journal.Key {
	return journal.Key{Stream: m.target.Stream, CommandID: m.CommandID}
}

// shareCopyIDs gives each change the id of an earlier redrive that it is a copy of, whether
// that is stored or among the changes. To rely on it, hold the lock of [Service.lock].
func (s *Service) shareCopyIDs(ctx context.Context, db postgres.Querier, changes []change) error {
	sizes := map[journal.Key]int{}
	for i := range changes {
		sizes[changes[i].copyKey()]++
	}
	earlier, err := s.storedRedrives(ctx, db, changes)
	if err != nil {
		return err
	}
	for i := range changes {
		m := &changes[i]
		copyKey := m.copyKey()
		if sizes[copyKey] == 1 && len(earlier[copyKey]) == 0 {
			continue
		}
		c, err := s.contentIn(ctx, db, m.ID)
		if err != nil {
			return err
		}
		self := pastRedrive{m.target, envelopeOf(c.headers).CommandID}
		self.body = self.bodyOr(c.body)
		others := earlier[copyKey][max(len(earlier[copyKey])-maxCompared, 0):]
		at := slices.IndexFunc(others, func(r pastRedrive) bool {
			return r.givenID == self.givenID && s.config.Registry.SameCommand(copyKey.Stream.Aggregate, r.command, r.body, self.command, self.body)
		})
		switch {
		case at < 0:
			earlier[copyKey] = append(others, self)
		case !m.applied:
			m.Key = others[at].Key
		}
	}
	return nil
}

// storedRedrives reads the stored redrives of the changes' copy keys, oldest first.
func (s *Service) storedRedrives(ctx context.Context, db postgres.Querier, changes []change) (map[journal.Key][]pastRedrive, error) {
	earlier := map[journal.Key][]pastRedrive{}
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
		postgres.Column(changes, func(m *change) string { return m.target.Stream.String() }),
		postgres.Column(changes, func(m *change) string { return m.Letter.CommandID }), maxCompared,
	).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			var (
				r                 pastRedrive
				stream, commandID string
				headers           []byte
			)
			if err := rows.Scan(&stream, &commandID, &r.CommandID, &r.command, &r.body, &headers); err != nil {
				return err
			}
			r.Stream, r.givenID = event.ParseStreamID(stream), envelopeOf(headers).CommandID
			copyKey := journal.Key{Stream: r.Stream, CommandID: commandID}
			earlier[copyKey] = append(earlier[copyKey], r)
		}
		return rows.Err()
	})
	return earlier, postgres.Classify("look for copies of a command", db.SendBatch(ctx, b).Close())
}

// A fingerprint is the same for copies that have the same JSON value.
type fingerprint [sha256.Size]byte

func fingerprintOf(m *change, c content) fingerprint {
	value := journal.ConflictID(m.CommandID, m.command, m.bodyOr(c.body))
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %s", m.target.Stream, envelopeOf(c.headers).CommandID, value))
}
