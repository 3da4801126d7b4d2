package shape

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/event"
)

// droppedEarlier reports whether a release has already done without a stored field: one that was
// admitted with the field in store, or the one that runs now, if it added none. A shape that is
// older than the field has dropped nothing, so neither a rollback nor a fix to an old release counts.
func (h History) droppedEarlier(stored Stored, field Path) bool {
	known := h.firstDeclared(stored.Event, stored.Since, func(s *Shape) bool { return s.at(field) != nil })
	for i, release := range h.Releases {
		reader := release.Reader(stored.Event)
		if reader == nil || reader.Shape.at(field) != nil {
			continue
		}
		declared := h.firstDeclared(stored.Event, release.StartedAt, func(s *Shape) bool { return reflect.DeepEqual(s, reader.Shape) })
		admitted := release.StartedAt.After(stored.Since) || i == 0 && len(Compare(stored.Shape, reader.Shape).Came) == 0
		if admitted && declared.After(known) {
			return true
		}
	}
	return false
}

// firstDeclared returns when a release first read an event in a matching shape, or latest if none did before then.
func (h History) firstDeclared(e Event, latest time.Time, matches func(*Shape) bool) time.Time {
	for _, release := range h.Releases {
		if r := release.Reader(e); r != nil && matches(r.Shape) && release.StartedAt.Before(latest) {
			latest = release.StartedAt
		}
	}
	return latest
}

// unrelated reports whether there is evidence that the field came is not the field went under another name.
// A rename over two releases leaves events that hold one value in both, or that fill only one or the other.
func (h History) unrelated(stored Stored, release *Release, went, came Path) bool {
	reader := release.Reader(stored.Event)
	hasBoth := func(r Release) bool {
		earlier := r.Reader(stored.Event)
		return earlier != nil && earlier.Shape.at(went) != nil && earlier.Shape.at(came) != nil
	}
	var use usage
	for _, other := range release.Readers {
		if other.Shape == reader.Shape {
			use.add(h.samples(other.Event), went, came)
		}
	}
	switch {
	case use.both > 0:
		return 2*use.mirrored < use.both
	case use.went > 0 && use.came > 0, !slices.ContainsFunc(h.Releases, hasBoth):
		return false
	case use.went == 0 && use.samples > 0: // no value would be lost
		return true
	case stored.inferred() && reader.Shape.at(came).optional && hasBoth(h.earliest()): // the samples only left it out
		return true
	}
	return !alike(stored.Shape.at(went), reader.Shape.at(came))
}

func (s Stored) inferred() bool { return s.Since.Unix() == 0 }

func (h History) earliest() Release {
	return slices.MinFunc(h.Releases, func(a, b Release) int { return a.StartedAt.Compare(b.StartedAt) })
}

// alike reports whether one field could take the place of another: they have one type, or each can hold an amount.
func alike(a, b *Shape) bool {
	numeric := func(s *Shape) bool {
		return slices.ContainsFunc([]string{"int", "uint", "float", "quoted ", "type "}, func(prefix string) bool { return strings.HasPrefix(s.Type, prefix) })
	}
	return a.Type == b.Type || numeric(a) && numeric(b)
}

// CheckCommand fails if a stored command has a value in a field that may have been renamed to an
// optional one. It would be decided without that value. The shape of its body is [Infer]'s.
func (h History) CheckCommand(release *Release, name string, body *Shape, data []byte) error {
	own := release.Commands[name].Forms[0]
	d := Compare(body, own)
	for _, went := range d.Went {
		for _, came := range d.Came {
			if len(values(data, went)) > 0 && h.mayReplace(name, went, came, alike(body.at(went), own.at(came))) {
				return fmt.Errorf("the field %q went and %q came: add handlers.UpcastCommand", went, came)
			}
		}
	}
	return nil
}

// mayReplace reports whether a command's field came may be its field went under another name.
// It is not if the running release has dropped went already, or if came is as old as went.
func (h History) mayReplace(name string, went, came Path, alike bool) bool {
	var alone, together bool
	for i, release := range h.Releases {
		command, known := release.Commands[name]
		switch {
		case !known:
		case command.Forms[0].at(went) == nil:
			if i == 0 && len(command.Forms) == 1 {
				return false
			}
		case command.Forms[0].at(came) == nil:
			alone = true
		default:
			together = true
		}
	}
	return !together || alone && alike
}

// A usage counts the samples that fill a field that went, one that came, and both.
type usage struct {
	samples, went, came, both int
	mirrored                  int // those in which the two share a value
}

func (u *usage) add(samples []event.Record, went, came Path) {
	for _, sample := range samples {
		x, y := values(sample.Data, went), values(sample.Data, came)
		u.samples++
		u.went += min(len(x), 1)
		u.came += min(len(y), 1)
		u.both += min(len(x), len(y), 1)
		slices.Sort(y)
		if slices.ContainsFunc(x, func(value string) bool {
			_, shared := slices.BinarySearch(y, value)
			return shared
		}) {
			u.mirrored++
		}
	}
}

// values lists the scalars at or below a path that are not empty. It drops quotes, signs, points and
// outer zeros, so that an amount is the same in another unit: 12.5, "12.50" and 1250.
func values(data json.RawMessage, path Path) (found []string) {
	var (
		entries map[string]json.RawMessage
		items   []json.RawMessage
	)
	if json.Unmarshal(data, &entries) != nil && json.Unmarshal(data, &items) != nil {
		if value := strings.Trim(strings.ReplaceAll(string(data), ".", ""), `"-0`); value != "" && value != "false" {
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
