package deadletter

import (
	"context"
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// maxContentions is how often a page is tried again after a deadlock with a consumer.
const maxContentions = 3

// A move is a change to one letter. It is made only if the letter is still as it was read.
type move struct {
	Letter
	target
	hasEdit bool
	changes []repair.Step // of a repair
	resend  bool
	refusal string
	action  uuid.UUID
}

// commit makes a page of moves, which are in the order of their ids, in one transaction.
func (s *Service) commit(ctx context.Context, verb Verb, o Order, moves []move) (receipts []Receipt, err error) {
	if len(moves) == 0 {
		return nil, nil
	}
	for range maxContentions {
		err = pgx.BeginTxFunc(ctx, s.config.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
			receipts, err = s.write(ctx, tx, verb, o, moves)
			return err
		})
		if !postgres.IsContention(err) {
			break
		}
	}
	if err != nil {
		return nil, postgres.Classify(string(verb)+" dead letters", err)
	}
	if s.config.NATS != nil && s.config.NATS.IsConnected() {
		_ = s.config.NATS.Publish(outgoing.WakeSubject(s.config.Namespace), nil) // the relay also polls
	}
	return receipts, nil
}

// A standing is a letter as it is under the transaction's lock.
type standing struct {
	status   Status
	failedAt time.Time
	token    uuid.UUID
	target   // of its redrive, without the body
}

func (s *Service) write(ctx context.Context, tx pgx.Tx, verb Verb, o Order, moves []move) ([]Receipt, error) {
	standings, err := s.lock(ctx, tx, moves)
	if err != nil {
		return nil, err
	}
	var (
		receipts = make([]Receipt, len(moves))
		made     []move
		messages []outgoing.Message
	)
	for i, m := range moves {
		now, r := standings[m.ID], &receipts[i]
		switch *r = judge(verb, &m, now); r.Effect {
		case Changed:
			m.action = uuid.New()
			if made = append(made, m); verb != Discard {
				r.Token, messages = m.action, append(messages, s.message(m.target, m.action))
			}
		case Resent:
			messages = append(messages, s.message(now.target, now.token))
		default:
		}
	}
	if verb != Discard {
		if err := s.unite(ctx, tx, made); err != nil {
			return nil, err
		}
	}
	b := postgres.NewPinnedBatch()
	if err := s.queueActions(b, verb, o, made); err != nil {
		return nil, err
	}
	outgoing.Queue(b, s.schema, messages)
	if verb == Repair {
		s.queueRepaired(b, made)
	}
	return receipts, tx.SendBatch(ctx, b).Close()
}

