package replay

import (
	"encoding/json"
	"fmt"
	"strings"
)

// Title names a result's decision for people. Like [Result.Lines], it must
// still be made safe to show.
func (r *Result) Title() string {
	title := fmt.Sprintf("%s %s %s, command id %s", r.Aggregate, r.Command, r.AggregateID, r.CommandID)
	if r.N > 1 {
		title += fmt.Sprintf(", decision %d", r.N)
	}
	return title
}

// Lines describes a result for people: what differs, then why. The text is the
// application's and its users', so it must still be made safe to show.
func (r *Result) Lines() []string {
	var lines []string
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	if d := r.Delta; d != nil {
		if d.Outcome != nil {
			add("outcome: %s -> %s", withMessage(&r.Original), withMessage(r.Replayed))
		}
		for _, e := range d.EventsRemoved {
			add("- event %s on %s: %.200s", e.versionedType(), e.Stream, string(e.Data))
		}
		for _, e := range d.EventsAdded {
			add("+ event %s on %s: %.200s", e.versionedType(), e.Stream, string(e.Data))
		}
		for _, m := range d.MessagesRemoved {
			add("- %s", m.Line())
		}
		for _, m := range d.MessagesAdded {
			add("+ %s", m.Line())
		}
		if d.Reordered {
			add("the order of events or messages differs")
		}
		for _, f := range d.Fields {
			lines = append(lines, f.String())
		}
		if d.FieldsOmitted > 0 {
			add("and %d more fields", d.FieldsOmitted)
		}
	}
	for _, c := range r.Causes {
		add("%s: %s", c.Kind, c.Detail)
	}
	return lines
}

func (e *Event) versionedType() string {
	if e.SchemaVersion <= 1 {
		return e.Type
	}
	return fmt.Sprintf("%s v%d", e.Type, e.SchemaVersion)
}

func withMessage(v *Verdict) string {
	if v.Error == nil {
		return v.String()
	}
	return fmt.Sprintf("%s %.200q", v, v.Error.Message)
}

// String gives the path and both values.
func (f FieldDelta) String() string {
	show := func(value json.RawMessage) string {
		if value == nil {
			return "(absent)"
		}
		return fmt.Sprintf("%.200s", string(value))
	}
	parts := []string{f.Path + ":", show(f.Original), "->", show(f.Replayed)}
	if f.Tolerated {
		parts = append(parts, "(tolerated)")
	}
	return strings.Join(parts, " ")
}
