package replay

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// A Status is how a replayed decision compares with the original.
type Status string

// The statuses.
const (
	ExactMatch           Status = "exact_match"
	MatchWithinTolerance Status = "match_within_tolerance" // it differs only within the tolerance or at ignored paths
	Mismatch             Status = "mismatch"
	NoComparison         Status = "no_comparison"
	ReplayFailed         Status = "replay_failed"
)

// Finding reports whether s should stop a deploy.
func (s Status) Finding() bool { return s == Mismatch || s == ReplayFailed }

// A Result is the replay of one decision.
type Result struct {
	Aggregate   string    `json:"aggregate"`
	AggregateID string    `json:"aggregate_id"`
	Command     string    `json:"command"`
	CommandID   string    `json:"command_id"`
	N           int       `json:"n"` // 1, 2, 3… among the command's decisions
	Seq         int64     `json:"seq"`
	DecidedAt   time.Time `json:"decided_at"`
	Build       string    `json:"build"` // that made the original

	Status   Status        `json:"status"`
	Original Verdict       `json:"original"`
	Replayed *Verdict      `json:"replayed,omitempty"` // nil if the handler was not run, or could not finish
	Duration time.Duration `json:"duration_ns"`        // of the handler's run

	Delta *Delta `json:"delta,omitempty"` // for a mismatch, or a match within tolerance

	// Causes are the suspected causes of a mismatch, the likeliest first, or the reason
	// for no_comparison or replay_failed.
	Causes []Cause `json:"causes,omitempty"`

	// ProducerBody is the command's body, if this is its first decision and no handler sent it.
	ProducerBody []byte `json:"-"`

	refreshed []string // the lookups that were made again
}

// A Cause is a reason with its evidence.
type Cause struct {
	Kind   CauseKind `json:"kind"`
	Name   string    `json:"name,omitempty"` // of the lookup, or of the kind of aggregate that was read
	Detail string    `json:"detail"`
}

// String gives the kind, and the name if there is one.
func (c Cause) String() string {
	if c.Name == "" {
		return string(c.Kind)
	}
	return string(c.Kind) + " " + c.Name
}

// A CauseKind is a stable name for a reason.
type CauseKind string

// Suspected causes of a mismatch. InputsAltered also fails a replay that would match.
const (
	InputsAltered    CauseKind = "inputs_altered"
	Nondeterministic CauseKind = "nondeterministic"
	LookupChanged    CauseKind = "lookup_changed"
	LookupFetched    CauseKind = "lookup_fetched"
	OtherBuild       CauseKind = "other_build"
	Unexplained      CauseKind = "unexplained"
)

// Reasons for replay_failed.
const (
	LookupNotRecorded CauseKind = "lookup_not_recorded"
	ReadNotRecorded   CauseKind = "read_not_recorded"
	UnreadableHistory CauseKind = "unreadable_history"
	HandlerStuck      CauseKind = "handler_stuck"
	BodyRefused       CauseKind = "body_refused" // only in a check
)

// Reasons for no_comparison.
const (
	NotHandled    CauseKind = "not_handled"
	BodyErased    CauseKind = "body_erased"
	Erased        CauseKind = "erased"
	ComparisonOff CauseKind = "comparison_off"
)

// A Verdict is the outcome of a decision, with its events, messages and claims.
type Verdict struct {
	Outcome  journal.Outcome `json:"outcome"`
	Error    *Failure        `json:"error,omitempty"`
	Events   []Event         `json:"events,omitempty"`
	Messages []Message       `json:"messages,omitempty"`
	Claims   Claims          `json:"claims,omitempty"`
}

// String gives the outcome, and the error's code if that says more.
func (v *Verdict) String() string {
	if v.Error == nil || string(v.Error.Code) == string(v.Outcome) {
		return string(v.Outcome)
	}
	return string(v.Outcome) + " (" + string(v.Error.Code) + ")"
}

// A Failure is why a decision did not apply. Only Code and Class are compared.
type Failure = wire.VerdictError

// An Event is the part of an event that a handler decides.
type Event struct {
	Stream        event.StreamID  `json:"stream"`
	Version       int64           `json:"version"`
	Type          string          `json:"type"`
	SchemaVersion int             `json:"schema_version"`
	Data          json.RawMessage `json:"data"`
}

func eventOf(r *event.Record) Event {
	return Event{r.Stream, r.Version, r.Type, r.SchemaVersion, r.Data}
}

