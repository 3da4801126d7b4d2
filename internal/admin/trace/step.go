package trace

import (
	"fmt"
	"iter"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
)

// A Kind is the sort of a step.
type Kind string

// The kinds.
const (
	Command    Kind = "command"
	Event      Kind = "event"
	Reaction   Kind = "reaction"
	ReadModel  Kind = "read_model" // shown only where an event has failed in it
	Message    Kind = "message"    // to a topic
	Withdrawal Kind = "withdrawal" // of a timer
)

// A State is where a step stands now. That of a step with a verdict is its [journal.Outcome].
type State string

// The states of steps that have no verdict.
const (
	Scheduled State = "scheduled"
	InOutbox  State = "in_outbox" // it awaits the relay
	Held      State = "held"      // the relay cannot publish it, or an earlier message of its key
	NotFed    State = "not_fed"   // the relay has not passed the event on to the reaction
	Owed      State = "owed"      // it awaits a consumer
	Waiting   State = "waiting"   // it has failed, or asked to wait, and will be tried again
	Redriving State = "redriving"

	Published State = "published"
	Replaced  State = "replaced"
	Withdrawn State = "withdrawn"
	Cancelled State = "cancelled" // by an operator
	Dropped   State = "dropped"   // by an operator
	NoRecord  State = "no_record"
	Unknown   State = "unknown" // a search for it ended at its limit
)

// Open reports whether something is still to happen to a step without an operator.
func (s State) Open() bool {
	return slices.Contains([]State{Scheduled, InOutbox, Held, NotFed, Owed, Waiting, Redriving}, s)
}

// A Link names a step.
type Link struct {
	Kind Kind `json:"kind"`

	// Name is that of the command, the event's type, the reaction, the read model, the topic or the withdrawn timer.
	Name string `json:"name"`

	// Stream is the aggregate of the command or the event. For a reaction or a read model it is that of its event.
	Stream  event.StreamID `json:"stream,omitzero"`
	Version int64          `json:"version,omitempty"` // of the event

	Time time.Time `json:"time,omitzero"` // of the event, or of the latest decision
	Ref  Ref       `json:"ref,omitzero"`  // traces it; zero if nothing has come of it yet
}

// String names a step for people. It must still be made safe to show.
func (l Link) String() string {
	switch l.Kind {
	case Event:
		return fmt.Sprintf("event %s %s@%d", l.Name, l.Stream, l.Version)
	case Reaction:
		return fmt.Sprintf("reaction %s on %s@%d", l.Name, l.Stream, l.Version)
	case ReadModel:
		return fmt.Sprintf("read model %s on %s@%d", l.Name, l.Stream, l.Version)
	case Message:
		return "message to " + l.Name
	case Withdrawal:
		return fmt.Sprintf("withdraw timer %q", l.Name)
	default:
		return fmt.Sprintf("%s %s", l.Name, l.Stream)
	}
}

// A Step is one thing that happened or is to happen, with what came of it.
type Step struct {
	Link
	ID    string `json:"id,omitempty"`    // of the command, event or message
	Focus bool   `json:"focus,omitempty"` // it was asked for

	State   State     `json:"state,omitempty"`  // empty for an event or a withdrawal
	Reason  string    `json:"reason,omitempty"` // for the state
	SentAt  time.Time `json:"sent_at,omitzero"` // when its cause was decided
	NextTry time.Time `json:"next_try,omitzero"`

	Body    deadletter.Bytes `json:"body,omitempty"`     // its start; absent once erased
	BodyCut bool             `json:"body_cut,omitempty"` // the body is longer

	Timer            *Timer     `json:"timer,omitempty"`
	Decisions        []Decision `json:"decisions,omitempty"` // oldest first
	EarlierDecisions int        `json:"earlier_decisions,omitempty"`
	DeadLetters      []*Letter  `json:"dead_letters,omitempty"`
	Actions          []Action   `json:"actions,omitempty"` // on its timer, its wait or its held message

	// Origin says how a step follows from the one above it, unless that one sent or wrote it.
	// For a root, it says what is known of its cause.
	Origin string `json:"origin,omitempty"`
	Above  *Link  `json:"above,omitempty"` // the cause of a root, where the trace is cut above it

	Steps []*Step `json:"steps,omitempty"`
	Cut   *Cut    `json:"cut,omitempty"`

	place      place
	sender     *sender // nil unless a decision in the trace sent it
	index      int     // among the effects of the step above
	effects    int     // how many it has had so far, shown or not
	belowFocus bool
}

// A Cut stands for the effects of a step, or the roots of a trace, that are left out.
type Cut struct {
	Steps int `json:"steps"`

	// Skip shows the next of them, in a query for the step or for the same trace.
	Skip int `json:"skip"`

	resumes bool
}

// add counts the step at an index as left out, of a list that is shown from skip.
func (c *Cut) add(index, skip int) *Cut {
	if c == nil {
		c = &Cut{}
	}
	c.Steps++
	if index >= skip && (!c.resumes || index < c.Skip) {
		c.Skip, c.resumes = index, true
	}
	return c
}

// A Timer is the schedule of a message that was not to go at once.
type Timer struct {
	Name  string    `json:"name,omitempty"`
	DueAt time.Time `json:"due_at"`
	Fired bool      `json:"fired"`
	By    *Link     `json:"by,omitempty"` // the step that replaced or withdrew it
}

// A Decision is one run of a command or a reaction that the journal has.
type Decision struct {
	N        int             `json:"n"`
	Attempt  int             `json:"attempt"`
	Outcome  journal.Outcome `json:"outcome"`
	Time     time.Time       `json:"time"`
	Redriven bool            `json:"redriven,omitempty"`
	Error    *engine.Failure `json:"error,omitempty"` // without its chain and stack
}

// A Letter is a step's dead letter.
type Letter struct {
	ID      int64    `json:"id"`
	Status  string   `json:"status"`
	Actions []Action `json:"actions,omitempty"` // the latest, oldest first
}

// An Action is what an operator did.
type Action struct {
	Action string    `json:"action"`
	Actor  string    `json:"actor"`
	Time   time.Time `json:"time"`
	Note   string    `json:"note,omitempty"`
}

func (s *Step) setBody(body []byte) {
	end := min(len(body), maxBody)
	for end < len(body) && end > maxBody-utf8.UTFMax && !utf8.RuneStart(body[end]) {
		end--
	}
	s.Body, s.BodyCut = slices.Clone(body[:end]), end < len(body)
}

// Failure returns that of the latest decision, or nil.
func (s *Step) Failure() *engine.Failure {
	if len(s.Decisions) == 0 {
		return nil
	}
	return s.Decisions[len(s.Decisions)-1].Error
}

// All yields every step with its depth, each before its effects.
func (t *Trace) All() iter.Seq2[int, *Step] {
	return func(yield func(int, *Step) bool) { visit(t.Steps, 0, yield) }
}

func visit(steps []*Step, depth int, yield func(int, *Step) bool) bool {
	for _, s := range steps {
		if !yield(depth, s) || !visit(s.Steps, depth+1, yield) {
			return false
		}
	}
	return true
}
