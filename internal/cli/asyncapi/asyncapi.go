// Package asyncapi describes an application's commands and events as an AsyncAPI 3.0
// document. Operations are the service's own: it receives commands and sends events.
package asyncapi

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

const (
	about = "Publish commands through JetStream, and wait for its acknowledgement. If none comes, send the command again " +
		"under the same " + wire.HeaderCommandID + ". Each event is published once, in version order for its aggregate."
	aboutID = "The aggregate's id, of up to 256 bytes. Write '.', '*', '>', '%', space and control bytes as %XX in upper case."

	verdict = "verdict" // the key of the channel and the message that answer a command
)

// A Document is an AsyncAPI document, to be encoded as JSON.
type Document struct {
	AsyncAPI    string               `json:"asyncapi"`
	Info        info                 `json:"info"`
	ContentType string               `json:"defaultContentType"`
	Channels    map[string]channel   `json:"channels"`
	Operations  map[string]operation `json:"operations"`
	Components  components           `json:"components"`
}

type info struct {
	Title       string `json:"title"`
	Version     string `json:"version"`
	Description string `json:"description"`
}

type components struct {
	Messages map[string]message         `json:"messages"`
	Schemas  map[string]json.RawMessage `json:"schemas"`
}

type channel struct {
	Address    *string              `json:"address"` // nil if each request gives it
	Parameters map[string]parameter `json:"parameters,omitempty"`
	Messages   map[string]ref       `json:"messages"`
}

type parameter struct {
	Description string `json:"description"`
}

type operation struct {
	Action  string `json:"action"`
	Channel ref    `json:"channel"`
	Reply   *reply `json:"reply,omitempty"`
}

type reply struct {
	Address struct {
		Location string `json:"location"`
	} `json:"address"`
	Channel ref `json:"channel"`
}

type message struct {
	Name    string   `json:"name"`
	Summary string   `json:"summary,omitempty"`
	Headers *headers `json:"headers,omitempty"`
	Payload ref      `json:"payload"`
}

type headers struct {
	Type       string            `json:"type"`
	Properties map[string]header `json:"properties"`
}

type header struct {
	Type        string `json:"type"`
	Description string `json:"description"`
}

type ref struct {
	To string `json:"$ref"`
}

// Describe returns the document of some aggregates. Allowed are the headers that their handlers may see.
func Describe(namespace wire.Namespace, build string, aggregates []engine.AggregateInfo, allowed []string) (*Document, error) {
	d := &Document{
		AsyncAPI: "3.0.0", Info: info{Title: string(namespace), Version: build, Description: about}, ContentType: "application/json",
		Channels: map[string]channel{}, Operations: map[string]operation{},
		Components: components{Messages: map[string]message{}, Schemas: map[string]json.RawMessage{}},
	}
	verdictSchema, err := body.For[wire.Verdict]()
	if err != nil {
		return nil, err
	}
	answer := &reply{Channel: d.addChannel(verdict, channel{}, message{
		Name: verdict, Summary: "What became of a command. Its outcome is applied, rejected or dead_lettered.",
	}, verdictSchema)}
	answer.Address.Location = "$message.header#/" + wire.HeaderReplyTo

	add := func(key string, o operation, m message, schema *body.Schema) {
		subject := channel{Address: new(string(namespace) + "." + key + ".{id}"), Parameters: map[string]parameter{"id": {aboutID}}}
		o.Channel = d.addChannel(key, subject, m, schema)
		d.Operations[key] = o
	}
	for _, a := range aggregates {
		for _, c := range a.Commands {
			m := message{Name: a.Name + "." + c.Name, Headers: commandHeaders(allowed)}
			if len(c.Aliases) > 0 {
				m.Summary = "Also taken as " + strings.Join(c.Aliases, ", ") + "."
			}
			add("cmd."+m.Name, operation{Action: "receive", Reply: answer}, m, c.Schema)
		}
		for _, e := range a.Events {
			m := message{Name: a.Name + "." + e.Name, Summary: fmt.Sprintf("Version %d of the event's schema.", e.Version), Headers: eventHeaders()}
			add("evt."+m.Name, operation{Action: "send"}, m, e.Schema)
		}
	}
	return d, nil
}

// addChannel adds a channel, its one message and that message's schema, all under one key.
func (d *Document) addChannel(key string, c channel, m message, schema *body.Schema) ref {
	m.Payload, c.Messages = ref{"#/components/schemas/" + key}, map[string]ref{key: {"#/components/messages/" + key}}
	d.Channels[key], d.Components.Messages[key], d.Components.Schemas[key] = c, m, schema.JSONSchemaAt(m.Payload.To)
	return ref{"#/channels/" + key}
}

func commandHeaders(allowed []string) *headers {
	descriptions := map[string]string{
		wire.HeaderCommandID:       "Makes the command take effect once on its aggregate.",
		wire.HeaderExpectedVersion: "Applies the command only at this version of the aggregate.",
		wire.HeaderReplyTo:         "The subject for the verdict, by default under _INBOX.",
		wire.HeaderCorrelationID:   "Passed on to events, follow-up commands and dead letters.",
		wire.HeaderCausationID:     "What caused the command.",
		wire.HeaderTraceparent:     "The W3C trace context.",
	}
	for _, name := range allowed {
		if descriptions[name] == "" {
			descriptions[name] = "Read by the application."
		}
	}
	return headersOf(descriptions)
}

func eventHeaders() *headers {
	return headersOf(map[string]string{
		wire.HeaderCEID:             "The event's id. The ce- headers make the message a CloudEvent in binary mode.",
		wire.HeaderCEType:           "The aggregate's name, a dot, and the event's name.",
		wire.HeaderCESubject:        "The aggregate's id, percent-encoded.",
		wire.HeaderAggregateVersion: "The event's place among those of its aggregate, from 1.",
		wire.HeaderEventVersion:     "The version of the event's schema, when above 1.",
		wire.HeaderImported:         "Set on an event that is imported history.",
		wire.HeaderCommandID:        "The command that caused the event.",
		wire.HeaderCorrelationID:    "The command's correlation id.",
	})
}

func headersOf(descriptions map[string]string) *headers {
	h := &headers{Type: "object", Properties: map[string]header{}}
	for name, description := range descriptions {
		h.Properties[name] = header{Type: "string", Description: description}
	}
	return h
}
