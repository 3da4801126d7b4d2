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
	for _, k := range kinds {
		var count, atWork int
		var takeover, caughtUp, undisturbed []time.Duration
		for _, f := range faults {
			if f.kind != k || f.at.IsZero() {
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
		fmt.Fprintf(table, "%s\t%d\t%d\t%s\t%s\t%s\n", k.name, count, atWork, spread(takeover), spread(caughtUp), spread(undisturbed))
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

func reportFindings(out io.Writer, w *workload, e *check.Evidence, findings []check.Finding) {
	var transfers, overdrafts int
	for _, c := range e.Sent {
		switch {
		case c.Doomed:
			overdrafts++
		case c.Name == "transfer":
			transfers++
		}
	}
	fmt.Fprintf(out, "\nsent: %d commands to %d accounts, with %d transfers and %d overdrafts; %d resent, %d retries for want of a confirmation\n",
		len(e.Sent), w.accounts, transfers, overdrafts, w.resent.Load(), w.retried.Load())
	fmt.Fprintf(out, "stored: %d decisions, %d events, %d dead letters\n", len(e.Journal), len(e.Events), len(e.DeadLetters))
	fmt.Fprintf(out, "published: %d events, %d dead letters\n", len(e.PublishedEvents), len(e.PublishedDeadLetters))
	for _, k := range check.Kinds() {
		found := slices.DeleteFunc(slices.Clone(findings), func(f check.Finding) bool { return f.Kind != k })
		fmt.Fprintf(out, "%s: %d\n", k, len(found))
		for _, f := range found[:min(len(found), examplesPerKind)] {
			fmt.Fprintf(out, "    %s: %s\n", f.Place, f.Detail)
		}
	}
}