// lock locks the open letters, in the order of their ids, and reads them all.
// The others are not its to change, and a consumer may be about to. Operators
// take turns, a page each, so that each sees the other's redrives of copies.
func (s *Service) lock(ctx context.Context, tx pgx.Tx, moves []move) (map[int64]standing, error) {
	ids := postgres.Column(moves, func(m *move) int64 { return m.ID })
	standings := map[int64]standing{}
	locked := map[int64]bool{}
	b := postgres.NewPinnedBatch()
	b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '30s', true)`) // an operator may press Ctrl-Z
	b.Queue(s.schema.SQL(`SELECT pg_advisory_xact_lock('settle.dead_letter_actions'::regclass::oid::integer, 0)`))
	b.Queue(s.schema.SQL(`
		SELECT id FROM settle.dead_letters WHERE id = ANY ($1::bigint[]) AND status = 'open' ORDER BY id FOR NO KEY UPDATE`), ids,
	).Query(func(rows pgx.Rows) error {
		var id int64
		_, err := pgx.ForEachRow(rows, []any{&id}, func() error { locked[id] = true; return nil })
		return err
	})
	b.Queue(s.schema.SQL(`
		SELECT d.id, d.status, d.failed_at, coalesce(d.redrive, '00000000-0000-0000-0000-000000000000'), coalesce(a.stream, ''), coalesce(a.command, '')
		FROM settle.dead_letters d LEFT JOIN LATERAL (SELECT * FROM settle.dead_letter_actions WHERE token = d.redrive LIMIT 1) a ON true
		WHERE d.id = ANY ($1::bigint[])`), ids,
	).Query(func(rows pgx.Rows) error {
		var (
			id     int64
			now    standing
			stream string
		)
		_, err := pgx.ForEachRow(rows, []any{&id, &now.status, &now.failedAt, &now.token, &stream, &now.command}, func() error {
			if now.Stream = event.ParseStreamID(stream); !locked[id] {
				now.failedAt = time.Time{} // if it is open, it was reopened just now
			}
			standings[id] = now
			return nil
		})
		return err
	})
	return standings, tx.SendBatch(ctx, b).Close()
}

// judge says what a move does to a letter as it stands.
func judge(verb Verb, m *move, now standing) Receipt {
	r := Receipt{ID: m.ID, Effect: Refused, Status: now.status}
	switch {
	case now.status == "":
		r.Reason = noSuchLetter
	case m.refusal != "":
		r.Reason = m.refusal
	case now.status == Open && (m.Status != Open || !now.failedAt.Equal(m.FailedAt)):
		r.Reason = "it has been redriven meanwhile, and has failed again"
	case now.status == Open && verb == Discard:
		r.Effect, r.Status = Changed, Discarded
	case now.status == Open:
		r.Effect, r.Status = Changed, Redriving
	case verb == Discard && now.status == Redriving:
		r.Reason = "it is being redriven: wait for the verdict"
	case verb == Discard && now.status == Resolved:
		r.Reason = "it has been resolved"
	case verb == Discard:
		r.Effect, r.Reason = Unchanged, "it has been discarded already"
	case now.status == Discarded:
		r.Reason = "it has been discarded"
	case m.hasEdit:
		r.Reason = "it is " + string(now.status) + " already, without this edit"
	case now.status == Redriving && m.resend:
		r.Effect, r.Token = Resent, now.token
	default:
		r.Effect, r.Token, r.Reason = Unchanged, now.token, "it is "+string(now.status)+" already"
	}
	return r
}

// message returns the message that runs a redrive. Its own id is random, so
// that JetStream never takes a resend for a duplicate.
func (s *Service) message(t target, token uuid.UUID) outgoing.Message {
	return outgoing.Message{
		Topic:   s.config.Namespace.RedriveSubject(t.Stream.Aggregate, t.command, t.Stream.ID),
		Key:     t.Stream.String(),
		Headers: map[string]string{wire.HeaderRedrive: token.String()},
	}
}

func (s *Service) queueActions(b *pgx.Batch, verb Verb, o Order, moves []move) error {
	ids := postgres.Column(moves, func(m *move) int64 { return m.ID })
	tokens := postgres.UUIDColumn(moves, func(m *move) [16]byte { return m.action })
	if verb == Discard {
		b.Queue(s.schema.SQL(`
			WITH closed AS (
				UPDATE settle.dead_letters SET status = 'discarded', closed_at = now() WHERE id = ANY ($1::bigint[]))
			INSERT INTO settle.dead_letter_actions (dead_letter, token, action, actor, note)
			SELECT unnest($1::bigint[]), unnest($2::uuid[]), 'discard', $3::text, $4::text`), ids, tokens, o.Actor, o.Note)
		return nil
	}
	changes := make([]string, len(moves))
	for i, m := range moves {
		if len(m.changes) > 0 {
			encoded, err := json.Marshal(m.changes)
			if err != nil {
				return newerr.Repository(errors.CodeEncoding, "record a repair", err)
			}
			changes[i] = string(encoded)
		}
	}
	// An unedited body is copied inside the server, so a page is small whatever its letters weigh.
	b.Queue(s.schema.SQL(`
		WITH marked AS (
			UPDATE settle.dead_letters d SET status = 'redriving', redrive = m.token
			FROM unnest($1::bigint[], $2::uuid[], $3::text[], $4::text[], $5::text[], $6::boolean[], $7::bytea[], $8::text[])
			     AS m (id, token, stream, journal_id, command, edited, body, changes)
			WHERE d.id = m.id AND d.id = ANY ($1::bigint[])
			RETURNING d.id, m.token, d.command_id, d.stream AS from_stream, d.journal_id AS from_journal_id, m.stream, m.journal_id, m.command,
			          CASE WHEN m.edited THEN m.body ELSE coalesce(d.edited_body, d.body) END, nullif(m.changes, '')::json)
		INSERT INTO settle.dead_letter_actions (dead_letter, token, command_id, from_stream, from_journal_id, stream, journal_id, command, body,
		                                        changes, action, actor, note)
		SELECT *, 'redrive', $9::text, $10::text FROM marked`),
		ids, tokens,
		postgres.Column(moves, func(m *move) string { return m.target.Stream.String() }),
		postgres.Column(moves, func(m *move) string { return m.target.CommandID }),
		postgres.Column(moves, func(m *move) string { return m.command }),
		postgres.Column(moves, func(m *move) bool { return m.body != nil }),
		postgres.Column(moves, func(m *move) []byte { return append([]byte{}, m.body...) }),
		changes, o.Actor, o.Note)
	return nil
}
