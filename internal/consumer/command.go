package consumer

import (
	"cmp"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/subscription/reaction"
	"github.com/settle/settle/internal/wire"
)

// A message is what the command stream stored.
type message struct {
	subject string
	headers map[string][]string
	data    []byte
	seq     uint64
	stored  int64 // Unix nanoseconds

	ref obligation.Ref // unchecked

	garbled []byte // its header block, if that cannot be read
}

// id returns a command id that no other message has. The time tells the message from one of a recreated stream.
func (m *message) id() string {
	return "msg-" + strconv.FormatInt(m.stored, 36) + "-" + strconv.FormatUint(m.seq, 10)
}

// A command is a message that has been read. Any bytes make one: what is wrong
// with them goes in problem, and the rest is still fit to be stored. While its
// lane is in a batch, only the goroutine that owns the batch may touch it.
type command struct {
	message
	key     journal.Key
	name    string
	body    []byte
	carried map[string]string
	givenID string // the id that its verdict and dead letter show
	replyTo string
	origin  string // the subject that the producer wrote, if it was forwarded here

	cloudEvent []byte // the structured-mode event whose data is body; nil for any other message

	problem error             // it fails with this, without reaching its handler
	forward *outgoing.Message // it belongs on another subject
	void    bool              // there is nothing to do but ack

	token   uuid.UUID        // of a redrive, until PostgreSQL has been asked
	redrive *journal.Redrive // once PostgreSQL has authorised it
	renamed bool             // its id was taken, so key has one of its own
	seen    bool             // it has been in a batch or has been parked, so the journal may well have it

	assumedNew bool // the current try has not looked for it in the journal

	call *call // the latest; its decision stands for as long as the states that it read are current
}

// A parser turns messages into commands.
type parser struct {
	*Config
	allowed    []string // headers
	maxPayload int
}

func (p parser) parse(m message, address wire.Address) *command {
	m.ref = obligation.RefOf(m.headers)
	binary, eventProblem := p.toBinaryMode(m, address)
	m.headers = binary.Headers // a dead letter keeps the event's attributes for its redrive
	envelope := wire.ReadEnvelope(m.headers, p.allowed)
	id, canonical, addressProblem := address.ID()
	c := &command{
		message: m, name: storable(address.Command), body: binary.Body, carried: envelope.Carried,
		key: journal.Key{Stream: event.StreamID{Aggregate: storable(address.Aggregate), ID: id}, CommandID: envelope.CommandID},
	}
	if envelope.CommandID == "" || envelope.IDProblem != nil || addressProblem != nil {
		c.key.CommandID = m.id()
	}
	c.givenID = cmp.Or(envelope.CommandID, c.key.CommandID)
	if envelope.IDProblem != nil {
		c.givenID = wire.Printable(c.givenID, wire.MaxIDBytes)
	}
	if binary.Structured {
		c.cloudEvent = m.data
	}
	c.problem = cmp.Or(addressProblem, eventProblem, envelope.IDProblem, envelope.Problem, wire.CheckBodySize(c.body, p.MaxBody))
	if m.garbled != nil { // it may hold the command's id, or a condition on it
		c.problem = errors.Invalid("the headers cannot be read: a name or a value may contain a line break")
	}
	if wire.MayReplyTo(envelope.ReplyTo, p.InboxPrefix) {
		c.replyTo = envelope.ReplyTo
	}
	if envelope.Redrive != "" {
		c.token, _ = uuid.Parse(envelope.Redrive) // any other text is no token
	}
	if envelope.Subject != "" {
		c.origin = p.sameCommand(envelope.Subject, address, id)
	}
	if !canonical && c.problem == nil && p.Registry.Knows(address.Aggregate, address.Command) {
		c.problem = p.planForward(c, address)
	}
	return c
}

// toBinaryMode unwraps a CloudEvent, except for a source, which gets a message as it was published.
func (p parser) toBinaryMode(m message, address wire.Address) (wire.Message, error) {
	if p.Registry.Source(address.Aggregate) != nil {
		return wire.Message{Headers: m.headers, Body: m.data}, nil
	}
	return wire.ToBinaryMode(m.headers, m.data, !p.Registry.TakesKey(address.Aggregate, address.Command, wire.CEMarkerKey))
}

// storable returns a name from a subject in a form that the journal can hold.
// One that has to change is no registered name, before or after.
func storable(name string) string {
	if wire.CheckName("", name) == nil {
		return name
	}
	return strings.ReplaceAll(wire.Printable(name, wire.MaxNameBytes+1), "/", `\x2f`)
}

