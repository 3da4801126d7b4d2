//go:build unix

package faults

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/settle/settle/internal/test/faults/check"
)

// reportFaults counts each kind, and gives the times of recovery. Another fault
// can prolong a recovery, so those that met none are also given apart.
func reportFaults(out io.Writer, faults []*fault) {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "\nfault\tcount\tmet work\tnew owner\tcaught up\tcaught up, undisturbed")
	for _, k := range possibleKinds() {
		var count, atWork int
		var takeover, caughtUp, undisturbed []time.Duration
		for _, f := range faults {
			if f.name != k.name || f.at.IsZero() {
				continue
			}
			count++
			if f.atWork {
				atWork++
			}
			if f.caughtUp == 0 {
				continue
			}
			takeover, caughtUp = append(takeover, f.takeover), append(caughtUp, f.caughtUp)
			if !slices.ContainsFunc(faults, f.disturbedBy) {
				undisturbed = append(undisturbed, f.caughtUp)
			}
		}
		if count > 0 {
			fmt.Fprintf(table, "%s\t%d\t%d\t%s\t%s\t%s\n", k.name, count, atWork, spread(takeover), spread(caughtUp), spread(undisturbed))
		}
	}
	fmt.Fprintln(table, "Times are from the signal: median / longest (samples).")
}

// disturbedBy reports whether the other fault struck a server, or a program of
// the same role, while f's successors were catching up.
func (f *fault) disturbedBy(other *fault) bool {
	return other != f && (other.role == "" || other.role == f.role) &&
		other.at.Before(f.at.Add(f.caughtUp)) && other.mended.After(f.at)
}

func spread(times []time.Duration) string {
	if len(times) == 0 {
		return "-"
	}
	slices.Sort(times)
	return fmt.Sprintf("%.1f / %.1f s (%d)", times[len(times)/2].Seconds(), times[len(times)-1].Seconds(), len(times))
}

const examplesPerKind = 10

// reportWork says how much there was to check.
func reportWork(out io.Writer, r *rig, e *check.Evidence) {
	sent, events, letters := map[string]int{}, map[string]int{}, map[string]int{}
	for _, c := range e.Sent {
		sent[c.Name]++
	}
	for _, event := range e.Events {
		events[event.Type]++
	}
	for _, l := range e.DeadLetters {
		letters[l.Code]++
	}
	var handedOn int64
	for _, row := range e.Final.Holders {
		handedOn += max(row.Turns-1, 0)
	}
	p, timers := r.producer, events["noted"]-2*sent["step"]
	fmt.Fprintf(out, "\nsent: %d commands, with %d transfers and %d overdrafts\n", len(e.Sent), sent["transfer"], letters["rejected"])
	fmt.Fprintf(out, "sent again: %d on purpose, %d for want of a confirmation, %d for want of a verdict after a loss\n",
		p.repeated.Load(), p.retried.Load(), p.recovered.Load())
	fmt.Fprintf(out, "names: %d claims, %d refused, %d of a name that was held before; %d samples of the tables\n",
		sent["claim"], sent["claim"]-events["claimed"], handedOn, len(e.Samples))
	fmt.Fprintf(out, "sagas: %d steps, each with a follow-up and a reaction; %d timers fired; %d redrives\n", sent["step"], timers, events["passed"])
	fmt.Fprintf(out, "stored: %d decisions, %d events, %d dead letters\n", len(e.Journal), len(e.Events), len(e.DeadLetters))
	fmt.Fprintf(out, "published: %d events, %d dead letters\n", len(e.PublishedEvents), len(e.PublishedDeadLetters))
}

// reportDamage says what the rollouts, the losses and the strays came to.
func reportDamage(out io.Writer, r *rig, faults []*fault) {
	samples := slices.SortedFunc(slices.Values(r.samples), func(a, b check.Sample) int { return a.At.Compare(b.At) })
	var names, holders []uint32
	for _, s := range samples {
		names, holders = append(names, s.NamesID), append(holders, s.HoldersID)
	}
	swaps := func(tables []uint32) int { return max(len(slices.Compact(tables))-1, 0) }
	fmt.Fprintf(out, "swapped, at least: the inline table %d times, the async table %d times\n", swaps(names), swaps(holders))
	var events, owed int64
	for _, f := range faults {
		events, owed = events+f.lostEvents, owed+f.lostOwed
	}
	fmt.Fprintf(out, "lost by NATS, at least: %d events, %d undecided commands that commits owed\n", events, owed)
	fmt.Fprintf(out, "strays: %d to the event stream, and as many to the reaction and to the async model\n", r.strays.Load())
}

func reportFindings(out io.Writer, findings []check.Finding) {
	for _, k := range check.Kinds() {
		found := slices.DeleteFunc(slices.Clone(findings), func(f check.Finding) bool { return f.Kind != k })
		fmt.Fprintf(out, "%s: %d\n", k, len(found))
		for _, f := range found[:min(len(found), examplesPerKind)] {
			fmt.Fprintf(out, "    %s: %s\n", f.Place, f.Detail)
		}
	}
}
