package engine

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/wire"
)

// Limits that keep a message within what NATS takes.
const (
	maxTopicBytes  = 512
	maxHeaderBytes = wire.HeaderRoom / 2 // the relay adds headers of its own
)

// Send adds a message to the decision. It has m's destination, headers and
// schedule, and value as its body. A message that could never be sent fails the command.
func (run *Run) Send(m Message, value any) {
	run.out.sent++
	m.ID = run.derive("message", event.StreamID{}, run.out.sent).String()
	headers := map[string]string{
		wire.HeaderCorrelationID: cmp.Or(run.in.Headers[wire.HeaderCorrelationID], run.in.CommandID),
		wire.HeaderCausationID:   run.in.CommandID,
	}
	if trace := run.in.Headers[wire.HeaderTraceparent]; trace != "" {
		headers[wire.HeaderTraceparent] = trace
	}
	run.registry.carry(headers, func(name string) string { return run.in.Headers[name] })
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		canonical, _ := run.registry.headerName(name)
		headers[cmp.Or(canonical, name)] = m.Headers[name]
	}
	m.Headers = headers
	if m.Timer != "" && m.At.IsZero() {
		m.At = run.in.Time
	}
	m, err := run.registry.Prepare(m, value)
	if run.fail(err) == nil {
		run.queue(m)
	}
}

// Cancel withdraws the scheduled message that a timer names, if there is one.
func (run *Run) Cancel(timer string) {
	if run.fail(wire.CheckID("timer name", timer)) == nil {
		run.queue(Message{Timer: timer, Cancel: true})
	}
}

// queue adds a message to the output. Only the last message or cancellation for
// each timer is kept, so the order in which they are stored does not matter.
func (run *Run) queue(m Message) {
	out := &run.out
	if m.Timer != "" {
		out.messages = slices.DeleteFunc(out.messages, func(earlier Message) bool { return earlier.Timer == m.Timer })
	}
	if len(out.messages) == MaxMessages {
		_ = run.fail(tooLarge("one command may send at most %d messages", MaxMessages))
	} else if run.fail(run.spend(len(m.Body))) == nil {
		out.messages = append(out.messages, m)
	}
}

// Prepare gives m its body, from bytes or a value to encode as JSON, and checks
// that it can be sent. A follow-up command must be one that this build would take.
func (r *Registry) Prepare(m Message, value any) (Message, error) {
	var err error
	m.Body, err = m.Encode(value)
	if err != nil {
		return m, newerr.Repository(errors.CodeEncoding, m.operation(), readable(err))
	}
	m.At = m.At.UTC().Truncate(time.Microsecond)
	return m, r.checkMessage(m)
}

// Encode returns a value as the body of m. A message to a topic need not be readable
// as its own type, since only other programs read it.
func (m Message) Encode(value any) ([]byte, error) {
	if m.isCommand() {
		return body.Encode(value)
	}
	return lossless.Body(value, lossless.Publish)
}

func (m Message) isCommand() bool { return m.Command != "" || m.Stream != event.StreamID{} }

func (m Message) operation() string {
	if m.isCommand() {
		return "send " + printableName(m.Command) + " to " + label(m.Stream)
	}
	return fmt.Sprintf("publish to %.80q", m.Topic)
}

func (r *Registry) checkMessage(m Message) error {
	if len(m.Body) > r.MaxEventBytes {
		return tooLarge("%s: the body is %d bytes, and the limit is %d", m.operation(), len(m.Body), r.MaxEventBytes)
	}
	_, err := r.eventHeaders(m.Headers)
	err = cmp.Or(err, checkHeaders(m.Headers), checkSchedule(m))
	if m.isCommand() {
		err = cmp.Or(err, m.Stream.Validate(), r.checkSent(m))
	} else {
		err = cmp.Or(err, checkTopic(m.Topic))
	}
	if err != nil {
		// Only the error's text is kept. With its code, the handler's mistake would look
		// like a bad incoming body, which a repair or a newer build could fix.
		return newerr.InvalidState("%s: %s", m.operation(), err.Error())
	}
	return nil
}

func checkSchedule(m Message) error {
	if year := m.At.Year(); year < 1 || year > 9999 {
		return fmt.Errorf("cannot be scheduled for the year %d", year)
	}
	if m.Timer == "" {
		return nil
	}
	return wire.CheckID("timer name", m.Timer)
}

func checkTopic(topic string) error {
	switch {
	case len(topic) > maxTopicBytes:
		return fmt.Errorf("the topic is %d bytes, and the limit is %d", len(topic), maxTopicBytes)
	case !isText(topic) || strings.ContainsFunc(topic, unicode.IsSpace):
		return errors.New("a topic must be UTF-8 without spaces or control characters")
	case strings.HasPrefix(topic, "$"):
		return errors.New("topics that start with $ belong to the NATS server")
	}
	for token := range strings.SplitSeq(topic, ".") {
		if token == "" || token == "*" || token == ">" {
			return errors.New("a topic is words joined by dots, none of them empty or a wildcard")
		}
	}
	return nil
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		value := headers[name]
		if err := wire.CheckHeaderName(name); err != nil {
			return err
		}
		if lower := strings.ToLower(name); strings.HasPrefix(lower, "nats-") || lower == "status" {
			return fmt.Errorf("the header %s belongs to NATS", name)
		}
		if !utf8.ValidString(value) || strings.ContainsAny(value, "\x00\r\n") {
			return fmt.Errorf("the header %s must be one line of UTF-8 without NUL", name)
		}
		size += len(name) + len(": \r\n") + len(value)
	}
	if size > maxHeaderBytes {
		return fmt.Errorf("the headers are %d bytes, and the limit is %d", size, maxHeaderBytes)
	}
	return nil
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.ContainsFunc(s, unicode.IsControl) }
