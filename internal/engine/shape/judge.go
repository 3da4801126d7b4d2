package shape

import (
	"encoding/json"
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
	Changed []string `json:"changed,omitempty"` // the fields whose change is meant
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

// Judge lists what a release could not read, or would misread. It gives decode the
// samples of an event whose change of type is meant.
func (h History) Judge(release *Release, decode func(event.Record) error) []Problem {
	problems := []Problem{}
	for _, stored := range h.Stored {
		for _, p := range h.judge(stored, release, decode) {
			if !slices.ContainsFunc(problems, func(q Problem) bool { return p.Event == q.Event && p.Field == q.Field }) {
				problems = append(problems, p)
			}
		}
	}
	return problems
}

func (h History) judge(stored Stored, release *Release, decode func(event.Record) error) (problems []Problem) {
	reader := release.Reader(stored.Event)
	if reader == nil {
		return []Problem{noReader(stored.Event, release)}
	}
	upcaster := fmt.Sprintf("keep the stored form as a type of its own, and add handlers.Upcast(event, %d, func(Old) New {...})", stored.Version)
	report := func(field Path, format string, args ...any) {
		fix := fmt.Sprintf("%s; or, if the change is meant, add event.Changed(%q)", upcaster, field)
		problems = append(problems, Problem{stored.Event, field.String(), fmt.Sprintf(format, args...), fix})
	}
	d := Compare(stored.Shape, reader.Shape)
	for _, field := range d.Retyped {
		if !reader.means(field) {
			report(field, "the field %q is stored as %s, and is read as %s", field, stored.Shape.at(field).Type, reader.Shape.at(field).Type)
			continue
		}
		for _, sample := range h.samples(stored.Event) {
			if err := decode(sample); err != nil {
				return append(problems, Problem{stored.Event, field.String(), fmt.Sprintf("the field %q is marked as changed, but: %v", field, err), upcaster})
			}
		}
	}
	for _, went := range d.Went {
		if reader.means(went) || h.droppedEarlier(stored, went) {
			continue
		}
		if i := slices.IndexFunc(d.Came, func(came Path) bool { return !h.unrelated(stored, release, went, came) }); i >= 0 {
			report(went, "the field %q went and %q came, so stored events would lose the one and read the other as empty", went, d.Came[i])
		}
	}
	return problems
}

func noReader(e Event, release *Release) Problem {
	if release.Reader(Event{e.Aggregate, e.Type, 1}) != nil {
		return Problem{Event: e, Problem: "the build knows only earlier versions", Fix: fmt.Sprintf(
			"deploy a build that has handlers.Upcast(event, %d, ...); with handlers.Downcast it can still write the earlier version", e.Version-1)}
	}
	return Problem{Event: e, Problem: "the build has no such event", Fix: fmt.Sprintf(
		"if it was renamed, add .Alias(%q) to its handlers.On; if it is no longer emitted, keep its handlers.On", e.Type)}
}

func (r *Reader) means(field Path) bool {
	return slices.ContainsFunc(r.Changed, func(changed string) bool { return strings.EqualFold(changed, field.String()) })
}

func (h History) samples(e Event) []event.Record {
	if h.Samples == nil {
		return nil
	}
	return h.Samples(e)
}

// droppedEarlier reports whether a release has already done without a stored field:
// one that was admitted with the field in store, or the one that runs now, if it added none.
func (h History) droppedEarlier(stored Stored, field Path) bool {
	for i, release := range h.Releases {
		reader := release.Reader(stored.Event)
		if reader == nil || reader.Shape.at(field) != nil {
			continue
		}
		if release.StartedAt.After(stored.Since) || i == 0 && len(Compare(stored.Shape, reader.Shape).Came) == 0 {
			return true
		}
	}
	return false
}

// unrelated reports whether there is evidence that the field came is not the field went under
// another name. A rename over two releases leaves events that hold one value in both.
func (h History) unrelated(stored Stored, release *Release, went, came Path) bool {
	reader := release.Reader(stored.Event)
	hasBoth := func(s *Shape) bool { return s.at(went) != nil && s.at(came) != nil }
	var samples []event.Record
	together := false
	for _, other := range h.Stored {
		r := release.Reader(other.Event)
		if r != nil && r.Shape == reader.Shape && hasBoth(other.Shape) {
			together, samples = true, append(samples, h.samples(other.Event)...)
		}
	}
	if together {
		return !mirrored(samples, went, came)
	}
	return stored.Shape.at(went).Type != reader.Shape.at(came).Type && slices.ContainsFunc(h.Releases, func(earlier Release) bool {
		r := earlier.Reader(stored.Event)
		return r != nil && hasBoth(r.Shape)
	})
}

// mirrored reports whether two fields share a value in every sample that fills both, and in at least one.
func mirrored(samples []event.Record, a, b Path) bool {
	found := false
	for _, sample := range samples {
		x, y := values(sample.Data, a), values(sample.Data, b)
		if len(x) == 0 || len(y) == 0 {
			continue
		}
		slices.Sort(y)
		found = slices.ContainsFunc(x, func(value string) bool {
			_, shared := slices.BinarySearch(y, value)
			return shared
		})
		if !found {
			break
		}
	}
	return found
}

// values lists the scalars at or below a path that are not empty. It drops quotes, points and outer
// zeros, so that an amount is the same in another unit: 12.5, "12.50" and 1250.
func values(data json.RawMessage, path Path) (found []string) {
	var (
		entries map[string]json.RawMessage
		items   []json.RawMessage
	)
	if json.Unmarshal(data, &entries) != nil && json.Unmarshal(data, &items) != nil {
		if value := strings.Trim(strings.ReplaceAll(string(data), ".", ""), `"0`); value != "" && value != "false" {
			return []string{value}
		}
	}
	rest := path[min(1, len(path)):]
	for key, value := range entries {
		if len(path) == 0 || path[0] == element || strings.EqualFold(path[0], key) {
			found = append(found, values(value, rest)...)
		}
	}
	for _, item := range items {
		found = append(found, values(item, rest)...)
	}
	return found
}
