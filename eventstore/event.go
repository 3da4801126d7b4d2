package eventstore

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// A StreamID names the event stream of one aggregate.
type StreamID struct {
	Aggregate string // the kind, such as "account"
	ID        string // up to 256 bytes of UTF-8 without NUL
}

// ParseStreamID is the inverse of [StreamID.String].
func ParseStreamID(s string) StreamID {
	aggregate, id, _ := strings.Cut(s, "/")
	return StreamID{Aggregate: aggregate, ID: id}
}

// String returns "aggregate/id", which is how PostgreSQL stores it.
func (s StreamID) String() string { return s.Aggregate + "/" + s.ID }

// MarshalText implements [encoding.TextMarshaler].
func (s StreamID) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (s *StreamID) UnmarshalText(text []byte) error {
	*s = ParseStreamID(string(text))
	return nil
}

// Validate returns an invalid_identity error unless s can be stored and published.
func (s StreamID) Validate() error {
	if err := wire.CheckName("aggregate name", s.Aggregate); err != nil {
		return err
	}
	return wire.CheckID("aggregate id", s.ID)
}

// An Event is one stored fact.
type Event struct {
	Stream        StreamID        `json:"stream"`
	Version       int64           `json:"version"` // its place in the stream: 1, 2, 3…
	ID            uuid.UUID       `json:"id"`
	Type          string          `json:"type"`           // such as "deposited"
	SchemaVersion int             `json:"schema_version"` // of Data's shape, from 1
	Data          json.RawMessage `json:"data"`
	Time          time.Time       `json:"time"`
	Metadata
}

// Metadata says what caused an event. Every field is optional.
type Metadata struct {
	CommandID     string `json:"command_id,omitempty"`
	CorrelationID string `json:"correlation_id,omitempty"`
	CausationID   string `json:"causation_id,omitempty"`
	Traceparent   string `json:"traceparent,omitempty"`
}

// validate refuses what PostgreSQL could not store or NATS could not carry.
func (e *Event) validate(maxBytes int) error {
	if err := wire.CheckName("event type", e.Type); err != nil {
		return err
	}
	if len(e.Data) > maxBytes {
		return errors.HandlerAt(errors.StageExecution, errors.CodeTooLarge,
			fmt.Errorf("event %s is %d bytes, and the limit is %d", e.Type, len(e.Data), maxBytes))
	}
	if !utf8.Valid(e.Data) || !json.Valid(e.Data) {
		return errors.Repository(errors.CodeEncoding, "", fmt.Errorf("the data of event %s is not valid JSON", e.Type))
	}
	for _, text := range []string{e.CommandID, e.CorrelationID, e.CausationID, e.Traceparent} {
		if text == "" {
			continue
		}
		if err := wire.CheckID("event metadata", text); err != nil {
			return err
		}
	}
	return nil
}
