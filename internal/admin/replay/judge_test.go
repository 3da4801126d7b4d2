package replay

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/test/must"
)

func TestRecordedInputsAreSupplied(t *testing.T) {
	t.Parallel()
	var fetches atomic.Int64
	rate := handlers.NewLookup("rate", func(_ context.Context, key string) (string, error) {
		if fetches.Add(1); key == "down" {
			return "", errors.New("no answer")
		}
		return "<1.5>", nil
	})
	r := newRig(t, tallies(func(ctx *handlers.Context, s tally, c note) (handlers.Events, error) {
		value, err := rate.Get(ctx, c.Text)
		ctx.Send("tally", "note", "next", note{Text: "é<"}, handlers.After(time.Hour), handlers.Timer("again"))
		ctx.Publish("raw.bytes", []byte{0, 0xff})
		return notes(`[%q,%q,%q,%d]`, ctx.Now(), ctx.NewID(), value, s.Count), err
	}))
	r.decide("tally/a", "note", ``)
	r.decide("tally/a", "note", `{"text":"down"}`)
	r.decide("tally/a", "note", `{"text":"down"}`).Outcome = "dead_lettered" // out of attempts
	r.decide("tally/a", "note", `{"text":"\u0000"}`)
	report := r.replay("v2", Options{})
	expect(t, report, exactMatch, exactMatch, exactMatch, exactMatch)
	if last := report.Results[3]; fetches.Load() != 4 || len(last.Replayed.Messages) != 2 || last.Duration <= 0 {
		t.Errorf("after %d fetches: %+v", fetches.Load(), last)
	}
}

func TestOutcomesAreCompared(t *testing.T) {
	t.Parallel()
	answering := func(answers map[string]error) handlers.Part {
		return tallies(func(_ *handlers.Context, _ tally, c note) (handlers.Events, error) {
			return notes("1"), answers[c.Text]
		})
	}
	r := newRig(t, answering(map[string]error{"b": errors.Rejected("no"), "c": errors.Rejected("no"), "d": errors.Invalid("no")}))
	for _, text := range []string{"a", "b", "c", "d"} {
		r.decide("tally/a", "note", `{"text":"`+text+`"}`)
	}
	report := r.replay("v2", Options{}, answering(map[string]error{"a": errors.Rejected("no"), "c": errors.Rejected("reworded"), "d": errors.Unauthorized("no")}))
	const changed = "mismatch [other_build]"
	expect(t, report, changed, changed, exactMatch, changed)
	if a, b := report.Results[0].Delta, report.Results[1].Delta; len(a.EventsRemoved) != 1 || len(b.EventsAdded) != 1 {
		t.Errorf("got %+v and %+v", a, b)
	}
	for _, change := range []string{"applied -> rejected", "rejected -> applied", "dead_lettered (invalid) -> dead_lettered (unauthorized)"} {
		if g := report.Groups[0]; g.Count != 3 || g.Changes[change] != 1 {
			t.Errorf("%q is not in %+v", change, g)
		}
	}
	// A command that the build has dropped would now be a dead letter.
	expect(t, collect(t, registryOf(t, ledger.Aggregate()), "v2", Options{}, r.source(), Selection{CommandID: "c2"}), changed)
}

func TestLookupsAreFrozen(t *testing.T) {
	t.Parallel()
	var fetches atomic.Int64
	priced := func(rateToday int, fee string, names ...string) handlers.Part {
		return tallies(func(ctx *handlers.Context, _ tally, _ note) (handlers.Events, error) {
			total := 0
			for _, name := range names {
				value, err := handlers.NewLookup(name, func(context.Context, string) (int, error) {
					fetches.Add(1)
					return rateToday, nil
				}).Get(ctx, "EUR")
				if err == nil && name != "unused" { // swallowing the refusal must not help
					total += value
				}
			}
			return notes("%d%s", total, fee), nil
		})
	}
	r := newRig(t, priced(2, "", "rate", "unused"))
	r.decide("tally/a", "note", ``)
	fetches.Store(0)

	expect(t, r.replay("v2", Options{}, priced(3, "", "rate")), exactMatch)
	expect(t, r.replay("v2", Options{}, priced(3, "", "rate", "tax")), "replay_failed [lookup_not_recorded tax]")
	if fetches.Load() != 0 {
		t.Fatal("a frozen replay made a lookup")
	}
	expect(t, r.replay("v2", Options{AllowFetch: true}, priced(3, "", "rate", "tax")), "mismatch [lookup_fetched tax other_build]")
	if fetches.Load() != 1 {
		t.Errorf("one unrecorded lookup was fetched %d times", fetches.Load())
	}

	refresh := Options{Refresh: []string{"rate"}}
	expect(t, r.replay("v2", refresh, priced(2, "", "rate")), exactMatch)
	report := r.replay("v2", refresh, priced(3, "", "rate"))
	expect(t, report, "mismatch [lookup_changed rate]") // the build is cleared
	if detail := report.Results[0].Causes[0].Detail; detail != "rate(EUR) gave 2, and today gives 3" || report.Refreshed["rate"] != 1 {
		t.Errorf("got %q and %v", detail, report.Refreshed)
	}
	expect(t, r.replay("v2", refresh, priced(3, ".5", "rate")), "mismatch [lookup_changed rate other_build]")
	expect(t, r.replay("v2", Options{Refresh: []string{"unused"}}, priced(3, ".5", "rate", "unused")), "mismatch [other_build]")
}

