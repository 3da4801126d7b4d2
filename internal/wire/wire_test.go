package wire_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

func TestCanonicalSpelling(t *testing.T) {
	for id, want := range map[string]string{
		"alice": "alice", "bob@example.com": "bob@example%2Ecom", "a b*c>d%": "a%20b%2Ac%3Ed%25", "é/\t\x7f": "é/%09%7F",
	} {
		if got := wire.EscapeID(id); got != want {
			t.Errorf("%q is spelled %q, want %q", id, got, want)
		}
	}
	for spelling, want := range map[string]string{"%2e%2E": "..", "100%": "100%", "%zz%4": "%zz%4", "%+1%40": "%+1@"} {
		if got := wire.UnescapeID(spelling); got != want {
			t.Errorf("%q is read as %q, want %q", spelling, got, want)
		}
	}
}

func FuzzSubject(f *testing.F) {
	for _, tail := range []string{"account.deposit.alice", "a.b.bob@example.com", "a.b.%2e", "a", "a.b.%00", "a.b.\xff", "a.b.100%"} {
		f.Add(tail)
	}
	f.Fuzz(func(t *testing.T, tail string) {
		const n = wire.DefaultNamespace
		address := n.ParseAddress("settle.cmd." + tail)
		if n.Subject(address) != "settle.cmd."+tail || n.ParseAddress("settle.part.7."+tail) != address {
			t.Fatalf("%+v does not give its subject back", address)
		}
		id, canonical, err := address.ID()
		if err != nil {
			if errors.CodeOf(err) != errors.CodeInvalidIdentity || !utf8.ValidString(err.Error()) {
				t.Fatalf("refused with %q", err)
			}
			return
		}
		spelling := wire.EscapeID(id)
		again, nowCanonical, err := n.ParseAddress(n.CommandSubject("a", "b", id)).ID()
		if again != id || !nowCanonical || err != nil || canonical != (spelling == address.Spelling) || strings.ContainsAny(spelling, ".*> \t\r\n") {
			t.Fatalf("id %q is spelled %q, and read back as %q (%v)", id, spelling, again, err)
		}
	})
}

func TestCommandIDFallsBackInOrder(t *testing.T) {
	headers := map[string][]string{
		"SETTLE-COMMAND-ID": {"own"}, "nats-msg-id": {"nats"}, "ce-source": {"/s"}, "Ce-Id": {"1"}, "_watermill_message_uuid": {"wm"},
	}
	for _, step := range [][2]string{{"own", "SETTLE-COMMAND-ID"}, {"nats", "nats-msg-id"}, {"/s 1", "ce-source"}, {"wm", "_watermill_message_uuid"}, {""}} {
		if got := wire.ReadEnvelope(headers, nil); got.CommandID != step[0] || got.IDProblem != nil {
			t.Errorf("got %+v, want the id %q", got, step[0])
		}
		delete(headers, step[1])
	}
}

func FuzzHeaders(f *testing.F) {
	f.Add("Settle-Command-Id", "1", "settle-command-id", "2")
	f.Add("ce-source", strings.Repeat("s", 300), "ce-id", "1")
	f.Add("x-user", "\xff", "Settle-Correlation-Id", "a\x00")
	f.Add("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "Settle-Reply-To", "_INBOX.a b")
	f.Fuzz(func(t *testing.T, name1, value1, name2, value2 string) {
		allowed := []string{"X-User"}
		headers := map[string][]string{name1: {value1}}
		headers[name2] = append(headers[name2], value2)
		e := wire.ReadEnvelope(headers, allowed)
		if e.IDProblem == nil && e.CommandID != "" && wire.CheckID("", e.CommandID) != nil {
			t.Fatalf("the id %q is accepted", e.CommandID)
		}
		for name, value := range e.Carried {
			if !utf8.ValidString(value) || strings.Contains(value, "\x00") || name != "X-User" && len(value) > wire.MaxIDBytes {
				t.Fatalf("%s: %q is carried", name, value)
			}
		}
		if wire.MayReplyTo(e.ReplyTo, "_INBOX.") && (!strings.HasPrefix(e.ReplyTo, "_INBOX.") || strings.ContainsAny(e.ReplyTo, " \r\n*>")) {
			t.Fatalf("a verdict may go to %q", e.ReplyTo)
		}
		if strings.ContainsAny(name1+name2, ":\r\n") || strings.ContainsAny(value1+value2, "\r\n") {
			return // NATS cannot deliver these
		}
		stored := wire.ReadEnvelope(wire.DecodeHeaders(wire.EncodeHeaders(headers, allowed)), allowed)
		if stored.CommandID != e.CommandID || !maps.Equal(stored.Carried, e.Carried) {
			t.Fatalf("%+v is read back as %+v", e, stored)
		}
	})
}

func TestStoredHeadersMaskCredentialsThatNoHandlerSees(t *testing.T) {
	got := string(wire.EncodeHeaders(map[string][]string{"authorization": {"a"}, "Cookie": {"c"}}, []string{"Cookie"}))
	if want := "Cookie: c\r\nauthorization: (masked)\r\n"; got != want {
		t.Errorf("got %q", got)
	}
}

func FuzzPrintable(f *testing.F) {
	f.Add("plain é \uFFFD")
	f.Add("\x1b[2J\x00\xff\r\n\u202e" + strings.Repeat("x", 100))
	f.Fuzz(func(t *testing.T, s string) {
		got := wire.Printable(s, 64)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, unicode.IsControl) || strings.Contains(got, "\u202e") || len(got) > 64+16 {
			t.Fatalf("got %q", got)
		}
	})
}

func TestStreamThatCouldLoseCommandsIsRefused(t *testing.T) {
	streams := broker.Streams{Namespace: "settle", Partitions: 4}
	if err := streams.CheckConfig(streams.Commands()); err != nil {
		t.Fatal(err)
	}
	for says, change := range map[string]func(*jetstream.StreamConfig){
		"work-queue":               func(c *jetstream.StreamConfig) { c.Retention = jetstream.LimitsPolicy },
		"age limit":                func(c *jetstream.StreamConfig) { c.MaxAge = 1 },
		"refuse new":               func(c *jetstream.StreamConfig) { c.Discard = jetstream.DiscardOld },
		"must transform":           func(c *jetstream.StreamConfig) { c.SubjectTransform = nil },
		"has 16 partitions, not 4": func(c *jetstream.StreamConfig) { *c = broker.Streams{Namespace: "settle"}.Commands() },
	} {
		config := streams.Commands()
		change(&config)
		if err := streams.CheckConfig(config); err == nil || errors.IsRetryable(err) || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v", says, err)
		}
	}
}

func TestClassify(t *testing.T) {
	for cause, want := range map[error]errors.Class{
		nats.ErrTimeout: errors.Retryable, nats.ErrNoResponders: errors.Retryable, nats.ErrReconnectBufExceeded: errors.Retryable,
		&jetstream.APIError{ErrorCode: 10077}: errors.Retryable, &jetstream.APIError{ErrorCode: 10054}: errors.Permanent,
		nats.ErrMaxPayload: errors.Permanent, nats.ErrBadSubject: errors.Permanent,
	} {
		err := broker.Classify("op", fmt.Errorf("wrapped: %w", cause))
		if d := errors.Describe(err); d.Code != errors.CodeTransport || d.Class != want || !errors.Is(err, cause) {
			t.Errorf("%v: got %+v", cause, d)
		}
	}
}
