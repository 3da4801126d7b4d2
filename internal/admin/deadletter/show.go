package deadletter

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// Show returns the latest of a letter's attempts and actions, up to these limits.
const (
	maxAttempts = 1000
	maxActions  = 100
)

// A Detail is everything that is known of a letter.
type Detail struct {
	Letter
	Subject    Bytes              `json:"subject"` // as the producer wrote it
	Headers    map[string][]Bytes `json:"headers"`
	Body       Bytes              `json:"body"`                 // as it first arrived
	EditedBody Bytes              `json:"edited_body,omitzero"` // the one that failed last, if another
	NewID      string             `json:"new_id,omitempty"`     // that a redrive runs under, if not CommandID
	ClosedAt   time.Time          `json:"closed_at,omitzero"`

	History  []Attempt `json:"history"` // oldest first
	Actions  []Action  `json:"actions"` // oldest first
	State    *State    `json:"state"`   // nil if the letter names no aggregate that this build has
	NextStep Advice    `json:"next_step"`

	// Behind is the id of an earlier open letter of the aggregate, which a redrive would overtake.
	Behind int64 `json:"behind,omitempty"`

	CanDryRun bool `json:"can_dry_run"`

	// EventHandler means that a projection or reaction failed on an event. Such
	// a letter can be redriven or discarded, but not edited or tried.
	EventHandler bool `json:"event_handler,omitempty"`
}

// Resolution returns the outcome of the redrive that resolved the letter. It is
// empty for any other letter, and once retention has pruned the decisions.
func (d *Detail) Resolution() (outcome Outcome) {
	if d.Status != Resolved || len(d.Actions) == 0 {
		return ""
	}
	for _, a := range slices.Backward(d.History) {
		if a.Redrive == d.Actions[len(d.Actions)-1].Token {
			return Outcome(a.Outcome)
		}
		if a.Outcome == journal.Applied {
			outcome = Duplicate
		}
	}
	return outcome
}

// An Attempt is one decision on a letter's command.
type Attempt struct {
	Time      time.Time       `json:"time"`
	Attempt   int             `json:"attempt"` // starts again with each redrive
	Stream    event.StreamID  `json:"stream"`
	Command   string          `json:"command"`
	CommandID string          `json:"command_id"`
	Outcome   journal.Outcome `json:"outcome"`
	Build     string          `json:"build"`
	Error     *engine.Failure `json:"error,omitempty"`
	Redrive   uuid.UUID       `json:"redrive,omitzero"` // the Token of the action that it ran under
}

// An Action is something that was done to a letter.
type Action struct {
	Token   uuid.UUID     `json:"token"`
	Action  Verb          `json:"action"`
	Actor   string        `json:"actor"`
	Time    time.Time     `json:"time"`
	Note    string        `json:"note,omitempty"`
	Changes []repair.Step `json:"changes,omitempty"` // of a repair

	// What a redrive ran. Body is nil if it was the original.
	Stream  event.StreamID `json:"stream,omitzero"`
	Command string         `json:"command,omitempty"`
	Body    Bytes          `json:"body,omitzero"`
}

// A State is an aggregate as it is now.
type State struct {
	Stream  event.StreamID  `json:"stream"`
	Version int64           `json:"version"` // 0 if it does not exist
	State   json.RawMessage `json:"state,omitempty"`
	Error   string          `json:"error,omitempty"` // why this build cannot work it out
}

