// Package envelope gives the peer and the floor the events that Settle publishes,
// so that all three move the same bytes.
package envelope

import (
	"strconv"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
)

// Headers passes each header of an event to set, except those that the
// publisher adds.
func Headers(namespace wire.Namespace, e *event.Record, set func(name, value string)) {
	set("ce-specversion", "1.0")
	set(wire.HeaderCEID, e.ID.String())
	set(wire.HeaderCESource, "/"+string(namespace))
	set("ce-type", e.Stream.Aggregate+"."+e.Type)
	set("ce-subject", e.Stream.ID)
	set("ce-time", e.Time.UTC().Format(time.RFC3339Nano))
	set("ce-datacontenttype", "application/json")
	set("content-type", "application/json")
	set(wire.HeaderAggregateVersion, strconv.FormatInt(e.Version, 10))
	set(wire.HeaderCommandID, e.CommandID)
}
