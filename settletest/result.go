package settletest

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
)

// A Result is the outcome of a command. Its Then methods stop the test on a mismatch.
type Result struct {
	scenario *Scenario
	name     string
	stream   event.StreamID
	decision engine.Decision
	examined bool
}

// Then expects success, with exactly these events on the addressed aggregate.
// Events are compared in their stored form.
func (r *Result) Then(events ...any) *Result {
	r.scenario.t.Helper()
	return r.ThenOn(r.stream.Aggregate, r.stream.ID, events...)
}

// ThenOn is [Result.Then] for any aggregate, such as the receiver of a transfer.
func (r *Result) ThenOn(aggregate, id string, events ...any) *Result {
	r.scenario.t.Helper()
	r.mustSucceed()
	stream := event.StreamID{Aggregate: aggregate, ID: id}
	lines := func(records []event.Record) (lines []string) {
		for _, e := range records {
			if e.Stream == stream {
				lines = append(lines, e.Type+" "+canonical(e.Data))
			}
		}
		return lines
	}
	r.compare("events of "+stream.String(), lines(r.decision.Events), lines(r.scenario.encode(stream, events)))
	return r
}

// ThenFails expects an error with this code, whose text contains text.
func (r *Result) ThenFails(code errors.Code, text string) {
	r.scenario.t.Helper()
	if err := r.Err(); err == nil || errors.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		r.scenario.t.Fatalf("%s: want the error %s containing %q, got:\n%s", r.name, code, text, summary(r.decision))
	}
}

// Err returns the command's error, for a test to examine itself.
func (r *Result) Err() error {
	r.examined = true
	return r.decision.Err
}

// A Message is something that a handler is expected to send: a follow-up command,
// a message to a topic, or the cancellation of a timer.
type Message struct {
	Aggregate, Command, AggregateID string // of a follow-up command
	Topic                           string // of any other message

	Body    any               // as for [Scenario.When]
	Headers map[string]string // only those named here are compared
	At      time.Time
	Timer   string
	Cancel  bool // of the Timer
}

// ThenSends expects success, with exactly these messages in this order.
func (r *Result) ThenSends(messages ...Message) *Result {
	r.scenario.t.Helper()
	r.mustSucceed()
	var got, want []string
	for i, m := range r.decision.Messages {
		line := describeMessage(m)
		if i < len(messages) && len(messages[i].Headers) > 0 {
			named := map[string]string{}
			for name := range messages[i].Headers {
				named[name] = m.Headers[name]
			}
			line += fmt.Sprint(" ", named)
		}
		got = append(got, line)
	}
	for _, m := range messages {
		expected := engine.Message{
			Stream: event.StreamID{Aggregate: m.Aggregate, ID: m.AggregateID}, Command: m.Command, Topic: m.Topic,
			At: m.At, Timer: m.Timer, Cancel: m.Cancel,
		}
		expected.Body = r.scenario.bytes(m.Body, expected.Encode)
		line := describeMessage(expected)
		if len(m.Headers) > 0 {
			line += fmt.Sprint(" ", m.Headers)
		}
		want = append(want, line)
	}
	r.compare("messages", got, want)
	return r
}

func (r *Result) mustSucceed() {
	r.scenario.t.Helper()
	if f := engine.FailureOf(r.Err()); f != nil {
		r.scenario.t.Fatalf("%s failed with %s: %s\n%s", r.name, f.Code, f.Message, f.Stack)
	}
}

func (r *Result) compare(what string, got, want []string) {
	r.scenario.t.Helper()
	list := func(lines []string) string {
		if len(lines) == 0 {
			return "none"
		}
		return strings.Join(lines, "\n\t")
	}
	if !slices.Equal(got, want) {
		r.scenario.t.Fatalf("%s: wrong %s\ngot:\n\t%s\nwant:\n\t%s", r.name, what, list(got), list(want))
	}
}

func describeMessage(m engine.Message) string {
	if m.Cancel {
		return fmt.Sprintf("cancel the timer %q", m.Timer)
	}
	line := fmt.Sprintf("publish to %s: %s", m.Topic, canonical(m.Body))
	if m.Topic == "" {
		line = fmt.Sprintf("send %s to %s: %s", m.Command, m.Stream, canonical(m.Body))
	}
	if !m.At.IsZero() {
		line += " at " + m.At.UTC().Truncate(time.Microsecond).Format(time.RFC3339Nano)
	}
	if m.Timer != "" {
		line += fmt.Sprintf(" as the timer %q", m.Timer)
	}
	return line
}

func canonical(data []byte) string {
	if text, ok := body.Canonical(data); ok {
		return string(text)
	}
	return fmt.Sprintf("%q", data)
}
