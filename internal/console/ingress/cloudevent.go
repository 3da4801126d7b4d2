package ingress

import (
	"net/http"
	"strings"

	"github.com/nats-io/nuid"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/wire"
)

const verdictType = "settle.verdict"

// readCloudEvent returns a request in binary mode. The event is nil for a plain command.
func readCloudEvent(header http.Header, body []byte) (wire.Message, *wire.CloudEvent, error) {
	m, err := wire.ToBinaryMode(header, body, false)
	switch {
	case errors.Is(err, wire.ErrCEFormat):
		return m, nil, respond.Problemf(http.StatusUnsupportedMediaType, "%v", err)
	case err != nil:
		return m, nil, err
	case m.Structured:
		delete(m.Headers, wire.HeaderContentType) // an application may allow this header, and the consumer would unwrap the data again
	case header.Get(wire.HeaderCESpecVersion) == "":
		return m, nil, nil
	}
	event, err := wire.ReadCloudEvent(m.Headers)
	return m, &event, err
}

// fillAddress gives a command, from the event, the parts of its address that the path left out.
func fillAddress(command *client.Command, event *wire.CloudEvent) error {
	if command.Aggregate == "" {
		parts := strings.Split(event.Type, ".")
		if len(parts) < 2 {
			return errors.Invalid("the CloudEvent's type must end in AGGREGATE.COMMAND, such as account.deposit, and is %.80q", event.Type)
		}
		command.Aggregate, command.Name = parts[len(parts)-2], parts[len(parts)-1]
	}
	if command.AggregateID == "" {
		if event.Subject == "" {
			return errors.Invalid("the CloudEvent has no subject, which must be the aggregate's id")
		}
		command.AggregateID = event.Subject
	}
	return nil
}

// markVerdict makes the answer a CloudEvent too, since a broker may take any
// other body for a failed delivery.
func markVerdict(header http.Header, namespace wire.Namespace) {
	header.Set(wire.HeaderCESpecVersion, wire.CESpecVersion)
	header.Set(wire.HeaderCEType, verdictType)
	header.Set(wire.HeaderCESource, namespace.Source())
	header.Set(wire.HeaderCEID, nuid.Next())
}
