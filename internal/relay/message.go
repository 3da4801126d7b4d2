package relay

import (
	"context"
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

// A headerSetter gives a message a header, in place of any earlier one of that name.
type headerSetter func(name, value string)

// eventMessage returns an event without its headers, and sets those that it has at every destination.
func eventMessage(e *event.Record, source, topic string, set headerSetter) Message {
	m := Message{ID: e.ID.String(), Topic: topic, Body: e.Data}
	for name, value := range e.Headers.Map() {
		set(name, value)
	}
	set(wire.HeaderCESpecVersion, wire.CESpecVersion)
	set(wire.HeaderCEID, m.ID)
	set(wire.HeaderCESource, source)
	set(wire.HeaderCEType, e.Stream.Aggregate+"."+e.Type)
	set(wire.HeaderCESubject, wire.EscapeAttribute(e.Stream.ID))
	set("ce-time", e.Time.UTC().Format(time.RFC3339Nano))
	set("ce-datacontenttype", "application/json")
	set("content-type", "application/json")
	set(wire.HeaderAggregateVersion, strconv.FormatInt(e.Version, 10))
	if e.SchemaVersion > 1 {
		set(wire.HeaderEventVersion, strconv.Itoa(e.SchemaVersion))
	}
	if e.Imported {
		set(wire.HeaderImported, "true")
	}
	set.text(wire.HeaderCommandID, e.CommandID)
	set.text(wire.HeaderCorrelationID, e.CorrelationID)
	set.text(wire.HeaderCausationID, e.CausationID)
	set.text(wire.HeaderTraceparent, e.Traceparent)
	return m
}

// text sets a header to a producer's text, unless that is empty.
func (set headerSetter) text(name, text string) {
	if len(text) > maxHeaderValue || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		text = wire.Printable(text, maxHeaderValue)
	}
	if text != "" {
		set(name, text)
	}
}

// into returns the setter of a map's headers.
func into(headers map[string]string) headerSetter {
	return func(name, value string) { headers[name] = value }
}
