// Package action is the record of what operators do to waiting commands, timers and held
// messages. Each change commits together with its record. Dead letters have a history of their own.
package action

import (
	"context"
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const maxNoteBytes = 1024

// A Verb is what an operator has done. The values are stored.
type Verb string

// The verbs.
const (
	TryNow       Verb = "try_now"
	FireTimer    Verb = "fire_timer"
	CancelTimer  Verb = "cancel_timer"
	RetryMessage Verb = "retry_message"
	DropMessage  Verb = "drop_message"
)

// By says who acts, and why.
type By struct {
	Actor string `json:"actor"`
	Note  string `json:"note,omitempty"`
}

// Check refuses what could not be put on record.
func (by By) Check() error {
	if by.Actor == "" || len(by.Actor) > wire.MaxIDBytes || len(by.Note) > maxNoteBytes {
		return errors.Invalid("the actor must have 1 to %d bytes, and the note at most %d", wire.MaxIDBytes, maxNoteBytes)
	}
	return CheckText("the actor and the note", by.Actor, by.Note)
}

// CheckText refuses what PostgreSQL would not take as text.
func CheckText(what string, texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return errors.Invalid("%s must be UTF-8 without NUL", what)
		}
	}
	return nil
}

// A Subject is what an action is done to.
type Subject struct {
	Aggregate   string `json:"aggregate,omitempty"`
	AggregateID string `json:"aggregate_id,omitempty"`
	MessageID   string `json:"message_id,omitempty"` // which is also a command's id
	Target      string `json:"target"`               // in words
}

// A Record is one action.
type Record struct {
	ID      int64     `json:"id"`
	ActedAt time.Time `json:"acted_at"`
	Action  Verb      `json:"action"`
	By
	Subject
}

// A Filter chooses records. An empty field matches any.
type Filter struct{ Aggregate, AggregateID string }

// A Listing is a page of records, newest first.
type Listing struct {
	Actions []Record `json:"actions"`
	Next    int64    `json:"next,omitempty,string"` // the cursor of the next page
}

// List returns the records before a cursor, or with 0 the latest.
func (s Store) List(ctx context.Context, f Filter, cursor int64, limit int) (Listing, error) {
	if err := CheckText("a filter", f.Aggregate, f.AggregateID); err != nil {
		return Listing{}, err
	}
	if cursor == 0 {
		cursor = math.MaxInt64
	}
	records, err := Query(ctx, s, "list the operators' actions", pgx.RowToStructByPos[Record], `
		SELECT id, acted_at AT TIME ZONE 'UTC', action, actor, note, aggregate, aggregate_id, message_id, target FROM settle.operator_actions
		WHERE id < @cursor::bigint AND @aggregate::text IN ('', aggregate) AND (@id::text = '' OR aggregate_id = @id::text)
		ORDER BY id DESC LIMIT @limit::integer`,
		pgx.NamedArgs{"cursor": cursor, "aggregate": f.Aggregate, "id": f.AggregateID, "limit": limit + 1})
	if len(records) > limit {
		return Listing{Actions: records[:limit], Next: records[limit-1].ID}, err
	}
	return Listing{Actions: records}, err
}

// Put adds records to a transaction, one for each subject.
func (s Store) Put(ctx context.Context, tx pgx.Tx, verb Verb, by By, subjects ...Subject) error {
	_, err := tx.Exec(ctx, s.Schema().SQL(`
		INSERT INTO settle.operator_actions (action, actor, note, aggregate, aggregate_id, message_id, target)
		SELECT $1::text, $2::text, $3::text, * FROM unnest($4::text[], $5::text[], $6::text[], $7::text[])`), string(verb), by.Actor, by.Note,
		postgres.Column(subjects, func(s *Subject) string { return s.Aggregate }), postgres.Column(subjects, func(s *Subject) string { return s.AggregateID }),
		postgres.Column(subjects, func(s *Subject) string { return s.MessageID }), postgres.Column(subjects, func(s *Subject) string { return s.Target }))
	return err
}
