package settletest

import (
	"encoding/json"
	"maps"
	"strconv"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
)

// A SourceMessage is what another team has published, for a source.
type SourceMessage struct {
	_ [0]func()

	Subject string
	Body    any // a string or bytes to take as they are, or a value to encode as JSON
	Header  map[string]string
}

// encode returns the body and the headers of the command that brings m to a source.
func (m SourceMessage) encode(t T, sequence uint64, stored time.Time) (body []byte, headers map[string]string) {
	t.Helper()
	headers = map[string]string{}
	maps.Copy(headers, m.Header)
	wire.SetOrigin(headers, m.Subject, sequence, stored)
	switch given := m.Body.(type) {
	case string:
		return []byte(given), headers
	case []byte:
		return given, headers
	}
	body, err := json.Marshal(m.Body)
	if err != nil {
		t.Fatalf("encode the body: %v", err)
	}
	return body, headers
}

// WhenReceived is [Scenario.When] for a message to a source. The result has the
// commands that the source sends, which have not run.
func (s *Scenario) WhenReceived(source string, m SourceMessage) *Result {
	s.t.Helper()
	def := s.registry.Source(source)
	if def == nil {
		s.t.Fatalf("there is no source %q", source)
		return nil
	}
	s.commands++
	body, headers := m.encode(s.t, uint64(s.commands), s.now)
	given := map[string][]string{}
	for name, value := range headers {
		given[name] = []string{value}
	}
	return s.run("source "+source, engine.Input{
		Stream: event.StreamID{Aggregate: source, ID: def.Stream}, Command: wire.SourceCommand, CommandID: "command-" + strconv.Itoa(s.commands),
		Body: body, Headers: wire.ReadEnvelope(given, s.registry.AllowedHeaders()).Carried, Time: s.now,
	})
}

// Receive gives a source a message, as if its stream had. Tests share a NATS server, so
// they could not each have that stream. Call [Stack.Wait] for the message to take effect.
func (s *Stack) Receive(source string, m SourceMessage) {
	s.t.Helper()
	var stream string
	err := s.Pool.QueryRow(s.t.Context(), s.schema.SQL(`SELECT declaration::json ->> 'stream' FROM settle.declared_sources WHERE name = $1::text`), source).Scan(&stream)
	if err != nil {
		s.t.Fatalf("no running replica has the source %q: %v", source, err)
	}
	body, headers := m.encode(s.t, 0, time.Now())
	id := uuid.NewString()
	headers[wire.HeaderCommandID] = id
	b := &pgx.Batch{}
	outgoing.Queue(b, s.schema, []outgoing.Message{{
		ID: id, Topic: wire.Namespace(s.Namespace).CommandSubject(source, wire.SourceCommand, stream), Headers: headers, Body: body,
	}})
	s.must(s.Pool.SendBatch(s.t.Context(), b).Close())
}
