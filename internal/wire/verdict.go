package wire

import (
	"encoding/json"

	"github.com/settle/settle/errors"
)

// A Verdict is the JSON that answers a command's Settle-Reply-To.
type Verdict struct {
	CommandID   string         `json:"command_id"`
	Outcome     string         `json:"outcome"` // applied, rejected or dead_lettered
	Duplicate   bool           `json:"duplicate"`
	Aggregate   string         `json:"aggregate"`
	AggregateID string         `json:"aggregate_id"`
	Version     int64          `json:"version"` // of the aggregate, after the command
	Events      []VerdictEvent `json:"events"`
	Error       *VerdictError  `json:"error"`
}

// A VerdictEvent is one event that an applied command appended.
type VerdictEvent struct {
	Aggregate   string          `json:"aggregate"`
	AggregateID string          `json:"aggregate_id"`
	Version     int64           `json:"version"`
	Type        string          `json:"type"`
	Data        json.RawMessage `json:"data,omitempty"` // left out if the verdict would not fit in a message
}

// A VerdictError says why a command was not applied.
type VerdictError struct {
	Code    errors.Code  `json:"code"`
	Class   errors.Class `json:"class"`
	Stage   errors.Stage `json:"stage"`
	Message string       `json:"message"`
}
