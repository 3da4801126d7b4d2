package repair

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// mendNames mends the name of the aggregate or, if that is known, of the command.
func (s *search) mendNames(c Command) []change {
	strategy, noun, name, meanings := CommandName, "command", &c.Name, s.commandsOf(c.Stream.Aggregate)
	if meanings == nil {
		strategy, noun, name, meanings = AggregateName, "aggregate", &c.Stream.Aggregate, map[string]string{}
		for _, a := range s.Registry.AggregateNames() {
			meanings[a] = a
		}
	}
	written := *name
	matches := resolve(written, meanings, respellings)
	r := certain(strategy, "%s is the %s %s in another letter case or style", quoted(written), noun, quotedList(matches))
	if len(matches) == 0 {
		matches = resolve(written, meanings, misspellings)
		r = guessed(strategy, "%s is close to %s, but may be a %s that this build lacks", quoted(written), quotedList(matches), noun)
	}
	switch len(matches) {
	case 0:
		s.refuse(strategy, "no %s has a name close to %s", noun, quoted(written))
	case 1:
		*name = matches[0]
		return []change{{c, []Step{r.step(written, *name)}}}
	default:
		s.refuse(strategy, "%s could be %s", quoted(written), quotedList(matches))
	}
	return nil
}

// commandsOf maps each name and alias of an aggregate's commands to its name.
// It returns nil for an unknown aggregate.
func (s *search) commandsOf(aggregate string) map[string]string {
	for _, a := range s.Registry.Aggregates() {
		if a.Name != aggregate {
			continue
		}
		meanings := map[string]string{}
		for _, c := range a.Commands {
			for _, name := range append(c.Aliases, c.Name) {
				meanings[name] = c.Name
			}
		}
		return meanings
	}
	return nil
}

// resolve returns the distinct meanings of the spellings that match a word.
func resolve(word string, meanings map[string]string, match func(string, []string) []string) []string {
	var found []string
	for spelling, meaning := range meanings {
		if len(match(word, []string{spelling})) > 0 {
			found = append(found, meaning)
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// mendID replaces the id that a dry run did not find with the one existing id
// that differs from it only in letter case or surrounding space.
func (s *search) mendID(ctx context.Context, d *draft) ([]change, error) {
	if s.SimilarIDs == nil || errors.CodeOf(d.err) != errors.CodeNotFound {
		return nil, nil
	}
	// Only the last read counts: the handler went on after any earlier aggregate that was missing.
	missing := d.to.Stream
	if reads := d.decision.Reads; len(reads) > 0 {
		last := reads[len(reads)-1].Before
		if last == nil || last.Version > 0 {
			return nil, nil
		}
		missing = last.Stream
	}
	similar, err := s.SimilarIDs(ctx, missing)
	if err != nil {
		return nil, fmt.Errorf("look for similar ids: %w", err)
	}
	similar = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(similar))), func(id string) bool {
		return id == missing.ID || !strings.EqualFold(strings.TrimSpace(id), strings.TrimSpace(missing.ID))
	})
	if len(similar) != 1 {
		if len(similar) > 1 {
			s.refuse(IDTwin, "%s %s could be %s", missing.Aggregate, quoted(missing.ID), quotedList(similar))
		}
		return nil, nil
	}
	c, r := d.to, similarIDReason(missing, similar[0])
	if missing != c.Stream {
		return s.mendReference(c, r, missing.ID, similar[0]), nil
	}
	c.Stream.ID = similar[0]
	return []change{{c, []Step{r.step(quoted(missing.ID), quoted(similar[0]))}}}, nil
}

func similarIDReason(missing event.StreamID, existing string) reason {
	if id := strings.TrimSpace(missing.ID); strings.Count(id, "-") == 4 && uuid.Validate(id) == nil {
		return certain(IDTwin, "%s and the existing %s are the same UUID", quoted(missing.ID), quoted(existing))
	}
	return guessed(IDTwin, "%s %s does not exist and %s does, but ids are exact, so it may be one that has yet to be created",
		missing.Aggregate, quoted(missing.ID), quoted(existing))
}

// mendReference replaces an id in the body, if just one value holds it.
func (s *search) mendReference(c Command, r reason, id, existing string) []change {
	root := parse(textOf(c.Body))
	if root == nil {
		return nil
	}
	var holders []*node
	root.walk(func(n *node) {
		if n.isString() && unquote(n.raw) == id {
			holders = append(holders, n)
		}
	})
	if len(holders) != 1 {
		s.refuse(IDTwin, "%s exists, but the body has %s in %d places, not one", quoted(existing), quoted(id), len(holders))
		return nil
	}
	holders[0].raw = quote(existing)
	return []change{change{to: c}.rewrite(r, root.String())}
}
