package deadletter

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// maxContentions is how often a page is tried again after a deadlock with a consumer.
const maxContentions = 3

// A change is the redrive or discard of one letter. It is made only if the letter is still as it was selected.
type change struct {
	Letter
	target
	hasEdit  bool
	proposal *Proposal // of a repair
	behind   int64     // the earlier open letter that it is refused for
	refusal  string    // any other reason to refuse it
	action   uuid.UUID
}

func (c *change) steps() []repair.Step {
	if c.proposal == nil {
		return nil
	}
	return c.proposal.Steps
}

// commit makes a page of changes, which are in the order of their ids, in one transaction.
func (r *run) commit(ctx context.Context, changes []change) (receipts []Receipt, err error) {
	s := r.Service
	for range maxContentions {
		err = pgx.BeginTxFunc(ctx, s.config.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
			receipts, err = r.write(ctx, tx, changes)
			return err
		})
		if !postgres.IsContention(err) {
			break
		}
	}
	if err != nil {
		return nil, postgres.Classify(string(r.Verb)+" dead letters", err)
	}
	if s.config.NATS != nil && s.config.NATS.IsConnected() {
		_ = s.config.NATS.Publish(outgoing.WakeSubject(s.config.Namespace), nil) // the relay also polls
	}
	return receipts, nil
}

// A lockedLetter is a letter as it is under the transaction's lock.
type lockedLetter struct {
	status   Status
	failedAt time.Time
	token    uuid.UUID
	target   // of its redrive, without the body
}

func (r *run) write(ctx context.Context, tx pgx.Tx, changes []change) ([]Receipt, error) {
	current, err := r.lock(ctx, tx, changes)
	if err != nil {
		return nil, err
	}
	if err := r.backlog.load(ctx, tx, postgres.Column(changes, func(c *change) event.StreamID { return c.target.Stream })...); err != nil {
		return nil, err
	}
	var (
		receipts = make([]Receipt, len(changes))
		made     []change
		messages []outgoing.Message
	)
	for i := range changes {
		c := &changes[i]
		now := current[c.ID]
		// The plan has been checked for order, but an earlier letter may have reopened or been refused since.
		c.behind = cmp.Or(c.behind, r.backlog.ahead(c.target.Stream, c.ID))
		receipt := judge(r.Verb, c, now)
		switch receipt.Effect {
		case Changed:
			c.action = uuid.New()
			made = append(made, *c)
			if r.Verb != Discard {
				receipt.Token, messages = c.action, append(messages, r.message(c.target, c.action))
			}
		case Resent:
			messages = append(messages, r.message(now.target, now.token))
		default:
		}
		if receipt.Status != Open {
			r.backlog.remove(c.ID)
		}
		receipts[i] = receipt
	}
	if r.Verb != Discard {
		if err := r.shareCopyIDs(ctx, tx, made); err != nil {
			return nil, err
		}
	}
	b := postgres.NewPinnedBatch()
	if err := r.queueActions(b, r.Request, made); err != nil {
		return nil, err
	}
	outgoing.Queue(b, r.schema, messages)
	if r.Verb == Repair {
		r.queueRepaired(b, made)
	}
	return receipts, tx.SendBatch(ctx, b).Close()
}

// lock reads the letters, and locks the open ones in the order of their ids. The
// others stay unlocked, since a consumer may be about to change them. An advisory
// lock makes operators take turns, so that each sees the other's redrives of copies.
func (s *Service) lock(ctx context.Context, tx pgx.Tx, changes []change) (map[int64]lockedLetter, error) {
	ids := postgres.Column(changes, func(m *change) int64 { return m.ID })
	current := map[int64]lockedLetter{}
	locked := map[int64]bool{}
	b := postgres.NewPinnedBatch()
	b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '30s', true)`) // an operator may press Ctrl-Z
	journal.QueueLockActions(b, s.schema)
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
			now    lockedLetter
			stream string
		)
		_, err := pgx.ForEachRow(rows, []any{&id, &now.status, &now.failedAt, &now.token, &stream, &now.command}, func() error {
			now.Stream = event.ParseStreamID(stream)
			if !locked[id] {
				now.failedAt = time.Time{} // if it is open, it was reopened just now
			}
			current[id] = now
			return nil
		})
		return err
	})
	return current, tx.SendBatch(ctx, b).Close()
}

// judge says what a change does to a letter as it stands.
func judge(verb Verb, m *change, now lockedLetter) Receipt {
	r := Receipt{ID: m.ID, Effect: Refused, Status: now.status}
	switch {
	case m.refusal != "":
		r.Reason = m.refusal
	case now.status == "":
		r.Reason = noSuchLetter
	case now.status == Open && (m.Status != Open || !now.failedAt.Equal(m.FailedAt)):
		r.Reason = "it has been redriven meanwhile, and has failed again"
	case now.status == Open && m.behind != 0:
		r.Reason = whyBehind(m.behind)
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
	case now.status == Redriving && m.Status == Redriving: // only a letter that is named by its id is selected while redriving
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

func (s *Service) queueActions(b *pgx.Batch, request Request, changes []change) error {
	actor, note := wire.Printable(request.Actor, math.MaxInt), wire.Printable(request.Note, math.MaxInt)
	ids := postgres.Column(changes, func(m *change) int64 { return m.ID })
	tokens := postgres.UUIDColumn(changes, func(m *change) [16]byte { return m.action })
	if request.Verb == Discard {
		b.Queue(s.schema.SQL(`
			WITH closed AS (
				UPDATE settle.dead_letters SET status = 'discarded', closed_at = now() WHERE id = ANY ($1::bigint[]))
			INSERT INTO settle.dead_letter_actions (dead_letter, token, action, actor, note, job)
			SELECT unnest($1::bigint[]), unnest($2::uuid[]), 'discard', $3::text, $4::text, nullif($5::bigint, 0)`),
			ids, tokens, actor, note, request.Job)
		// The event of a read model's letter is skipped from now on, whichever copy of the tables comes to it first.
		b.Queue(s.schema.SQL(`
			INSERT INTO settle.skipped_events (name, stream, version, position, actor, note)
			SELECT c.name, h.stream, h.version, coalesce(h.position, c.position), $2::text, $3::text
			FROM settle.held_events h JOIN settle.model_copies c ON c.id = h.copy WHERE h.letter = ANY ($1::bigint[])
			ON CONFLICT DO NOTHING`), ids, actor, note)
		return nil
	}
	steps := make([]string, len(changes))
	for i, m := range changes {
		if len(m.steps()) > 0 {
			encoded, err := json.Marshal(m.steps())
			if err != nil {
				return newerr.Repository(errors.CodeEncoding, "record a repair", err)
			}
			steps[i] = string(encoded)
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
		                                        changes, action, actor, note, overtakes, job)
		SELECT *, 'redrive', $9::text, $10::text, $11::boolean, nullif($12::bigint, 0) FROM marked`),
		ids, tokens,
		postgres.Column(changes, func(m *change) string { return m.target.Stream.String() }),
		postgres.Column(changes, func(m *change) string { return m.target.CommandID }),
		postgres.Column(changes, func(m *change) string { return m.command }),
		postgres.Column(changes, func(m *change) bool { return m.body != nil }),
		postgres.Column(changes, func(m *change) []byte { return append([]byte{}, m.body...) }),
		steps, actor, note, request.Overtake, request.Job)
	return nil
}
