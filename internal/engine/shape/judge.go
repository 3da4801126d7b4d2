package shape

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/event"
)

// An Event is one version of one type of event, under the name that it is stored with.
type Event struct {
	Aggregate string `json:"aggregate"`
	Type      string `json:"type"`
	Version   int    `json:"version"`
}

func (e Event) String() string { return fmt.Sprintf("%s.%s v%d", e.Aggregate, e.Type, e.Version) }

// EventOf returns the type and version of a record.
func EventOf(r *event.Record) Event {
	return Event{r.Stream.Aggregate, r.Type, max(r.SchemaVersion, 1)}
}

// A Release is what a build declares. Its JSON is a stored format.
type Release struct {
	Readers  []Reader           `json:"readers"`
	Commands map[string]Command `json:"commands"` // by "aggregate.name"

	Build     string    `json:"-"` // the latest to start with these declarations
	StartedAt time.Time `json:"-"` // when the first one did
}

// A Command is the bodies that a build takes under one name.
type Command struct {
	Forms []*Shape `json:"forms"` // its own, then that of each upcaster
	Alias bool     `json:"alias,omitempty"`
}

// Takes reports whether a stored body differs from one of the forms by no more than dropped fields, or added ones.
func (c Command) Takes(body *Shape) bool {
	return slices.ContainsFunc(c.Forms, func(form *Shape) bool {
		d := Compare(body, form)
		return len(d.Retyped) == 0 && !d.MayRename()
	})
}

// A Reader is the type as which a build reads an Event.
type Reader struct {
	Event
	Shape   *Shape   `json:"shape"`             // this build has one pointer for an event and its aliases
	Writes  bool     `json:"writes,omitempty"`  // the build stores its new events in this form
	Dropped []string `json:"dropped,omitempty"` // the stored fields that were not renamed
	Retyped []string `json:"retyped,omitempty"` // the stored fields whose new type is meant
}

// Reader returns how the release reads an event, or nil if it cannot.
func (r *Release) Reader(e Event) *Reader {
	if i := slices.IndexFunc(r.Readers, func(reader Reader) bool { return reader.Event == e }); i >= 0 {
		return &r.Readers[i]
	}
	return nil
}

// Stored is a shape in which at least one event has been stored.
type Stored struct {
	Event
	Shape *Shape
	Since time.Time // when the first was stored; before any release if the shape was inferred
}

// A History is what a database holds, and the releases that have run on it.
type History struct {
	Stored   []Stored
	Releases []Release // the latest to start comes first

	// Samples returns some stored events of a type and version. It may be nil.
	Samples func(Event) []event.Record
}

// A Problem is a reason why a build must not read what is stored.
type Problem struct {
	Event
	Field   string `json:"field,omitempty"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
}

// Judge lists what a release could not read, or would misread. It gives decode,
// which may be nil, the samples of each event whose shapes show no problem.
func (h History) Judge(release *Release, decode func(event.Record) error) []Problem {
	problems := []Problem{}
	for _, stored := range h.Stored {
		for _, p := range h.judge(stored, release) {
			if !slices.ContainsFunc(problems, func(q Problem) bool { return p.Event == q.Event && p.Field == q.Field }) {
				problems = append(problems, p)
			}
		}
	}
	for _, reader := range release.Readers {
		if decode == nil || slices.ContainsFunc(problems, func(p Problem) bool { return p.Event == reader.Event }) {
			continue
		}
		for _, sample := range h.samples(reader.Event) {
			if err := decode(sample); err != nil {
				problems = append(problems, Problem{Event: reader.Event, Problem: err.Error(), Fix: "let the build read what is stored, or " + upcaster(reader.Event)})
				break
			}
		}
	}
	return problems
}

func (h History) judge(stored Stored, release *Release) (problems []Problem) {
	reader := release.Reader(stored.Event)
	if reader == nil {
		return []Problem{noReader(stored.Event, release)}
	}
	report := func(field Path, method, format string, args ...any) {
		when := "the new type reads the stored values rightly"
		if method == "Dropped" {
			when = "this is no rename and the stored values may be ignored"
		}
		fix := fmt.Sprintf("%s; or, only if %s, add .%s(%d, %q) to the event's handlers.On", upcaster(stored.Event), when, method, stored.Version, field)
		problems = append(problems, Problem{stored.Event, field.String(), fmt.Sprintf(format, args...), fix})
	}
	d := Compare(stored.Shape, reader.Shape)
	for _, field := range d.Retyped {
		if !field.in(reader.Retyped) {
			report(field, "Retyped", "the field %q is stored as %s, and is read as %s", field, stored.Shape.at(field).Type, reader.Shape.at(field).Type)
		}
	}
	for _, went := range d.Went {
		if went.in(reader.Dropped) || h.droppedEarlier(stored, went) {
			continue
		}
		if i := slices.IndexFunc(d.Came, func(came Path) bool { return !h.unrelated(stored, release, went, came) }); i >= 0 {
			report(went, "Dropped", "the field %q went and %q came, so stored events would lose the one and read the other as empty", went, d.Came[i])
		}
	}
	return problems
}

// Knows reports whether the reader's types are those of a stored shape, or are meant to replace them.
func (r *Reader) Knows(stored *Shape) bool {
	return !slices.ContainsFunc(Compare(stored, r.Shape).Retyped, func(field Path) bool { return !field.in(r.Retyped) })
}

func upcaster(e Event) string {
	return fmt.Sprintf("keep the stored form as a type of its own, and add handlers.Upcast(event, %d, func(Old) New {...})", e.Version)
}

func noReader(e Event, release *Release) Problem {
	if release.Reader(Event{e.Aggregate, e.Type, 1}) != nil {
		return Problem{Event: e, Problem: "the build knows only earlier versions", Fix: fmt.Sprintf(
			"deploy a build that has handlers.Upcast(event, %d, ...); with handlers.Downcast it can still write the earlier version", e.Version-1)}
	}
	return Problem{Event: e, Problem: "the build has no such event", Fix: fmt.Sprintf(
		"if it was renamed, add .Alias(%q) to its handlers.On; if it is no longer emitted, keep its handlers.On", e.Type)}
}

func (p Path) in(fields []string) bool {
	return slices.ContainsFunc(fields, func(field string) bool { return strings.EqualFold(field, p.String()) })
}

func (h History) samples(e Event) []event.Record {
	if h.Samples == nil {
		return nil
	}
	return h.Samples(e)
}