// sameCommand returns subject if it is another spelling of the address.
func (p parser) sameCommand(subject string, address wire.Address, id string) string {
	other := p.Namespace.ParseAddress(subject)
	if p.Namespace.Subject(other) == subject && other.Aggregate == address.Aggregate && other.Command == address.Command &&
		wire.UnescapeID(other.Spelling) == id {
		return subject
	}
	return ""
}

// planForward sends a command on to its canonical subject, so that its
// aggregate has one owner. The copy names its id, which makes a repeat harmless.
func (p parser) planForward(c *command, address wire.Address) error {
	headers := map[string]string{wire.HeaderCommandID: c.key.CommandID}
	maps.Copy(headers, c.carried)
	if c.replyTo != "" {
		headers[wire.HeaderReplyTo] = c.replyTo
	}
	if subject := p.Namespace.Subject(address); wire.Printable(subject, len(subject)+1) == subject {
		headers[wire.HeaderSubject] = subject
	}
	m := outgoing.Message{
		Topic: p.Namespace.CommandSubject(address.Aggregate, address.Command, c.key.Stream.ID),
		Key:   c.key.Stream.String(), Headers: headers, Body: c.body,
	}
	if c.cloudEvent != nil {
		m.Body, headers[wire.HeaderContentType] = c.cloudEvent, wire.CEStructuredType
	}
	if err := outgoing.Check(p.Namespace, m, p.maxPayload); err != nil {
		return err
	}
	c.forward = &m
	return nil
}

// authorise turns a message that carries a redrive's token into that redrive.
// A token that PostgreSQL does not know, or that came to the wrong aggregate,
// is ignored.
func (p parser) authorise(c *command, redrive *journal.Redrive) {
	c.token = uuid.Nil
	if redrive == nil {
		return
	}
	unroutable := redrive.Stream.Validate()
	if unroutable == nil && (redrive.Stream != c.key.Stream || c.forward != nil) {
		return
	}
	// A header that was unusable the first time is left out, so that a redrive can succeed.
	envelope := wire.ReadEnvelope(wire.DecodeHeaders(redrive.Headers), p.allowed)
	*c = command{
		message: c.message, redrive: redrive, void: !redrive.Current,
		key: redrive.Key, givenID: redrive.CommandID, name: redrive.Command, body: redrive.Body, carried: envelope.Carried,
		problem: cmp.Or(unroutable, wire.CheckBodySize(redrive.Body, p.MaxBody)),
	}
}

// redriveToken returns the token that the command runs under, or the zero UUID.
func (c *command) redriveToken() uuid.UUID {
	if c.redrive == nil {
		return uuid.Nil
	}
	return c.redrive.Token
}

// rename gives a command whose id names a different one an identity of its own,
// under which it is dead-lettered. Sending it again gives the same identity.
// A stray to a reaction, a read model or a source is disowned.
func (c *command) rename(registry *engine.Registry) {
	if subscriber, _ := registry.Inbox(c.key.Stream.Aggregate); subscriber != nil && c.redrive == nil {
		c.disown(reaction.Refusal(subscriber.Name))
		return
	}
	if source := registry.Source(c.key.Stream.Aggregate); source != nil && c.redrive == nil {
		c.disown(errors.Unauthorized("the source %s takes messages from the stream %s alone", source.Name, source.Stream))
		return
	}
	c.problem = newerr.Handler(errors.CodeIDConflict,
		fmt.Errorf("command id %q was first used for another command or body, whose verdict stands", c.key.CommandID))
	c.key.CommandID, c.renamed = journal.ConflictID(c.key.CommandID, c.name, c.body), true
}

// disown has a command dead-lettered under neither its id nor its aggregate's, so
// that it stops no real command, takes the id of none, and cannot be redriven.
func (c *command) disown(problem error) {
	c.key.Stream.ID, c.key.CommandID, c.renamed, c.problem = "", c.id(), true, problem
}

// needsDecision reports whether the command is looked up in the journal, and perhaps run.
func (c *command) needsDecision() bool { return !c.void && c.forward == nil }

// input returns the command as a handler that starts now sees it.
func (c *command) input() engine.Input {
	return engine.Input{
		Stream: c.key.Stream, Command: c.name, CommandID: c.key.CommandID, Body: c.body, Headers: c.carried,
		Time: time.Now().UTC().Truncate(time.Microsecond),
	}
}
