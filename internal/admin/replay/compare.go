package replay

import (
	"bytes"
	"encoding/json"
	"reflect"
	"slices"

	"github.com/settle/settle/event"
)

// A Delta is how a replayed verdict differs from the original.
type Delta struct {
	Outcome *OutcomeChange `json:"outcome,omitempty"`

	EventsAdded     []Event   `json:"events_added,omitempty"`
	EventsRemoved   []Event   `json:"events_removed,omitempty"`
	MessagesAdded   []Message `json:"messages_added,omitempty"`
	MessagesRemoved []Message `json:"messages_removed,omitempty"`

	// Reordered means that one aggregate's events, or the messages, come in another order.
	Reordered bool `json:"reordered,omitempty"`

	Fields        []FieldDelta `json:"fields,omitempty"`
	FieldsOmitted int          `json:"fields_omitted,omitempty"` // beyond the limit
}

// An OutcomeChange gives both verdicts as [Verdict.String] does.
type OutcomeChange struct {
	Original string `json:"original"`
	Replayed string `json:"replayed"`
}

// A FieldDelta is one value that differs. The side that lacks it is nil.
type FieldDelta struct {
	Path     string          `json:"path"`            // such as events.withdrawn.amount
	Stream   event.StreamID  `json:"stream,omitzero"` // of the event or the follow-up command
	Index    int             `json:"index"`           // among the original's events or messages
	Original json.RawMessage `json:"original,omitempty"`
	Replayed json.RawMessage `json:"replayed,omitempty"`

	// Tolerated means that it is within the tolerance, or at an ignored path.
	Tolerated bool `json:"tolerated,omitempty"`
}

// compare returns a nil Delta for an exact match.
func (r *Replayer) compare(original, replayed *Verdict) (Status, *Delta) {
	sameOutcome := original.Error == nil && replayed.Error == nil ||
		original.Error != nil && replayed.Error != nil && original.Error.Code == replayed.Error.Code && original.Error.Class == replayed.Error.Class
	sameOutcome = sameOutcome && original.Outcome == replayed.Outcome
	if sameOutcome && original.Claims.equal(replayed.Claims) && slices.EqualFunc(original.Events, replayed.Events, sameEvent) &&
		slices.EqualFunc(original.Messages, replayed.Messages, func(a, b Message) bool { return reflect.DeepEqual(a, b) }) {
		return ExactMatch, nil
	}

	d := &differ{rules: r.rules, delta: &Delta{}}
	if !sameOutcome {
		d.delta.Outcome, d.mismatch = &OutcomeChange{original.String(), replayed.String()}, true
	}
	d.delta.EventsRemoved, d.delta.EventsAdded = align(d, r.upcast(original.Events), replayed.Events, func(e *Event) item {
		return item{list: rootEvents, name: e.Type, version: e.SchemaVersion, stream: e.Stream, queue: e.Stream, value: e.Data}
	})
	d.delta.MessagesRemoved, d.delta.MessagesAdded = align(d, original.Messages, replayed.Messages, func(m *Message) item {
		value, _ := json.Marshal(m) //nolint:errchkjson // The message's body and time have been checked.
		return item{list: rootMessages, name: m.Name(), stream: m.Stream, value: value}
	})
	d.claims(original.Claims, replayed.Claims)
	switch {
	case d.mismatch:
		return Mismatch, d.delta
	case d.tolerated:
		return MatchWithinTolerance, d.delta
	}
	return ExactMatch, nil
}

func sameEvent(a, b Event) bool {
	return a.Stream == b.Stream && a.Type == b.Type && a.SchemaVersion == b.SchemaVersion && bytes.Equal(a.Data, b.Data)
}

// upcast gives events today's names and versions. Only a new version changes
// the data, so that a field which today's type merely drops still shows.
func (r *Replayer) upcast(stored []Event) []Event {
	events := slices.Clone(stored)
	for i := range events {
		e := &events[i]
		_, value, err := r.registry.DecodeEvent(e.Record())
		if err != nil {
			continue
		}
		today, err := r.unlimited.EncodeEvent(e.Stream, value)
		if err != nil {
			continue
		}
		if today.SchemaVersion != max(e.SchemaVersion, 1) {
			e.Data = today.Data
		}
		e.Type, e.SchemaVersion = today.Type, today.SchemaVersion
	}
	return events
}

// An item is an event or a message, as far as comparing goes.
type item struct {
	list, name string
	version    int // of an event's schema: the same JSON may mean something else in another
	stream     event.StreamID
	queue      event.StreamID // order matters among the items that share it
	value      json.RawMessage
}

// align pairs the nth item of each name, version and stream with its counterpart, compares the
// pairs, and returns those that are left over.
func align[T any](d *differ, original, replayed []T, describe func(*T) item) (removed, added []T) {
	type kind struct {
		name    string
		version int
		stream  event.StreamID
	}
	unpaired, items := map[kind][]int{}, make([]item, len(replayed))
	for j := range replayed {
		items[j] = describe(&replayed[j])
		k := kind{items[j].name, items[j].version, items[j].stream}
		unpaired[k] = append(unpaired[k], j)
	}
	paired, latest := make([]bool, len(replayed)), map[event.StreamID]int{}
	for i := range original {
		it := describe(&original[i])
		k, at := kind{it.name, it.version, it.stream}, path{it.list, it.name}
		if len(unpaired[k]) == 0 {
			removed = append(removed, original[i])
			d.note(d.rules.ignores(at))
			continue
		}
		j := unpaired[k][0]
		unpaired[k], paired[j] = unpaired[k][1:], true
		if !d.rules.ignores(at) {
			if j < latest[it.queue] {
				d.delta.Reordered, d.mismatch = true, true
			}
			latest[it.queue] = j
		}
		d.stream, d.index = it.stream, i
		d.documents(at, it.value, items[j].value)
	}
	for j, it := range items {
		if !paired[j] {
			added = append(added, replayed[j])
			d.note(d.rules.ignores(path{it.list, it.name}))
		}
	}
	return removed, added
}
