package replay

import (
	"bytes"
	"context"
	"encoding/json"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/test/must"
)

func export(r *rig, selection Selection) string {
	var file strings.Builder
	source := r.source()
	source.pageSize = 7
	must.Get(Export(r.t.Context(), &file, source, selection))
	return file.String()
}

func TestABundleReplaysAsTheDatabaseDoes(t *testing.T) {
	t.Parallel()
	r := newRig(t, ledger.Aggregate())
	r.trade(seeded(t), 5, 200, func() {})
	for _, s := range []Selection{{}, {Command: "transfer"}, {Aggregate: "account", AggregateID: "a2"}, {CommandID: "c200"}} {
		bundle := must.Get(ReadBundle(strings.NewReader(export(r, s))))
		allMatch(t, collect(t, r.registry, "v1", Options{}, bundle, Selection{}), collect(t, r.registry, "v1", Options{}, r.source(), s).Total)
	}
}

func TestABundleSurvivesAnEditor(t *testing.T) {
	t.Parallel()
	quote := handlers.NewLookup("quote", func(context.Context, string) (map[string]any, error) {
		return map[string]any{"text": "<é>", "n": int64(1<<53 + 1)}, nil
	})
	r := newRig(t, tallies(func(ctx *handlers.Context, s tally, _ note) (handlers.Events, error) {
		value, err := quote.Get(ctx, "k")
		return notes(`[%q,%v,%d]`, value["text"], value["n"], s.Count), err
	}))
	r.decide("tally/é", "note", ``)
	r.decide("tally/é", "note", "\ufeff{ }\r\n")
	clean := export(r, Selection{})

	var indented bytes.Buffer
	for text := range strings.Lines(clean) {
		if err := json.Indent(&indented, []byte(text), "", "  "); err != nil {
			t.Fatal(err)
		}
	}
	for _, file := range []string{
		clean, indented.String(), "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n\r\n"),
		must.Get(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)),
	} {
		expect(t, collect(t, r.registry, "v1", Options{}, must.Get(ReadBundle(strings.NewReader(file))), Selection{}), exactMatch, exactMatch)
	}
}

func TestADamagedBundleIsRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t, noting("1"))
	r.decide("tally/a", "note", ``)
	r.decide("tally/a", "note", ``)
	clean := export(r, Selection{})
	lines := strings.SplitAfter(clean, "\n")
	for file, want := range map[string]string{
		"":                                       "not a replay bundle",
		`{"amount":1}`:                           "not a replay bundle",
		`{"settle_replay_bundle":2}`:             "has format 2",
		clean[:len(clean)/2]:                     "cut short",
		strings.Join(lines[:5], ""):              "cut short at record 6",
		clean + clean:                            "text follows the end",
		strings.Replace(clean, lines[3], "", 1):  "the file has 1 and 2",
		lines[0] + lines[2] + lines[1]:           "record 3 of the bundle: event 1",
		lines[0] + "null":                        "neither an event nor a decision",
		lines[0] + `{"decision":{"version":-5}}`: "out of range",
	} {
		if _, err := ReadBundle(strings.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", file, err, want)
		}
	}
}
