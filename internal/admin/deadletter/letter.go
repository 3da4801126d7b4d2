package deadletter

import (
	"context"
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// A Status says where a dead letter stands.
type Status string

// The statuses. The first two are unresolved.
const (
	Open      Status = "open"
	Redriving Status = "redriving" // until the redrive has its verdict
	Resolved  Status = "resolved"
	Discarded Status = "discarded"
)

// A Letter is a dead letter with its latest failure.
type Letter struct {
	ID          int64        `json:"id"`
	CommandID   string       `json:"command_id"` // as the producer gave it
	Aggregate   string       `json:"aggregate"`
	AggregateID string       `json:"aggregate_id"` // empty if the subject had no usable one
	Command     string       `json:"command"`
	Code        errors.Code  `json:"code"`
	Class       errors.Class `json:"class"`
	Stage       errors.Stage `json:"stage"`
	Message     string       `json:"message"`
	Attempts    int          `json:"attempts"`
	Status      Status       `json:"status"`
	FailedAt    time.Time    `json:"failed_at"`
	Cause       string       `json:"cause"` // names its [Group]

	journalID string
	edited    bool      // the body that failed last is not the original
	token     uuid.UUID // while it is redriving
}

const letterColumns = `d.id, d.command_id, d.stream, d.command, d.code, d.class, d.stage, d.message, d.attempts, d.status,
	d.failed_at, d.cause, d.journal_id, d.redrive, d.edited_body IS NOT NULL`

// scanLetter reads a row that starts with letterColumns.
func scanLetter(row pgx.Row, more ...any) (Letter, error) {
	var (
		l      Letter
		stream string
		cause  int64
		token  *uuid.UUID
	)
	err := row.Scan(append([]any{
		&l.ID, &l.CommandID, &stream, &l.Command, &l.Code, &l.Class, &l.Stage, &l.Message, &l.Attempts, &l.Status,
		&l.FailedAt, &cause, &l.journalID, &token, &l.edited,
	}, more...)...)
	id := event.ParseStreamID(stream)
	l.Aggregate, l.AggregateID, l.FailedAt, l.Cause = id.Aggregate, id.ID, l.FailedAt.UTC(), journal.CauseName(l.Code, cause)
	if token != nil {
		l.token = *token
	}
	return l, err
}

// Stream returns the aggregate that the latest failure was addressed to.
func (l *Letter) Stream() event.StreamID {
	return event.StreamID{Aggregate: l.Aggregate, ID: l.AggregateID}
}

func (l *Letter) unresolved() bool { return l.Status == Open || l.Status == Redriving }

// content is the part of a letter that may be large, and so is read for one at a time.
type content struct {
	headers []byte
	command string // as it failed last
	body    []byte // as it failed last
}

func (s *Service) content(ctx context.Context, id int64) (content, error) {
	return s.contentIn(ctx, s.config.Pool, id)
}

func (s *Service) contentIn(ctx context.Context, db postgres.Querier, id int64) (content, error) {
	var c content
	b := postgres.NewPinnedBatch()
	b.Queue(s.schema.SQL(`SELECT headers, command, coalesce(edited_body, body) FROM settle.dead_letters WHERE id = $1::bigint`), id).
		QueryRow(func(row pgx.Row) error { return row.Scan(&c.headers, &c.command, &c.body) })
	err := postgres.Classify("read a dead letter", db.SendBatch(ctx, b).Close())
	return c, notFound(id, err)
}

func notFound(id int64, err error) error {
	if errors.Is(err, pgx.ErrNoRows) {
		return fmt.Errorf("%w: %d", ErrNotFound, id)
	}
	return err
}

// Bytes are kept exactly in JSON: as a string if they are UTF-8, and otherwise
// as {"base64": "…"}. Nil is null.
type Bytes []byte

type encodedBytes struct {
	Base64 []byte `json:"base64"`
}

// MarshalJSON implements [json.Marshaler].
func (b Bytes) MarshalJSON() ([]byte, error) {
	switch {
	case b == nil:
		return []byte("null"), nil
	case utf8.Valid(b):
		return json.Marshal(string(b))
	}
	return json.Marshal(encodedBytes{b})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (b *Bytes) UnmarshalJSON(data []byte) error {
	var text *string
	if json.Unmarshal(data, &text) == nil {
		*b = nil
		if text != nil {
			*b = append(Bytes{}, *text...)
		}
		return nil
	}
	var encoded encodedBytes
	if json.Unmarshal(data, &encoded) != nil || encoded.Base64 == nil {
		return errors.New(`a body must be a string, or {"base64": "…"}`)
	}
	*b = encoded.Base64
	return nil
}

// String returns the bytes as they are, which may not be fit to print.
func (b Bytes) String() string { return string(b) }
