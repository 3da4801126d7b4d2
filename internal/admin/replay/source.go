package replay

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// A Selection picks decisions. Every field that is set must match, so the zero
// value picks them all. A command's retries and redrives are decisions too.
type Selection struct {
	Aggregate   string    `json:"aggregate,omitempty"`
	AggregateID string    `json:"aggregate_id,omitempty"` // needs Aggregate
	CommandID   string    `json:"command_id,omitempty"`
	Command     string    `json:"command,omitempty"`
	Since       time.Time `json:"since,omitzero"` // inclusive
	Until       time.Time `json:"until,omitzero"` // exclusive

	// AfterSeq leaves out the decisions up to that number, except those in AlsoSeqs.
	AfterSeq int64   `json:"-"`
	AlsoSeqs []int64 `json:"-"`

	aliases []string // the other names of Command, as "aggregate/name"
}

// WithAliases also picks Command under its other names in an application, since
// the journal has each command under the name that it was sent with.
func (s Selection) WithAliases(registry *engine.Registry) Selection {
	s.aliases = nil
	for _, a := range registry.Aggregates() {
		for _, c := range a.Commands {
			if names := append([]string{c.Name}, c.Aliases...); len(names) > 1 && slices.Contains(names, s.Command) {
				for _, name := range names {
					s.aliases = append(s.aliases, a.Name+"/"+name)
				}
			}
		}
	}
	return s
}

// Validate refuses a selection that could never match.
func (s Selection) Validate() error {
	switch {
	case s.AggregateID != "" && s.Aggregate == "":
		return errors.New("an aggregate id needs the name of its aggregate")
	case !s.Until.IsZero() && !s.Since.Before(s.Until):
		return errors.New("the time range is empty: since must be before until")
	}
	// The journal also holds what producers got wrong, so names need only be storable.
	check := func(what, text string) error {
		if text == "" {
			return nil
		}
		return wire.CheckID(what, text)
	}
	return cmp.Or(check("aggregate name", s.Aggregate), check("aggregate id", s.AggregateID),
		check("command id", s.CommandID), check("command name", s.Command))
}

func (s Selection) matches(e *journal.Entry) bool {
	is := func(want, have string) bool { return want == "" || want == have }
	return is(s.Aggregate, e.Stream.Aggregate) && is(s.AggregateID, e.Stream.ID) && is(s.CommandID, e.CommandID) &&
		(is(s.Command, e.Command) || slices.Contains(s.aliases, e.Stream.Aggregate+"/"+e.Command)) &&
		!e.Time.Before(s.Since) && (s.Until.IsZero() || e.Time.Before(s.Until)) &&
		(s.AfterSeq == 0 || e.Seq > s.AfterSeq || slices.Contains(s.AlsoSeqs, e.Seq))
}

// A Source holds decisions and the events that they rest on: a [Database] or a [Bundle].
type Source interface {
	// measure counts the selected entries, and finds their bounds.
	measure(ctx context.Context, s Selection) (extent, error)

	// decisions gives the selected entries within an extent, in pages that are
	// each ordered by Seq. One page may overlap the next by a little.
	decisions(ctx context.Context, s Selection, within extent, use func([]journal.Entry) error) error

	// events returns the start of each range, or all of it. It reports whether
	// it left events out to save memory. The first event is never left out.
	events(ctx context.Context, ranges []eventsql.Range) (found [][]event.Record, truncated bool, err error)
}

// An extent is the count and the bounds of a selection when a run began. It
// keeps out the decisions that a live service adds afterwards, so that the run ends.
type extent struct {
	count       int
	first, last time.Time
	maxSeq      int64
}

// eachEvents gives use the events of a range, in pages. It stops early, with no
// error, where the stream ends or has a gap.
func eachEvents(ctx context.Context, source Source, s eventsql.Range, use func([]event.Record) error) error {
	for s.After < s.Through {
		found, _, err := source.events(ctx, []eventsql.Range{{Stream: s.Stream, After: s.After, Through: min(s.Through, s.After+pageEvents)}})
		if err != nil {
			return err
		}
		page := following(found[0], s.After, s.Through)
		if len(page) == 0 {
			return nil
		}
		if err := use(page); err != nil {
			return err
		}
		s.After += int64(len(page))
	}
	return nil
}

// following returns the unbroken run of events after a version, up to another.
func following(events []event.Record, after, through int64) []event.Record {
	if len(events) == 0 {
		return nil
	}
	start := after + 1 - events[0].Version
	if start < 0 || start >= int64(len(events)) {
		return nil
	}
	events = events[start:]
	n := 0
	for n < len(events) && events[n].Version == after+1+int64(n) && events[n].Version <= through {
		n++
	}
	return events[:n:n]
}
