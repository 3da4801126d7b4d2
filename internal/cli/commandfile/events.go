package commandfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"reflect"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/history"
	schemas "github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

// EventShape shows people what a row of events looks like.
const EventShape = `{"aggregate": …, "id": …, "version": 1, "event": …, "time": …, "data": {…}}`

// An eventRow has raw fields where exports write either a number or a string.
type eventRow struct {
	Aggregate     string          `json:"aggregate"`
	ID            json.RawMessage `json:"id"`
	Version       json.RawMessage `json:"version"`
	Event         string          `json:"event"`
	Time          string          `json:"time"`
	Data          json.RawMessage `json:"data,omitempty"`
	SchemaVersion json.RawMessage `json:"schema_version,omitempty"`
	EventID       *string         `json:"event_id"`
	CorrelationID json.RawMessage `json:"correlation_id,omitempty"`
	CausationID   json.RawMessage `json:"causation_id,omitempty"`

	Headers map[string]string `json:"headers,omitempty"`
	Claims  []history.Claim   `json:"claims,omitempty"`
}

var eventRowSchema, _ = schemas.Of(reflect.TypeFor[eventRow]()) // it fails only for a type that JSON cannot hold

// Events is [Rows] for a file of events, of any length. It holds only a window of the text.
func Events(text io.Reader) iter.Seq[history.Row] {
	return func(yield func(history.Row) bool) {
		for v := range values(&cursor{line: 1, more: text}) {
			row := history.Row{Line: v.line, Err: v.err}
			if v.err == nil {
				row.Err = parseEvent(v.raw, &row)
			}
			if !yield(row) {
				return
			}
		}
	}
}

func parseEvent(raw json.RawMessage, into *history.Row) error {
	if raw[0] != '{' {
		return errors.New("a row must be an object like " + EventShape)
	}
	var row eventRow
	if err := eventRowSchema.Decode(raw, &row); err != nil {
		return err
	}
	headers, err := event.NewHeaders(row.Headers)
	if err != nil {
		return err
	}
	e := &into.Event
	e.Headers, into.Claims = headers, row.Claims
	e.Stream.Aggregate, e.Type, e.Data = row.Aggregate, row.Event, row.Data
	if absent(row.Data) {
		e.Data = json.RawMessage("{}")
	}
	var schemaVersion int64
	err = cmp.Or(
		setID(&e.Stream.ID, "id", row.ID), setID(&e.CorrelationID, "correlation_id", row.CorrelationID), setID(&e.CausationID, "causation_id", row.CausationID),
		setNumber(&e.Version, "version", row.Version), setNumber(&schemaVersion, "schema_version", row.SchemaVersion), setTime(&e.Time, row.Time),
	)
	e.SchemaVersion = int(schemaVersion)
	if err != nil || row.EventID == nil || *row.EventID == "" {
		return err
	}
	e.ID, err = uuid.Parse(*row.EventID)
	if err != nil {
		return fmt.Errorf(`"event_id" must be a UUID, not %.40q`, *row.EventID)
	}
	return nil
}

func absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

func setID(id *string, key string, value json.RawMessage) (err error) {
	if absent(value) {
		return nil
	}
	*id, err = text(value)
	switch {
	case err != nil:
		return fmt.Errorf("%q %w", key, err)
	case *id == "":
		return nil
	}
	return wire.CheckID(key, *id)
}

func setNumber(n *int64, key string, value json.RawMessage) error {
	if absent(value) {
		return nil
	}
	given, err := version(value)
	if err != nil {
		return fmt.Errorf("%q %w", key, err)
	}
	*n = *given
	return nil
}

// timeLayouts are RFC 3339, and the spellings of it that databases print. Each has a zone.
var timeLayouts = []string{
	time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07",
	"2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05Z0700", "2006-01-02 15:04:05Z07", "2006-01-02 15:04:05 Z07:00", "2006-01-02 15:04:05 Z0700",
}

func setTime(t *time.Time, text string) error {
	for _, layout := range timeLayouts {
		if parsed, err := time.Parse(layout, text); err == nil {
			*t = parsed
			return nil
		}
	}
	return fmt.Errorf(`"time" must be a date and a time with its zone, like 2019-03-01T09:30:00Z, not %.40q`, text)
}