// Show returns everything that is known of a letter. It runs no handler.
func (s *Service) Show(ctx context.Context, id int64) (Detail, error) {
	var d Detail
	b := postgres.NewPinnedBatch()
	b.Queue(s.schema.SQL(`
		SELECT `+letterColumns+`, d.subject, d.headers, d.body, d.edited_body, d.closed_at FROM settle.dead_letters d WHERE d.id = $1::bigint`), id,
	).QueryRow(func(row pgx.Row) error { return d.scan(row, s.config.Registry.AllowedHeaders()) })
	b.Queue(s.schema.SQL(`
		SELECT j.decided_at, j.attempt, j.stream, j.command, j.command_id, j.outcome, j.build, j.detail
		FROM (
			SELECT stream, journal_id FROM settle.dead_letters WHERE id = $1::bigint
			UNION SELECT stream, journal_id FROM settle.dead_letter_actions WHERE dead_letter = $1::bigint
			UNION SELECT from_stream, from_journal_id FROM settle.dead_letter_actions WHERE dead_letter = $1::bigint
		) identity
		CROSS JOIN LATERAL (SELECT * FROM settle.journal WHERE stream = identity.stream AND command_id = identity.journal_id OFFSET 0) j
		ORDER BY j.seq DESC LIMIT $2::integer`), id, maxAttempts,
	).Query(postgres.CollectInto(&d.History, scanAttempt))
	b.Queue(s.schema.SQL(`
		SELECT a.token, a.action, a.actor, a.acted_at, a.note, a.changes, coalesce(a.stream, '/'), coalesce(a.command, ''), nullif(a.body, d.body)
		FROM settle.dead_letter_actions a JOIN settle.dead_letters d ON d.id = a.dead_letter
		WHERE a.dead_letter = $1::bigint ORDER BY a.acted_at DESC LIMIT $2::integer`), id, maxActions,
	).Query(postgres.CollectInto(&d.Actions, scanAction))
	if err := s.send(ctx, "read a dead letter", b); err != nil {
		return Detail{}, notFound(id, err)
	}
	slices.Reverse(d.History)
	slices.Reverse(d.Actions)

	stream := d.Stream()
	if d.Status == Open {
		backlog := s.newBacklog(Request{})
		if err := backlog.load(ctx, s.config.Pool, stream); err != nil {
			return Detail{}, err
		}
		d.Behind = backlog.ahead(stream, id)
	}
	if n := len(d.Actions); d.Status == Resolved && n > 0 {
		stream = d.Actions[n-1].Stream
	}
	var err error
	d.State, err = s.state(ctx, stream)
	d.CanDryRun, d.EventHandler = s.whyNoDryRun(&d.Letter) == "", s.config.Registry.IsEventHandler(d.Aggregate)
	d.NextStep = s.advise(&d.Letter, d.State != nil && d.State.Version > 0)
	return d, err
}

func (d *Detail) scan(row pgx.Row, allowedHeaders []string) (err error) {
	var (
		headers  []byte
		closedAt *time.Time
	)
	d.Letter, err = scanLetter(row, (*[]byte)(&d.Subject), &headers, (*[]byte)(&d.Body), (*[]byte)(&d.EditedBody), &closedAt)
	d.Headers = map[string][]Bytes{}
	for name, values := range wire.ShowHeaders(headers, allowedHeaders) {
		d.Headers[name] = postgres.Column(values, func(value *string) Bytes { return append(Bytes{}, *value...) })
	}
	if closedAt != nil {
		d.ClosedAt = closedAt.UTC()
	}
	if d.journalID != d.CommandID {
		d.NewID = d.journalID
	}
	return err
}

func scanAttempt(row pgx.CollectableRow) (Attempt, error) {
	var (
		a      Attempt
		stream string
		detail *journal.Detail
	)
	err := row.Scan(&a.Time, &a.Attempt, &stream, &a.Command, &a.CommandID, &a.Outcome, &a.Build, &detail)
	a.Time, a.Stream = a.Time.UTC(), event.ParseStreamID(stream)
	if detail != nil {
		a.Error, a.Redrive = detail.Failure, detail.Redrive
	}
	return a, err
}

func scanAction(row pgx.CollectableRow) (Action, error) {
	var (
		a      Action
		stream string
	)
	err := row.Scan(&a.Token, &a.Action, &a.Actor, &a.Time, &a.Note, &a.Changes, &stream, &a.Command, (*[]byte)(&a.Body))
	a.Time, a.Stream = a.Time.UTC(), event.ParseStreamID(stream)
	if len(a.Changes) > 0 {
		a.Action = Repair
	}
	return a, err
}

func (s *Service) state(ctx context.Context, id event.StreamID) (*State, error) {
	if id.Validate() != nil || s.config.Registry.Shape(id.Aggregate) == "" {
		return nil, nil //nolint:nilerr,nilnil // There is no such aggregate to have a state.
	}
	out := &State{Stream: id}
	state, err := s.newDryRunner().session.State(ctx, id)
	if errors.IsRetryable(err) {
		return nil, err
	}
	if err == nil && state.Version > 0 {
		out.Version = state.Version
		out.State, err = state.JSON()
	}
	if err != nil {
		out.Error = engine.FailureOf(err).Message
	}
	return out, nil
}
