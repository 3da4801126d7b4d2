package relay

import (
	"context"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
)

// maxHeaderValue keeps an event's headers within wire.HeaderRoom.
const maxHeaderValue = 1024

// A Message is what the relay sends to a destination. Its At, Timer and Cancel are unused.
type Message = outgoing.Message

// A Publisher sends one message, and returns nil once the destination has it
// safe. It must not change the message's headers.
type Publisher func(context.Context, Message) error

// eventMessage returns an event with the headers that it has at every
// destination. It clears h, and reuses it for them.
func eventMessage(e *event.Record, source, topic string, h map[string]string) Message {
	m := Message{ID: e.ID.String(), Topic: topic, Headers: h, Body: e.Data}
	clear(h)
	maps.Copy(h, e.Headers.Map())
	h[wire.HeaderCESpecVersion] = wire.CESpecVersion
	h[wire.HeaderCEID] = m.ID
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
	if e.Imported {
		h[wire.HeaderImported] = "true"
	}
	setText(h, wire.HeaderCommandID, e.CommandID)
	setText(h, wire.HeaderCorrelationID, e.CorrelationID)
	setText(h, wire.HeaderCausationID, e.CausationID)
	setText(h, wire.HeaderTraceparent, e.Traceparent)
	return m
}

// setText sets a header to a producer's text, unless that is empty.
func setText(h map[string]string, name, text string) {
	if len(text) > maxHeaderValue || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		text = wire.Printable(text, maxHeaderValue)
	}
	if text != "" {
		h[name] = text
	}
}
