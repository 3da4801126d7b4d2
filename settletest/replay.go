package settletest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/settle/settle/client"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// Limits on what a failed test prints.
const (
	maxShownResults = 10
	maxShownBytes   = 1000
)

// A Bundle is recorded decisions, as `replay --export` writes them, and the
// application that decides them again. A Bundle needs no servers and makes no lookups.
type Bundle struct {
	t        T
	path     string
	registry *engine.Registry
	source   *replay.Bundle
	options  replay.Options
}

// Replay opens the bundle at path:
//
//	settletest.Replay(t, "testdata/may.jsonl", ledger.Aggregate()).Matches()
func Replay(t T, path string, parts ...handlers.Part) *Bundle {
	t.Helper()
	registry := newRegistry(t, parts)
	file, err := os.Open(path)
	if err != nil {
		t.Fatalf("replay: %v", err)
	}
	defer func() { _ = file.Close() }()
	source, err := replay.ReadBundle(file)
	if err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	return &Bundle{t: t, path: path, registry: registry, source: source}
}

// Tolerance lets numbers differ by up to a decimal, such as "0.01".
func (b *Bundle) Tolerance(decimal string) *Bundle {
	b.options.Tolerance = json.Number(decimal)
	return b
}

// Ignore lets values differ at paths, such as "events.*.reference".
func (b *Bundle) Ignore(paths ...string) *Bundle {
	b.options.Ignore = append(b.options.Ignore, paths...)
	return b
}

// Matches fails the test unless today's code decides as was recorded, and at
// least one decision could be compared.
func (b *Bundle) Matches() {
	b.t.Helper()
	report := b.run(replay.Selection{}, maxShownResults)
	switch {
	case !report.OK():
		var text strings.Builder
		for _, r := range report.Results {
			if r.Status.Finding() {
				text.WriteString(describeReplay(r))
			}
		}
		b.t.Fatalf("%s: of %d decisions, %d mismatch and %d could not be replayed%s", b.path, report.Total, report.Mismatch, report.ReplayFailed, &text)
	case report.Total == report.NoComparison:
		b.t.Fatalf("%s: none of its %d decisions could be compared", b.path, report.Total)
	}
}

// A Replayed is the outcome of a recorded command under today's code.
type Replayed struct {
	Outcome client.Outcome // [client.Pending] if the command would be tried again
	Err     error          // nil if it is applied; errors.CodeOf gives its code
	Events  handlers.Events
}

// Decide returns today's answer to a command's last recorded decision, whether
// or not it matches. Use it where the recorded answer was the bug.
func (b *Bundle) Decide(aggregate, id, commandID string) Replayed {
	b.t.Helper()
	const maxDecisions = 1 << 20
	results := b.run(replay.Selection{Aggregate: aggregate, AggregateID: id, CommandID: commandID}, maxDecisions).Results
	if commandID == "" || len(results) == 0 {
		b.t.Fatalf("%s has no command %q for %s %q", b.path, commandID, aggregate, id)
	}
	last := results[len(results)-1]
	if last.Replayed == nil || last.Status == replay.ReplayFailed {
		b.t.Fatalf("%s: cannot decide it again:%s", b.path, describeReplay(last))
	}
	answer := Replayed{Outcome: client.Outcome(last.Replayed.Outcome)}
	if last.Replayed.Outcome == journal.Retry {
		answer.Outcome = client.Pending
	}
	if f := last.Replayed.Error; f != nil {
		answer.Err = (&engine.Failure{Code: f.Code, Class: f.Class, Stage: f.Stage, Message: f.Message}).Err()
	}
	for _, e := range last.Replayed.Events {
		_, value, err := b.registry.DecodeEvent(e.Record())
		if err != nil {
			b.t.Fatalf("%s: %v", b.path, err)
		}
		answer.Events = append(answer.Events, value)
	}
	return answer
}

func (b *Bundle) run(selection replay.Selection, limit int) *replay.Report {
	b.t.Helper()
	replayer, err := replay.New(b.registry, "this test", b.options)
	if err != nil {
		b.t.Fatalf("replay: %v", err)
	}
	report, err := replayer.Collect(context.Background(), b.source, selection, limit)
	if err != nil {
		b.t.Fatalf("%s: %v", b.path, err)
	}
	return report
}

func describeReplay(r *replay.Result) string {
	var text strings.Builder
	fmt.Fprintf(&text, "\n%s: %s", r.Status, wire.Printable(r.Title(), maxShownBytes))
	for _, line := range r.Lines() {
		text.WriteString("\n    " + wire.Printable(line, maxShownBytes))
	}
	return text.String()
}
