package replay

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/wire"
)

func TestARenameDoesNotHideADroppedField(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	a := handlers.NewAggregate[tally]("tally")
	handlers.On[tally, extra](a, "counted", nil).Alias("noted")
	handlers.CreateOrHandle(a, "note", func(*handlers.Context, tally, note) (handlers.Events, error) { return handlers.Events{extra{}}, nil })
	report := r.replay("v2", Options{}, a)
	expect(t, report, "mismatch [other_build]")
	if lines := report.Results[0].Lines(); !slices.Contains(lines, "events.counted.value: 1 -> (absent)") {
		t.Errorf("got %q", lines)
	}
}

// An older build may write the same JSON with another meaning, such as whole units for cents.
func TestAnotherSchemaVersionIsAnotherEvent(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	r.exec(`UPDATE settle.events SET schema_version = 2`)
	report := r.replay("v0", Options{})
	expect(t, report, "mismatch [other_build]")
	if lines := report.Results[0].Lines(); !slices.Contains(lines, `- event noted v2 on tally/a: {"value":1}`) {
		t.Errorf("got %q", lines)
	}
}

func TestWhatTheServiceTookIsNotTooLargeToReplay(t *testing.T) {
	t.Parallel()
	large := strings.Repeat("x", 2*wire.DefaultMaxBody)
	quote := handlers.NewLookup("quote", func(context.Context, string) (string, error) { return large, nil })
	app := tallies(func(ctx *handlers.Context, _ tally, c note) (handlers.Events, error) {
		switch c.Text {
		case "event":
			return notes("%q", large), nil
		case "message":
			ctx.Publish("large", large)
			return nil, nil
		}
		_, err := quote.Get(ctx, "")
		return nil, err
	})
	r := newRig(t, app)
	r.registry.MaxEventBytes = 3 * wire.DefaultMaxBody
	for _, text := range []string{"event", "message", "lookup"} {
		r.decide("tally/a", "note", `{"text":"`+text+`"}`)
	}
	r.registry.MaxEventBytes = wire.DefaultMaxBody
	r.decide("tally/a", "note", `{"text":"event"}`) // refused, then as now
	expect(t, r.replay("v1", Options{Refresh: []string{"quote"}}, app), exactMatch, exactMatch, exactMatch, exactMatch)
}

func TestACommandIsSelectedUnderAllItsNames(t *testing.T) {
	t.Parallel()
	nothing := func(*handlers.Context, tally, note) (handlers.Events, error) { return nil, nil }
	a, other := handlers.NewAggregate[tally]("tally"), handlers.NewAggregate[tally]("other")
	handlers.CreateOrHandle(a, "note", nothing).Alias("jot")
	handlers.CreateOrHandle(other, "jot", nothing)
	r := newRig(t, a, other)
	r.decide("tally/a", "jot", ``)
	r.decide("tally/a", "note", ``)
	r.decide("other/a", "jot", ``)
	for _, source := range []Source{r.source(), must.Get(ReadBundle(strings.NewReader(export(r, Selection{}))))} {
		for name, want := range map[string]int{"note": 2, "jot": 3} {
			if got := collect(t, r.registry, "v1", Options{}, source, Selection{Command: name}).Total; got != want {
				t.Errorf("%T has %d decisions for %s, want %d", source, got, name, want)
			}
		}
	}
}
