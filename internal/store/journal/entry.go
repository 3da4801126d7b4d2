// Package journal stores what became of each command: its decisions, with
// everything needed to make them again, and its dead letter.
//
// The journal is one append-only table. The rows of a [Key] are at once the
// inbox that makes a resent command harmless, the count of its attempts, and
// its history. A command that applies at once costs one row and one index entry.
package journal

import (
	"bytes"
	"crypto/sha256"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
)

// An Outcome is how a decision ended.
type Outcome string

// The outcomes. All but Retry are verdicts.
const (
	Applied      Outcome = "applied"
	Rejected     Outcome = "rejected"
	DeadLettered Outcome = "dead_lettered"
	Retry        Outcome = "retry"
)

// NotRead is the Version of an entry that did not depend on its stream.
const NotRead = -1

// A Key is a command's identity.
type Key struct {
	Stream    event.StreamID `json:"stream"`
	CommandID string         `json:"command_id"`
}

// An Entry is one decision.
type Entry struct {
	Key
	Seq     int64     `json:"seq"` // set by PostgreSQL; orders the decisions of a stream
	N       int       `json:"n"`   // 1, 2, 3… for one Key
	Attempt int       `json:"attempt"`
	Command string    `json:"command"`
	Outcome Outcome   `json:"outcome"`
	Time    time.Time `json:"time"` // as the handler saw it
	Build   string    `json:"build"`
	Handled bool      `json:"handled"` // the result came from the application's code, so replay can compare it

	Version  int64 `json:"version"`  // of the addressed stream as read, or NotRead
	Appended int   `json:"appended"` // events added to the addressed stream

	Body       []byte `json:"body"`                  // nil once erased
	BodyDigest []byte `json:"body_digest,omitempty"` // set only once the body is erased
	Digest     []byte `json:"digest"`                // see [Entry.InputDigest]

	Detail
}

// Detail is the part of an Entry that most commands leave empty.
type Detail struct {
	Headers  map[string]string `json:"headers,omitempty"`
	Others   []Read            `json:"others,omitempty"` // streams read besides the addressed one
	Lookups  []engine.Lookup   `json:"lookups,omitempty"`
	Messages []engine.Message  `json:"messages,omitempty"`
	Failure  *engine.Failure   `json:"failure,omitempty"`
	DueAt    time.Time         `json:"due_at,omitzero"`  // of the next attempt, after a Retry
	Redrive  uuid.UUID         `json:"redrive,omitzero"` // the action that this decision ran under
	Erased   bool              `json:"erased,omitempty"` // a person's data has been blanked in it, or in what it read
}

func (d *Detail) empty() bool {
	return len(d.Headers)+len(d.Others)+len(d.Lookups)+len(d.Messages) == 0 && d.Failure == nil && d.Redrive == uuid.Nil && !d.Erased
}

// A Read is a stream that a decision saw at Version, and added Appended events to.
type Read struct {
	Stream   event.StreamID `json:"stream"`
	Version  int64          `json:"version"`
	Appended int            `json:"appended,omitempty"`
}

// NewEntry records what a decision saw and produced. The caller fills in
// the rest: N, Attempt, Outcome, Build, DueAt and Redrive.
func NewEntry(in *engine.Input, d *engine.Decision) Entry {
	e := Entry{
		Key:     Key{Stream: in.Stream, CommandID: in.CommandID},
		Command: in.Command, Time: in.Time, Handled: d.Handled, Version: NotRead, Body: in.Body,
		Detail: Detail{Headers: in.Headers, Lookups: d.Lookups, Messages: d.Messages},
	}
	if e.Body == nil {
		e.Body = []byte{}
	}
	for _, r := range d.Reads {
		read := Read{Stream: r.Before.Stream, Version: r.Before.Version, Appended: int(r.After.Version - r.Before.Version)}
		if read.Stream == e.Stream {
			e.Version, e.Appended = read.Version, read.Appended
		} else {
			e.Others = append(e.Others, read)
		}
	}
	if d.Err != nil {
		e.Failure = engine.FailureOf(d.Err)
	}
	e.Digest = e.InputDigest()
	return e
}

// Input returns the command as its handler saw it.
func (e *Entry) Input() engine.Input {
	return engine.Input{Stream: e.Stream, Command: e.Command, CommandID: e.CommandID, Body: e.Body, Headers: e.Headers, Time: e.Time, Stored: e.Handled}
}

// Reads lists every stream that the decision saw, the addressed one first.
func (e *Entry) Reads() []Read {
	if e.Version == NotRead {
		return e.Others
	}
	return append([]Read{{Stream: e.Stream, Version: e.Version, Appended: e.Appended}}, e.Others...)
}

// Matches reports whether a command is the one that e decided: the same name and
// the same value. Once the body is erased, only the same bytes match. Once a person has
// been forgotten, whatever has been blanked counts as the same.
func (e *Entry) Matches(registry *engine.Registry, command string, data []byte) bool {
	if e.Erased && e.Command == command && (e.Body == nil || registry.SameButPersonal(e.Stream.Aggregate, command, e.Body, data)) {
		return true
	}
	if e.Body == nil {
		sum := sha256.Sum256(data)
		return e.Command == command && bytes.Equal(sum[:], e.BodyDigest)
	}
	return e.Command == command && bytes.Equal(e.Body, data) || registry.SameCommand(e.Stream.Aggregate, e.Command, e.Body, command, data)
}
