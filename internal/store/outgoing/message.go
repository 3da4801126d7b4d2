// Package outgoing writes messages to the outbox, in bulk, for the relay to
// publish. Events and dead letters have queues of their own.
package outgoing

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// Limits on a message. The SQL function enqueue repeats them.
const (
	MaxTopicBytes  = 1024     // a much longer subject makes NATS close the connection
	MaxKeyBytes    = 1024     // keys and timers, which are indexed
	MaxHeaderBytes = 60 << 10 // JetStream takes 64 KiB, the relay's own headers included

	// DefaultMaxPayload is the max_payload of a NATS server that sets none.
	DefaultMaxPayload = 1 << 20

	// relayHeaderRoom covers the headers in which the relay repeats the id.
	relayHeaderRoom = 1 << 10
	maxYear         = 9999
)

// A Message is something to publish once its transaction has committed.
type Message struct {
	ID      string // empty: a random one
	Topic   string
	Key     string // messages with one key leave in order; empty: the topic
	Headers map[string]string
	Body    []byte

	At     time.Time // when to send it; zero: at once
	Timer  string    // unique in the namespace; replaces the scheduled message of that name
	Cancel bool      // only withdraws the scheduled message named Timer
}

// Check returns a permanent error if m could never be stored or published, or
// is addressed to subjects that only Settle or NATS may write to. A maxPayload
// of 0 means [DefaultMaxPayload].
func Check(namespace wire.Namespace, m Message, maxPayload int) error {
	if err := check(namespace, m, maxPayload); err != nil {
		return errors.Transport(errors.Permanent, "check message", err)
	}
	return nil
}

func check(namespace wire.Namespace, m Message, maxPayload int) error {
	if err := checkText("timer", m.Timer, MaxKeyBytes); err != nil {
		return err
	}
	if m.Cancel {
		if m.Timer == "" {
			return errors.New("a cancellation needs the name of a timer")
		}
		return nil
	}
	if err := checkTopic(namespace, m.Topic); err != nil {
		return err
	}
	if err := checkText("key", m.Key, MaxKeyBytes); err != nil {
		return err
	}
	if err := checkText("id", m.ID, wire.MaxIDBytes); err != nil {
		return err
	}
	if strings.ContainsFunc(m.ID, isControl) {
		return fmt.Errorf("id %q contains a control character", m.ID)
	}
	if year := m.At.UTC().Year(); year < 1 || year > maxYear {
		return fmt.Errorf("it is scheduled for the year %d, outside 1 to %d", year, maxYear)
	}
	size, err := measureHeaders(m.Headers)
	if err != nil {
		return err
	}
	if maxPayload <= 0 {
		maxPayload = DefaultMaxPayload
	}
	size += len(m.Body)
	if size > maxPayload-relayHeaderRoom {
		return fmt.Errorf("body and headers are %d bytes, and the limit is %d", size, maxPayload-relayHeaderRoom)
	}
	return nil
}

func checkTopic(namespace wire.Namespace, topic string) error {
	if err := checkText("topic", topic, MaxTopicBytes); err != nil {
		return err
	}
	for token := range strings.SplitSeq(topic, ".") {
		if token == "" || token == "*" || token == ">" || strings.Contains(token, " ") || strings.ContainsFunc(token, isControl) {
			return fmt.Errorf("topic %q must be tokens joined by dots, with no wildcard, space or control character", topic)
		}
	}
	if topic[0] == '$' {
		return fmt.Errorf("topic %q is reserved for NATS", topic)
	}
	if rest, own := strings.CutPrefix(topic, string(namespace)+"."); own &&
		(rest == "wake" || strings.HasPrefix(rest, "evt.") || strings.HasPrefix(rest, "dlq.") || strings.HasPrefix(rest, "part.")) {
		return fmt.Errorf("topic %q is reserved for Settle", topic)
	}
	return nil
}

func checkText(what, text string, limit int) error {
	switch {
	case len(text) > limit:
		return fmt.Errorf("%s is %d bytes, and the limit is %d", what, len(text), limit)
	case !utf8.ValidString(text) || strings.IndexByte(text, 0) >= 0:
		return fmt.Errorf("%s %q must be UTF-8 without NUL", what, text)
	}
	return nil
}

// measureHeaders returns the bytes that headers take on the wire.
func measureHeaders(headers map[string]string) (int, error) {
	size := 0
	for name, value := range headers {
		if wire.CheckHeaderName(name) != nil {
			return 0, fmt.Errorf("header name %.80q must be ASCII letters, digits and %s", name, tokenMarks)
		}
		if !utf8.ValidString(value) {
			return 0, fmt.Errorf("header %.80s is not valid UTF-8", name)
		}
		size += len(name) + len(": \r\n") + len(value)
	}
	if size > MaxHeaderBytes {
		return 0, fmt.Errorf("headers are %d bytes, and the limit is %d", size, MaxHeaderBytes)
	}
	return size, nil
}

const tokenMarks = "!#$%&'*+-.^_`|~" //nolint:gosec // Punctuation, not a credential.

func isControl(r rune) bool { return r < ' ' || r == 0x7f }