// Record returns e in the form that the registry decodes.
func (e *Event) Record() event.Record {
	return event.Record{Stream: e.Stream, Version: e.Version, Type: e.Type, SchemaVersion: e.SchemaVersion, Data: e.Data}
}

// A Message is an [engine.Message] whose body can be read and compared.
type Message struct {
	ID      string            `json:"id,omitempty"`
	Stream  event.StreamID    `json:"stream,omitzero"`
	Command string            `json:"command,omitempty"`
	Topic   string            `json:"topic,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	Body    json.RawMessage   `json:"body,omitempty"`
	Bytes   []byte            `json:"bytes,omitempty"` // a body that is not JSON
	At      time.Time         `json:"at,omitzero"`
	Timer   string            `json:"timer,omitempty"`
	Cancel  bool              `json:"cancel,omitempty"`
}

// Name is the message's command or topic, or "cancel".
func (m *Message) Name() string {
	switch {
	case m.Cancel:
		return "cancel"
	case m.Command != "":
		return m.Command
	}
	return m.Topic
}

// Describe says what the message does, to whom and when.
func (m Message) Describe() string {
	return engine.Message{Stream: m.Stream, Command: m.Command, Topic: m.Topic, At: m.At, Timer: m.Timer, Cancel: m.Cancel}.Describe()
}

// Line is [Message.Describe] with the start of any body.
func (m Message) Line() string {
	return strings.TrimSuffix(fmt.Sprintf("%s: %.200s", m.Describe(), string(m.Body)), ": ")
}

func messagesOf(sent []engine.Message) []Message {
	var messages []Message
	for _, m := range sent {
		shown := Message{
			ID: m.ID, Stream: m.Stream, Command: m.Command, Topic: m.Topic, Headers: m.Headers,
			Bytes: m.Body, At: m.At.UTC(), Timer: m.Timer, Cancel: m.Cancel,
		}
		if utf8.Valid(m.Body) && json.Valid(m.Body) {
			shown.Body, shown.Bytes = m.Body, nil
		}
		messages = append(messages, shown)
	}
	return messages
}

func failureOf(f *engine.Failure) *Failure {
	if f == nil {
		return nil
	}
	return &Failure{Code: f.Code, Class: f.Class, Stage: f.Stage, Message: f.Message}
}

func newResult(re *rerun) *Result {
	e := re.entry
	return &Result{
		Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Command: e.Command, CommandID: e.CommandID,
		N: e.N, Seq: e.Seq, DecidedAt: e.Time, Build: e.Build, ProducerBody: producerBody(e),
		Original: Verdict{
			Outcome: e.Outcome, Error: failureOf(e.Failure), Events: re.events, Messages: messagesOf(e.Messages),
			Claims: claimsOf(e.Lookups, e.Outcome == journal.Applied),
		},
	}
}

// producerBody returns nil for a retry, and for a command that a handler sent: such a command has
// a causation id, and its own id is a version 8 UUID.
func producerBody(e *journal.Entry) []byte {
	id, err := uuid.Parse(e.CommandID)
	if e.N > 1 || err == nil && id.Version() == 8 && e.Headers[wire.HeaderCausationID] != "" {
		return nil
	}
	return e.Body
}

// verdictOf gives a new decision its outcome. Whether a retryable failure is
// tried again is the consumer's choice and no handler's, so the original outcome stands.
func verdictOf(d *engine.Decision, original *journal.Entry) *Verdict {
	v := &Verdict{Error: failureOf(engine.FailureOf(d.Err)), Messages: messagesOf(d.Messages), Claims: claimsOf(d.Lookups, d.Err == nil)}
	for i := range d.Events {
		v.Events = append(v.Events, eventOf(&d.Events[i]))
	}
	switch {
	case v.Error == nil:
		v.Outcome = journal.Applied
	case v.Error.Code == errors.CodeRejected:
		v.Outcome = journal.Rejected
	case v.Error.Class == errors.Permanent:
		v.Outcome = journal.DeadLettered
	case original.Failure != nil && original.Failure.Class == errors.Retryable:
		v.Outcome = original.Outcome
	default:
		v.Outcome = journal.Retry
	}
	return v
}

func (r *Result) end(status Status, causes ...Cause) *Result {
	r.Status, r.Causes = status, causes
	return r
}
