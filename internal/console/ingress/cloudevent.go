package ingress

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"mime"
	"net/http"
	"strings"

	"github.com/nats-io/nuid"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/wire"
)

const (
	specVersion = "1.0"
	verdictType = "settle.verdict"
)

// extensions are the attributes that stand for a command's headers.
var extensions = map[string]string{
	"traceparent":     wire.HeaderTraceparent,
	"correlationid":   wire.HeaderCorrelationID,
	"causationid":     wire.HeaderCausationID,
	"expectedversion": wire.HeaderExpectedVersion,
}

type cloudEvent struct {
	kind       string
	attributes map[string]string
	data       []byte
}

// readCloudEvent reads either content mode. It returns nil for any other request.
func readCloudEvent(header http.Header, body []byte) (*cloudEvent, error) {
	event := &cloudEvent{attributes: map[string]string{}, data: body}
	switch mediaType, _, _ := mime.ParseMediaType(header.Get("Content-Type")); {
	case mediaType == "application/cloudevents+json":
		if err := event.readStructured(body); err != nil {
			return nil, err
		}
	case strings.HasPrefix(mediaType, "application/cloudevents"):
		return nil, respond.Problemf(http.StatusUnsupportedMediaType, "%s is not supported: send one event at a time, as application/cloudevents+json", mediaType)
	case header.Get("ce-specversion") == "":
		return nil, nil
	default:
		for name, values := range header {
			if attribute, ok := strings.CutPrefix(strings.ToLower(name), "ce-"); ok {
				if len(values) > 1 {
					return nil, errors.Invalid("header %s has more than one value", name)
				}
				event.attributes[attribute] = wire.UnescapeID(values[0]) // the HTTP binding percent-encodes values
			}
		}
	}
	if version := event.attributes["specversion"]; version != specVersion {
		return nil, errors.Invalid("the CloudEvent's specversion must be %s, not %.20q", specVersion, version)
	}
	for _, name := range []string{"id", "source", "type"} {
		if event.attributes[name] == "" {
			return nil, errors.Invalid("the CloudEvent has no %s", name)
		}
	}
	event.kind = event.attributes["type"]
	return event, nil
}

// readStructured keeps the bytes of data as they came, so that numbers stay exact.
func (e *cloudEvent) readStructured(body []byte) error {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &members); err != nil {
		return errors.Invalid("the CloudEvent is not a JSON object: %w", err)
	}
	e.data = nil
	for name, raw := range members {
		switch raw[0] {
		case 'n': // null counts as absent
		case '"':
			var text string
			if err := json.Unmarshal(raw, &text); err != nil {
				return errors.Invalid("the CloudEvent's %s: %w", name, err)
			}
			e.attributes[name] = text
		default:
			e.attributes[name] = string(raw)
		}
	}
	_, hasData := e.attributes["data"]
	encoded, hasEncoded := e.attributes["data_base64"]
	switch {
	case hasData && hasEncoded:
		return errors.Invalid("the CloudEvent has both data and data_base64")
	case hasData:
		e.data = members["data"]
	case hasEncoded:
		var err error
		if e.data, err = base64.StdEncoding.DecodeString(encoded); err != nil {
			return errors.Invalid("the CloudEvent's data_base64: %w", err)
		}
	}
	return nil
}

// fill gives a command the event's data, and whatever address the path left out.
func (e *cloudEvent) fill(command *client.Command, header http.Header) error {
	command.Body = e.data
	if command.Aggregate == "" {
		parts := strings.Split(e.kind, ".")
		if len(parts) < 2 {
			return errors.Invalid("the CloudEvent's type must end in AGGREGATE.COMMAND, such as account.deposit, and is %.80q", e.kind)
		}
		command.Aggregate, command.Name = parts[len(parts)-2], parts[len(parts)-1]
	}
	if command.AggregateID == "" {
		if command.AggregateID = e.attributes["subject"]; command.AggregateID == "" {
			return errors.Invalid("the CloudEvent has no subject, which must be the aggregate's id")
		}
	}
	header.Set(wire.HeaderCESource, e.attributes["source"])
	header.Set(wire.HeaderCEID, e.attributes["id"])
	for attribute, name := range extensions {
		if value := e.attributes[attribute]; value != "" && header.Get(name) == "" {
			header.Set(name, value)
		}
	}
	return nil
}

// markVerdict makes the answer a CloudEvent too, since a broker may take any
// other body for a failed delivery.
func markVerdict(header http.Header, namespace wire.Namespace) {
	header.Set("ce-specversion", specVersion)
	header.Set("ce-type", verdictType)
	header.Set(wire.HeaderCESource, "/"+string(namespace))
	header.Set(wire.HeaderCEID, nuid.Next())
}
