package cli

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/settle/settle/internal/admin/replay"
)

// exampleLines limits what the summary shows of one example.
const exampleLines = 8

// replayAdvice is the next step for the reasons that have one.
var replayAdvice = map[replay.CauseKind]string{
	replay.LookupNotRecorded: "With --allow-fetch, today's answer is used.",
	replay.HandlerStuck:      "--handler-timeout sets how long a handler may take.",
}

func printReplayResult(env *Env, r *replay.Result) error {
	if env.JSON {
		return env.PrintJSON(r)
	}
	env.Printf("%s: %s\n", r.Status, r.Title())
	if v := r.Replayed; v != nil {
		env.Printf("    replayed in %s: %s\n", r.Duration.Round(time.Microsecond), v)
		if v.Error != nil {
			env.Printf("    %s\n", v.Error.Message)
		}
		for _, e := range v.Events {
			env.Printf("    event %s on %s: %s\n", e.Type, e.Stream, e.Data)
		}
		for _, m := range v.Messages {
			env.Printf("    %s  %s\n", m.Describe(), m.Body)
		}
	}
	for _, line := range r.Lines() {
		env.Printf("    %s\n", line)
	}
	return nil
}

func printReplaySummary(env *Env, s *replay.Summary, afterList bool) error {
	for _, name := range slices.Sorted(maps.Keys(s.Refreshed)) {
		if s.Refreshed[name] == 0 {
			env.Notef("No selected decision made a lookup named %s, so --refresh did nothing.\n", name)
		}
	}
	if env.JSON {
		return env.PrintJSON(s)
	}
	if afterList {
		env.Printf("\n")
	}
	for _, g := range s.Groups {
		printReplayGroup(env, g, !afterList)
	}
	if s.Ungrouped > 0 {
		env.Printf("%d more are in no group; --list findings prints them all.\n\n", s.Ungrouped)
	}
	table := env.Table()
	table.Row("total", s.Total)
	table.Row(replay.ExactMatch, s.ExactMatch)
	table.Row(replay.MatchWithinTolerance, s.MatchWithinTolerance)
	table.Row(replay.Mismatch, s.Mismatch)
	table.Row(replay.NoComparison, s.NoComparison)
	for _, reason := range slices.Sorted(maps.Keys(s.NotCompared)) {
		table.Row("  "+reason, s.NotCompared[reason])
	}
	table.Row(replay.ReplayFailed, s.ReplayFailed)
	if err := table.Flush(); err != nil {
		return err
	}
	env.Notef("Replayed by build %s in %s.\n", s.Build, s.Duration.Round(time.Millisecond))
	return nil
}

func printReplayGroup(env *Env, g *replay.Group, examples bool) {
	env.Printf("%d %s: %s %s, cause: %s\n", g.Count, g.Status, g.Aggregate, g.Command, g.Cause)
	changes := slices.SortedFunc(maps.Keys(g.Changes), func(a, b string) int {
		return cmp.Or(cmp.Compare(g.Changes[b], g.Changes[a]), cmp.Compare(a, b))
	})
	for _, change := range changes {
		env.Printf("  %s in %d\n", change, g.Changes[change])
	}
	for _, c := range g.Examples[0].Causes {
		if advice := replayAdvice[c.Kind]; advice != "" {
			env.Printf("  %s\n", advice)
		}
	}
	for _, r := range g.Examples {
		if !examples {
			break
		}
		env.Printf("  example: %s\n", r.Title())
		lines := r.Lines()
		if cut := len(lines) - len(r.Causes); cut > exampleLines {
			lines = slices.Replace(lines, exampleLines, cut, "and more; --command-id shows it all")
		}
		for _, line := range lines {
			env.Printf("    %s\n", line)
		}
	}
	env.Printf("\n")
}
