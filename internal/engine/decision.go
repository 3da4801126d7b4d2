// Package engine runs an application's handlers. It does no I/O of its own:
// the consumer, dry runs, replay and the test kit each give [Registry.Decide] an
// [Input] and an [Env], and get a [Decision] back.
package engine

import (
	"context"
	"encoding/json"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// Input is a command as its handler sees it, and as the journal stores it.
type Input struct {
	Stream    event.StreamID
	Command   string
	CommandID string
	Body      []byte
	Headers   map[string]string // the allowed ones, under their canonical names; nil if none
	Time      time.Time         // UTC, in whole microseconds

	// Stored means that a build has checked the body before, so that it may have
	// fields which have been dropped since, or lack new ones. See also [StoredEnv].
	Stored bool
}

// Env is everything outside the Input that a decision may depend on.
type Env interface {
	// State returns an aggregate's state, at version 0 if it has no events.
	// Decide asks once for each stream.
	State(ctx context.Context, id event.StreamID) (*State, error)

	// Lookup answers a lookup. A live Env returns fetch(ctx); replay returns
	// what was recorded. Decide asks once for each name and key.
	Lookup(ctx context.Context, name, key string, fetch func(context.Context) Lookup) (Lookup, error)
}

// A Decision is what a command came to, and what that depended on.
type Decision struct {
	// Reads lists the streams that the decision depends on, the addressed one
	// first. It is empty if the command failed before any state was needed.
	Reads   []Read
	Lookups []Lookup

	// Claims lists the keys that the decision depends on. Only a [ClaimEnv] gives it any.
	Claims []Claim

	// Events are complete and ready to store, grouped by stream in the order
	// of Reads. Events and Messages are empty if Err is set.
	Events   []event.Record
	Twins    []Twin // one for each event
	Messages []Message

	// Err is why the command failed. Its Error and Unwrap methods are safe to
	// call, whatever the handler returned.
	Err error

	// Aborted means that Err is a retryable error of the Env, such as an
	// outage. There is then no decision, whatever the handler made of it.
	Aborted bool

	// Handled reports whether the command got past the checks of its name and
	// body, so that running it again is a meaningful comparison.
	Handled bool
}

// Fail makes d a failure, which depends on all that d did and changes nothing.
func (d *Decision) Fail(err error) {
	d.Events, d.Twins, d.Messages, d.Err = nil, nil, nil, err
	for i := range d.Reads {
		d.Reads[i].After = d.Reads[i].Before
	}
	for i := range d.Claims {
		d.Claims[i].After = d.Claims[i].Before
	}
}

// A Read is one stream that a decision saw, and perhaps appended to.
type Read struct {
	Before *State
	After  *State // Before itself, unless the decision appends to the stream
}

// A Lookup is the recorded answer to a question that a handler asked the
// outside world.
type Lookup struct {
	Name    string          `json:"name"`
	Key     string          `json:"key,omitempty"`
	Value   json.RawMessage `json:"value,omitempty"`
	Failure *Failure        `json:"failure,omitempty"`
}

// A Failure is an error in its stored form.
type Failure struct {
	Code    errors.Code  `json:"code"`
	Class   errors.Class `json:"class"`
	Stage   errors.Stage `json:"stage"`
	Message string       `json:"message"`
	Chain   []string     `json:"chain,omitempty"` // the causes, outermost first, as "type: text"
	Stack   string       `json:"stack,omitempty"` // of a panic

	RetryAfter time.Duration `json:"retry_after,omitempty"` // in nanoseconds
}

// A Message is something that a decision sends through the outbox: a follow-up
// command, any other message, or the cancellation of a scheduled one.
type Message struct {
	ID string `json:"id,omitempty"` // stable: derived from the command's identity

	// A follow-up command has Stream and Command. Any other message has Topic.
	Stream  event.StreamID `json:"stream,omitzero"`
	Command string         `json:"command,omitempty"`
	Topic   string         `json:"topic,omitempty"`

	Headers map[string]string `json:"headers,omitempty"`
	Body    []byte            `json:"body,omitempty"`

	// At, unless zero, is when to send it. Timer names a scheduled message
	// within the deciding aggregate, and replaces an earlier one of that name.
	At    time.Time `json:"at,omitzero"`
	Timer string    `json:"timer,omitempty"`

	// Cancel withdraws the message that Timer names, and sends nothing.
	Cancel bool `json:"cancel,omitempty"`
}
