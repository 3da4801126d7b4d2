package event

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/settle/settle/internal/wire"
)

// Headers are the headers, such as Tenant, that an event has from its command. They
// never change, and can be compared with ==. The zero value has none.
type Headers struct {
	object string // JSON with sorted keys, or empty
}

// NewHeaders returns the headers that have a value. It refuses names that Settle or NATS
// use, values with control characters or a space at one end, and more than 1 KiB in all.
func NewHeaders(values map[string]string) (Headers, error) {
	kept, size := map[string]string{}, 0
	for _, name := range slices.Sorted(maps.Keys(values)) {
		value := values[name]
		if value == "" {
			continue
		}
		kept[name], size = value, size+len(name)+len(value)
		if err := cmp.Or(wire.CheckCarriedName(name), wire.CheckCarriedValue(name, value, size)); err != nil {
			return Headers{}, err
		}
	}
	if len(kept) == 0 {
		return Headers{}, nil
	}
	object, err := json.Marshal(kept)
	return Headers{string(object)}, err
}

// Map returns a copy of the headers, which is nil if there are none.
func (h Headers) Map() map[string]string {
	if h.object == "" {
		return nil
	}
	var values map[string]string
	_ = json.Unmarshal([]byte(h.object), &values) // it came from NewHeaders
	return values
}

// String returns the headers as a JSON object, or "" if there are none.
func (h Headers) String() string { return h.object }

// MarshalJSON implements [json.Marshaler].
func (h Headers) MarshalJSON() ([]byte, error) { return []byte(cmp.Or(h.object, "{}")), nil }

// UnmarshalJSON implements [json.Unmarshaler], with the checks of [NewHeaders].
func (h *Headers) UnmarshalJSON(data []byte) (err error) {
	var values map[string]string
	if err := json.Unmarshal(data, &values); err != nil {
		return err
	}
	*h, err = NewHeaders(values)
	return err
}

// Scan implements [database/sql.Scanner], for the column headers of the table events.
func (h *Headers) Scan(column any) error {
	switch column := column.(type) {
	case nil:
		h.object = ""
	case string:
		h.object = column
	case []byte:
		h.object = string(column)
	default:
		return fmt.Errorf("cannot read headers from a %T", column)
	}
	return nil
}

// Header returns one of the event's [Headers], named in any letter case, or "" if it has no such header.
func (m Metadata) Header(name string) string {
	for stored, value := range m.Headers.Map() {
		if strings.EqualFold(stored, name) {
			return value
		}
	}
	return ""
}