func TestCausesRestOnEvidence(t *testing.T) {
	t.Parallel()
	var calls atomic.Int64
	r := newRig(t, tallies(func(_ *handlers.Context, _ tally, c note) (handlers.Events, error) {
		if c.Text == "random" {
			return notes("%d", calls.Add(1)), nil
		}
		return notes("%d", len(c.Text)), nil
	}))
	for _, text := range []string{"random", "a", "a", "a"} {
		r.decide("tally/a", "note", `{"text":"`+text+`"}`)
	}
	r.exec(`UPDATE settle.journal SET body = '{"text":"ab"}' WHERE command_id = 'c2';
		UPDATE settle.journal SET body = '{"text":"b"}' WHERE command_id = 'c3';
		UPDATE settle.events SET data = '{"value":7}' WHERE command_id = 'c4'`)
	expect(t, r.replay("v1", Options{}),
		"mismatch [nondeterministic]", "mismatch [inputs_altered]", "replay_failed [inputs_altered]", "mismatch [unexplained]")
}

func TestANewReadIsNeverAnsweredWithTodaysState(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/other", "note", ``)
	r.decide("tally/a", "note", ``)
	report := r.replay("v2", Options{AllowFetch: true}, tallies(func(ctx *handlers.Context, _ tally, _ note) (handlers.Events, error) {
		_, _ = handlers.Load[tally](ctx, "tally", "other")
		return notes("1"), nil
	}))
	expect(t, report, exactMatch, "replay_failed [read_not_recorded tally]")
	if last := report.Results[1]; last.Replayed != nil || !strings.Contains(last.Causes[0].Detail, `now reads "tally/other"`) {
		t.Errorf("got %+v", last)
	}
}

func TestWhatNoHandlerDecidedIsNotRun(t *testing.T) {
	t.Parallel()
	var calls atomic.Int64
	r := newRig(t, tallies(func(*handlers.Context, tally, note) (handlers.Events, error) {
		calls.Add(1)
		return nil, newerr.Lock(errors.CodeLockPoisoned, "", errors.New("unreadable"))
	}))
	r.decide("tally/a", "note", `{`)
	r.decide("tally/a", "note", ``).Handled = false
	r.decide("tally/a", "note", ``)
	r.decide("tally/a", "note", ``).Version = -1 // its state could not be loaded
	r.exec(`UPDATE settle.journal SET body_digest = sha256(body), body = NULL WHERE command_id = 'c3'`)
	calls.Store(0)
	const notHandled = "no_comparison [not_handled]"
	expect(t, r.replay("v1", Options{}), notHandled, notHandled, "no_comparison [body_erased]", notHandled)
	if calls.Load() != 0 {
		t.Error("a handler ran")
	}
}

func TestComparisonCanBeSwitchedOff(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	report := r.replay("v2", Options{NoCompare: true}, noting("2"))
	expect(t, report, "no_comparison [comparison_off]")
	if data := string(report.Results[0].Replayed.Events[0].Data); data != `{"value":2}` {
		t.Errorf("replayed %s", data)
	}
}

func TestRenamedAndUpcastEventsMatch(t *testing.T) {
	t.Parallel()
	type counted struct{ Text string }
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	r.decide("tally/a", "note", ``)
	a := handlers.NewAggregate[tally]("tally")
	handlers.Upcast(handlers.On(a, "counted", func(s *tally, _ counted) { s.Count++ }).Alias("noted"), 1,
		func(old noted) counted { return counted{string(old.Value)} })
	handlers.CreateOrHandle(a, "note", func(_ *handlers.Context, s tally, _ note) (handlers.Events, error) {
		return handlers.Events{counted{[]string{"1", "other"}[s.Count]}}, nil
	})
	report := r.replay("v2", Options{}, a)
	expect(t, report, exactMatch, "mismatch [other_build]")
	if lines := report.Results[1].Lines(); !slices.Contains(lines, `events.counted.Text: "1" -> "other"`) {
		t.Errorf("got %q", lines)
	}
}

func TestBadHandlersDoNotStopTheRun(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	for _, text := range []string{"fine", "hang", "exit", "panic", "fine"} {
		r.decide("tally/a", "note", `{"text":"`+text+`"}`)
	}
	report := r.replay("v2", Options{HandlerTimeout: 2 * time.Second}, tallies(func(_ *handlers.Context, _ tally, c note) (handlers.Events, error) {
		switch c.Text {
		case "hang":
			<-t.Context().Done()
		case "exit":
			runtime.Goexit()
		case "panic":
			panic(nil)
		}
		return notes("1"), nil
	}))
	expect(t, report, exactMatch, "replay_failed [handler_stuck]", "replay_failed [handler_stuck]", "mismatch [other_build]", exactMatch)
}

func TestARunThatCannotFinishFails(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	r.decide("tally/a", "note", ``)
	run := func(ctx context.Context, part handlers.Part) error {
		_, err := must.Get(New(registryOf(t, part), "v2", Options{})).Run(ctx, r.source(), Selection{}, Observer{})
		return err
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := run(ctx, tallies(func(*handlers.Context, tally, note) (handlers.Events, error) {
		cancel()
		<-t.Context().Done()
		return nil, nil
	}))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled run gave %v", err)
	}

	a := handlers.NewAggregate[tally]("tally")
	handlers.On(a, "noted", func(*tally, noted) { runtime.Goexit() })
	handlers.CreateOrHandle(a, "note", func(*handlers.Context, tally, note) (handlers.Events, error) { return nil, nil })
	if err := run(t.Context(), a); err == nil || !strings.Contains(err.Error(), "Goexit") {
		t.Errorf("an applier that exits gave %v", err)
	}
}
