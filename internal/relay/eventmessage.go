package relay

import (
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
)

// maxHeaderValue keeps an event's headers within wire.HeaderRoom.
const maxHeaderValue = 1024

// describeEvent gives m, whose metadata must be empty, the body and headers
// that an event has at every destination.
func describeEvent(m *message.Message, source string, e *event.Record) {
	m.UUID, m.Payload = e.ID.String(), message.Payload(e.Data)
	h := m.Metadata
	h[wire.HeaderCESpecVersion] = wire.CESpecVersion
	h[wire.HeaderCEID] = m.UUID
	h[wire.HeaderCESource] = source
	h[wire.HeaderCEType] = e.Stream.Aggregate + "." + e.Type
	h[wire.HeaderCESubject] = wire.EscapeAttribute(e.Stream.ID)
	h["ce-time"] = e.Time.UTC().Format(time.RFC3339Nano)
	h["ce-datacontenttype"] = "application/json"
	h["content-type"] = "application/json"
	h[wire.HeaderAggregateVersion] = strconv.FormatInt(e.Version, 10)
	if e.SchemaVersion > 1 {
		h[wire.HeaderEventVersion] = strconv.Itoa(e.SchemaVersion)
	}
	setText(h, wire.HeaderCommandID, e.CommandID)
	setText(h, wire.HeaderCorrelationID, e.CorrelationID)
	setText(h, wire.HeaderCausationID, e.CausationID)
	setText(h, wire.HeaderTraceparent, e.Traceparent)
}

// eventSource is the ce-source of a namespace's events.
func eventSource(namespace wire.Namespace) string { return "/" + string(namespace) }

// setText sets a header to a producer's text, unless that is empty.
func setText(h message.Metadata, name, text string) {
	if len(text) > maxHeaderValue || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		text = wire.Printable(text, maxHeaderValue)
	}
	if text != "" {
		h[name] = text
	}
}
