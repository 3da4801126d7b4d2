package testenv

import (
	"encoding/json"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/wire"
)

// Message returns a command. The tail of its subject is "aggregate.command.id",
// and headers are names and values in turn. Nothing is checked, so that a test
// can send what a faulty producer would.
func (e *Env) Message(tail, body string, headers ...string) *nats.Msg {
	m := nats.NewMsg(string(e.Namespace) + ".cmd." + tail)
	m.Data = []byte(body)
	for pair := range slices.Chunk(headers, 2) {
		m.Header.Add(pair[0], pair[1])
	}
	return m
}

// Send stores a [Env.Message] in the command stream.
func (e *Env) Send(tail, body string, headers ...string) {
	e.T.Helper()
	_, err := e.JS.PublishMsg(e.T.Context(), e.Message(tail, body, headers...))
	e.Check(err)
}

// Ask is [Env.Send], and waits for the verdict.
func (e *Env) Ask(tail, body string, headers ...string) (verdict wire.Verdict) {
	e.T.Helper()
	replies, err := e.NATS.SubscribeSync(nats.NewInbox())
	e.Check(err)
	defer replies.Unsubscribe() //nolint:errcheck // The connection ends with the test.
	e.Send(tail, body, append(headers, wire.HeaderReplyTo, replies.Subject)...)
	reply, err := replies.NextMsg(Patience)
	e.Check(err)
	e.Check(json.Unmarshal(reply.Data, &verdict))
	return verdict
}

// Stored counts the messages in a stream, or returns -1 if NATS does not say.
func (e *Env) Stored(stream string) int {
	s, err := e.JS.Stream(e.T.Context(), stream)
	if err != nil {
		return -1
	}
	return int(s.CachedInfo().State.Msgs)
}

// Backlog is [Env.Stored] for the command stream.
func (e *Env) Backlog() int { return e.Stored(e.Namespace.CommandStream()) }

// Drain waits until every stored command has been acknowledged.
func (e *Env) Drain() {
	e.T.Helper()
	e.AwaitDrained(e.T, e.Namespace.CommandStream(), 0)
}
