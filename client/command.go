package client

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

// A Command asks one aggregate to do something.
type Command struct {
	Aggregate   string // the kind, such as "account"
	Name        string // such as "deposit"
	AggregateID string // up to 256 bytes of UTF-8, not escaped

	// Body is a value that encodes as a JSON object. A []byte or a
	// [json.RawMessage] is sent as it is, and nil stands for {}. A field that
	// is zero and has a default tag is sent with that default.
	Body any

	// ID makes the command take effect once on its aggregate. If it is empty the
	// client makes one up, which covers the client's own resends. Derive it from
	// your request to cover a restart of your program too.
	ID string

	// ExpectedVersion, if set, applies the command only at that version of the
	// aggregate. Version 0 is an aggregate that does not exist.
	ExpectedVersion *int64

	// CorrelationID is carried on to events, follow-up commands and dead letters.
	CorrelationID string

	// Header holds further headers, such as a traceparent in place of the
	// context's. Names that start with Nats-, and those that the fields above
	// set, are refused.
	Header nats.Header
}

// To returns a declared command for the aggregate with an id, so that a wrong name or body does not compile.
func To[C any](command *handlers.CommandType[C], id string, body C) Command {
	return Command{Aggregate: command.Aggregate(), Name: command.Name(), AggregateID: id, Body: body}
}

// A message is a command that has been checked and encoded.
type message struct {
	id      string
	stream  event.StreamID
	name    string
	subject string
	header  nats.Header
	body    []byte
}

func (m *message) verdict(outcome Outcome) Verdict {
	return Verdict{CommandID: m.id, Outcome: outcome, Aggregate: m.stream.Aggregate, AggregateID: m.stream.ID, Events: []Event{}}
}

// encode refuses whatever NATS would mangle or the service could never accept.
// The limits on names and ids also keep the subject far below the length at
// which a server closes the connection.
func (c *Client) encode(command Command) (*message, error) {
	m := &message{id: command.ID, name: command.Name, stream: event.StreamID{Aggregate: command.Aggregate, ID: command.AggregateID}}
	if m.id == "" {
		m.id = nuid.Next()
	}
	err := cmp.Or(m.stream.Validate(), wire.CheckName("command name", command.Name))
	if err != nil {
		return nil, err
	}
	m.header, err = command.header(m.id)
	if err != nil {
		return nil, err
	}
	m.body, err = encodeBody(command.Body)
	if err != nil {
		return nil, err
	}
	if err := wire.CheckBodySize(m.body, c.options.MaxBody); err != nil {
		return nil, err
	}
	m.subject = c.namespace.CommandSubject(command.Aggregate, command.Name, command.AggregateID)
	return m, nil
}

func (command Command) header(id string) (nats.Header, error) {
	if err := checkHeaderID("command id", id); err != nil {
		return nil, err
	}
	header := nats.Header{wire.HeaderCommandID: {id}}
	if command.CorrelationID != "" {
		if err := checkHeaderID("correlation id", command.CorrelationID); err != nil {
			return nil, err
		}
		header.Set(wire.HeaderCorrelationID, command.CorrelationID)
	}
	if version := command.ExpectedVersion; version != nil {
		if *version < 0 {
			return nil, errors.Invalid("the expected version is %d, and cannot be negative", *version)
		}
		header.Set(wire.HeaderExpectedVersion, strconv.FormatInt(*version, 10))
	}
	for name, values := range command.Header {
		switch {
		case name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == ':' }):
			return nil, errors.Invalid("%.80q cannot be the name of a header", name)
		case isReserved(name):
			return nil, errors.Invalid("the header %s is reserved", name)
		case slices.ContainsFunc(values, changesInHeader):
			return nil, errors.Invalid("the header %s has a control character, or a space at one end", name)
		}
		header[name] = slices.Clone(values)
	}
	return header, nil
}

// isReserved covers the client's own headers, and JetStream's: Nats-Msg-Id would
// swallow the resends that fetch a lost verdict. nats.go takes a message with a
// Status header for one from the server.
func isReserved(name string) bool {
	own := []string{wire.HeaderCommandID, wire.HeaderCorrelationID, wire.HeaderExpectedVersion, wire.HeaderReplyTo, wire.HeaderRedrive, "Status"}
	return strings.HasPrefix(strings.ToLower(name), "nats-") ||
		slices.ContainsFunc(own, func(reserved string) bool { return strings.EqualFold(name, reserved) })
}

// checkHeaderID refuses an id that would not arrive as it was sent, since two
// different ids could then arrive as one.
func checkHeaderID(what, id string) error {
	if err := wire.CheckID(what, id); err != nil {
		return err
	}
	if changesInHeader(id) {
		return newerr.Repository(errors.CodeInvalidIdentity, "", fmt.Errorf("%s %q has a control character, or a space at one end", what, id))
	}
	return nil
}

func changesInHeader(value string) bool {
	return value != strings.TrimSpace(value) || strings.ContainsFunc(value, unicode.IsControl)
}

// encodeBody copies raw bytes, since a caller of SendAll may reuse them while
// the command is still being resent.
func encodeBody(value any) ([]byte, error) {
	data, err := body.Encode(value)
	if err != nil {
		return nil, newerr.Repository(errors.CodeEncoding, "encode the body", err)
	}
	switch value.(type) {
	case []byte, json.RawMessage: // the consumer checks these
	default:
		if data[0] != '{' {
			return nil, newerr.Handler(errors.CodeMalformed, fmt.Errorf("the body, a %T, does not encode as a JSON object; pass JSON text as a []byte", value))
		}
	}
	return data, nil
}
