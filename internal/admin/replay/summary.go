package replay

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// Limits on a summary, whatever the size of the run.
const (
	maxGroups   = 200
	maxExamples = 3
	maxChanges  = 20
)

// Totals count decisions by status.
type Totals struct {
	Total                int `json:"total"`
	ExactMatch           int `json:"exact_match"`
	MatchWithinTolerance int `json:"match_within_tolerance"`
	Mismatch             int `json:"mismatch"`
	NoComparison         int `json:"no_comparison"`
	ReplayFailed         int `json:"replay_failed"`
}

// OK reports whether nothing mismatched and nothing failed.
func (t Totals) OK() bool { return t.Mismatch+t.ReplayFailed == 0 }

// A Summary holds the totals and the findings of a run.
type Summary struct {
	Totals
	Build    string        `json:"build"` // that replayed
	Duration time.Duration `json:"duration_ns"`

	// Groups hold the mismatches and failures, the largest first. Ungrouped
	// counts those past the limit on groups.
	Groups    []*Group `json:"groups"`
	Ungrouped int      `json:"ungrouped,omitempty"`

	// NotCompared counts no_comparison by reason.
	NotCompared map[CauseKind]int `json:"not_compared,omitempty"`

	// Refreshed counts how often each lookup of [Options.Refresh] was made again.
	Refreshed map[string]int `json:"refreshed,omitempty"`

	groups map[groupKey]*Group
}

// A Group is the results that share a status, a command and their causes.
type Group struct {
	Status    Status `json:"status"`
	Aggregate string `json:"aggregate"`
	Command   string `json:"command"`
	Cause     string `json:"cause"`
	Count     int    `json:"count"`

	// Changes counts the results by what differs in them: a field's path, an
	// outcome, or an event or message added (+) or removed (-).
	Changes  map[string]int `json:"changes,omitempty"`
	Examples []*Result      `json:"examples"`
}

type groupKey struct {
	status                    Status
	aggregate, command, cause string
}

func newSummary(build string, refresh []string) *Summary {
	s := &Summary{
		Build: build, Groups: []*Group{}, NotCompared: map[CauseKind]int{}, Refreshed: map[string]int{}, groups: map[groupKey]*Group{},
	}
	for _, name := range refresh {
		s.Refreshed[name] = 0
	}
	return s
}

func (s *Summary) add(r *Result) {
	s.Total++
	for _, name := range r.refreshed {
		s.Refreshed[name]++
	}
	switch r.Status {
	case ExactMatch:
		s.ExactMatch++
	case MatchWithinTolerance:
		s.MatchWithinTolerance++
	case NoComparison:
		s.NoComparison++
		s.NotCompared[r.Causes[0].Kind]++
	case Mismatch:
		s.Mismatch++
		s.group(r)
	case ReplayFailed:
		s.ReplayFailed++
		s.group(r)
	}
}

func (s *Summary) group(r *Result) {
	var causes []string
	for _, c := range r.Causes {
		if !slices.Contains(causes, c.String()) {
			causes = append(causes, c.String())
		}
	}
	key := groupKey{r.Status, r.Aggregate, r.Command, strings.Join(causes, ", ")}
	g := s.groups[key]
	if g == nil {
		if len(s.Groups) == maxGroups {
			s.Ungrouped++
			return
		}
		g = &Group{Status: key.status, Aggregate: key.aggregate, Command: key.command, Cause: key.cause, Changes: map[string]int{}}
		s.groups[key], s.Groups = g, append(s.Groups, g)
	}
	g.Count++
	novel := false
	for _, change := range changes(r.Delta) {
		if seen := g.Changes[change]; seen > 0 || len(g.Changes) < maxChanges {
			g.Changes[change], novel = seen+1, novel || seen == 0
		}
	}
	// A result that shows something new is a better example than a repeat.
	switch {
	case len(g.Examples) < maxExamples:
		g.Examples = append(g.Examples, r)
	case novel:
		g.Examples[maxExamples-1] = r
	}
}

func changes(d *Delta) []string {
	if d == nil {
		return nil
	}
	if d.Outcome != nil { // every other difference follows from the outcome
		return []string{d.Outcome.Original + " -> " + d.Outcome.Replayed}
	}
	var names []string
	for _, e := range d.EventsAdded {
		names = append(names, "+"+path{rootEvents, e.Type}.String())
	}
	for _, e := range d.EventsRemoved {
		names = append(names, "-"+path{rootEvents, e.Type}.String())
	}
	for _, m := range d.MessagesAdded {
		names = append(names, "+"+path{rootMessages, m.Name()}.String())
	}
	for _, m := range d.MessagesRemoved {
		names = append(names, "-"+path{rootMessages, m.Name()}.String())
	}
	if d.Reordered {
		names = append(names, "order")
	}
	for _, f := range d.Fields {
		if !f.Tolerated {
			names = append(names, f.Path)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *Summary) finish(took time.Duration) {
	s.Duration = took
	slices.SortStableFunc(s.Groups, func(a, b *Group) int { return cmp.Compare(b.Count, a.Count) })
}
