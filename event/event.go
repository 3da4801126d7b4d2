// Package event holds the values that the rest of Settle passes around: the id
// of a stream, and an event as it is stored.
package event

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/google/uuid"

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

// A Record is one event in its stored form.
type Record struct {
	_ struct{}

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
	_ struct{}

	CommandID     string `json:"command_id,omitempty"`
	CorrelationID string `json:"correlation_id,omitempty"`
	CausationID   string `json:"causation_id,omitempty"`
	Traceparent   string `json:"traceparent,omitempty"`

	// Headers are those of the command that the application names in handlers.CarryHeaders.
	Headers Headers `json:"headers,omitzero"`

	// Imported marks history that was brought from elsewhere. Read models get such
	// an event, reactions do not, and it is published with the header Settle-Imported.
	Imported bool `json:"imported,omitempty"`
}
