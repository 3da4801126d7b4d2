package trace

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// selectDecisions reads the last $4 decisions of the command ids from $2 through $3, with their count.
var selectDecisions = `
	SELECT ` + briefColumns + `, j.total FROM (
		SELECT *, count(*) OVER () AS total FROM (
			SELECT * FROM settle.journal WHERE stream = $1::text AND command_id BETWEEN $2::text AND $3::text
			ORDER BY command_id, n OFFSET 0) decisions
		ORDER BY seq DESC LIMIT $4::integer) j
	ORDER BY j.seq`

// ids returns the first and last command id that a step may have in the journal.
func (at place) ids() (first, last string) {
	if at.version == 0 {
		return at.id, at.id
	}
	prefix := fmt.Sprintf("%s%d-", deliveryPrefix, at.version)
	return prefix, prefix + "~"
}

func (w *walk) readDecisions(ctx context.Context, steps []*Step) error {
	b := postgres.NewPinnedBatch()
	for _, s := range steps {
		if s.Kind == Message {
			continue
		}
		first, last := s.place.ids()
		b.Queue(w.Schema.SQL(selectDecisions), s.place.stream.String(), first, last, maxDecisions).Query(func(rows pgx.Rows) error {
			for rows.Next() {
				var total int
				e, err := journal.Scan(rows, &total)
				if err != nil {
					return err
				}
				w.addDecision(s, &e)
				s.EarlierDecisions = total - len(s.Decisions)
			}
			return rows.Err()
		})
	}
	return w.send(ctx, b)
}

func (w *walk) addDecision(s *Step, e *journal.Entry) {
	d := Decision{N: e.N, Attempt: e.Attempt, Outcome: e.Outcome, Time: e.Time, Redriven: e.Redrive != uuid.Nil}
	if f := e.Failure; f != nil {
		d.Error = &engine.Failure{Code: f.Code, Class: f.Class, Stage: f.Stage, Message: f.Message}
	}
	s.Link, s.ID, s.Decisions = w.linkTo(e), e.CommandID, append(s.Decisions, d)
	s.State, s.NextTry, s.Focus = State(e.Outcome), time.Time{}, s.Focus || w.focus[s.place]
	if !s.isDelivery() {
		s.setBody(e.Body)
	}
	if s.Timer != nil {
		s.Timer.Fired = true
	}
	if e.Outcome == journal.Retry {
		s.State, s.NextTry = Waiting, e.DueAt
	}
	w.offerOutput(s, e)
}

// selectLetters reads the dead letters of the commands with the streams $1 and the ids $2, each with its last $3
// actions. A letter belongs to the command that failed last, and to each that a redrive has started from.
const selectLetters = `
	WITH want AS (SELECT * FROM unnest($1::text[], $2::text[]) AS want (stream, journal_id)),
	letters AS (
		SELECT d.stream, d.journal_id, d.id FROM (SELECT DISTINCT stream FROM want) s CROSS JOIN LATERAL (
			SELECT * FROM settle.dead_letters
			WHERE stream BETWEEN s.stream AND s.stream AND status IN ('open', 'redriving') AND journal_id = ANY ($2::text[])
			ORDER BY stream, id OFFSET 0) d
		UNION
		SELECT want.*, d.id FROM want CROSS JOIN LATERAL (
			SELECT id FROM settle.dead_letters WHERE stream = want.stream AND journal_id = want.journal_id AND status IN ('resolved', 'discarded')
			UNION ALL
			SELECT dead_letter FROM settle.dead_letter_actions WHERE from_stream = want.stream AND from_journal_id = want.journal_id) d)
	SELECT l.stream, l.journal_id, l.id, d.status, coalesce(a.action, ''), coalesce(a.actor, ''), coalesce(a.acted_at, 'epoch'), coalesce(a.note, ''),
	       coalesce(CASE WHEN (a.from_stream, a.from_journal_id) = (l.stream, l.journal_id) THEN a.stream END, ''), coalesce(a.journal_id, ''),
	       coalesce(a.command, ''), coalesce(a.token = d.redrive, false)
	FROM letters l CROSS JOIN LATERAL (SELECT status, redrive FROM settle.dead_letters WHERE id = l.id OFFSET 0) d
	LEFT JOIN LATERAL (SELECT * FROM settle.dead_letter_actions WHERE dead_letter = l.id ORDER BY acted_at DESC LIMIT $3::integer) a ON true
	ORDER BY l.id, a.acted_at`

// readLetters adds the dead letters of the steps that have had one. A redrive that
// went to another address or under another id is an effect of the step.
func (w *walk) readLetters(ctx context.Context, steps []*Step) error {
	var keys []journal.Key
	failed := map[journal.Key]*Step{}
	for _, s := range steps {
		if slices.ContainsFunc(s.Decisions, func(d Decision) bool { return d.Redriven || d.Error != nil && d.Outcome != journal.Retry }) {
			key := journal.Key{Stream: s.place.stream, CommandID: s.ID}
			keys, failed[key] = append(keys, key), s
		}
	}
	if len(keys) == 0 {
		return nil
	}
	b := postgres.NewPinnedBatch()
	var (
		stream, id, toStream, toID, toCommand string
		letter                                Letter
		action                                Action
		underWay                              bool
	)
	targets := []any{&stream, &id, &letter.ID, &letter.Status, &action.Action, &action.Actor, &action.Time, &action.Note, &toStream, &toID, &toCommand, &underWay}
	b.Queue(w.Schema.SQL(selectLetters),
		postgres.Column(keys, func(k *journal.Key) string { return k.Stream.String() }),
		postgres.Column(keys, func(k *journal.Key) string { return k.CommandID }), maxDecisions,
	).Query(postgres.ForEach(targets, func() error {
		s := failed[journal.Key{Stream: event.ParseStreamID(stream), CommandID: id}]
		if s == nil {
			return nil
		}
		action.Time = action.Time.UTC()
		s.addAction(letter, action)
		run := s
		if toStream != "" && (toStream != stream || toID != id) {
			run = w.stepAt(place{stream: event.ParseStreamID(toStream), id: toID})
			run.Name, run.SentAt, run.Origin = toCommand, action.Time, fmt.Sprintf("a redrive of dead letter %d", letter.ID)
			w.offer(s, run)
		}
		if underWay && toStream != "" && run.State != Waiting {
			run.State = Redriving
		}
		return nil
	}))
	return w.send(ctx, b)
}

// addAction takes a zero action for a letter that has had none.
func (s *Step) addAction(letter Letter, action Action) {
	if n := len(s.DeadLetters); n == 0 || s.DeadLetters[n-1].ID != letter.ID {
		s.DeadLetters = append(s.DeadLetters, &letter)
	}
	if action.Action != "" {
		last := s.DeadLetters[len(s.DeadLetters)-1]
		last.Actions = append(last.Actions, action)
	}
}
