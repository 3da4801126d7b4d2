package check

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// A release says what the read models of one build have beyond those of the first.
type release struct{ inlineClaims, asyncClaims, visits int64 } // what an event adds to each column

var releases = map[string]release{
	"first":        {},
	"column":       {inlineClaims: 1, asyncClaims: 1},
	"async-column": {asyncClaims: 1},
	"event":        {visits: 1},
}

// Releases lists the application's releases.
func Releases() []string { return slices.Sorted(maps.Keys(releases)) }

// Counts returns how much a claim and a visit add to the counts in the async model of a release.
func Counts(name string) (claim, visit int64) {
	return 1 + releases[name].asyncClaims, releases[name].visits
}

// A userEvent is a claim to a name, or a visit under a name.
type userEvent struct {
	Event
	name, previous string
}

// names folds the inline model from the events up to the heads.
func (r release) names(history []userEvent, heads map[string]int64) map[string]Row {
	table := map[string]Row{}
	for _, e := range history {
		if e.Version > heads[e.Stream] || e.Type == "visited" && r.visits == 0 {
			continue
		}
		row := table[idOf(e.Stream)]
		row.Holder = idOf(e.Stream)
		if e.Type == "claimed" {
			row.Name = e.name
			row.Claims += r.inlineClaims
		} else {
			row.Visits += r.visits
		}
		table[row.Holder] = row
	}
	return table
}

// addToHolders folds one more event into the async model.
func (r release) addToHolders(table map[string]Row, e userEvent) {
	if e.Type == "visited" && r.visits == 0 {
		return
	}
	user, row := idOf(e.Stream), table[e.name]
	row.Name = e.name
	if e.Type == "claimed" {
		row.Holder, row.Trail = user, row.Trail+" "+user
		row.Turns++
		row.Claims += r.asyncClaims
	} else {
		row.Visits += r.visits
	}
	table[e.name] = row
	if e.previous != "" && e.previous != e.name {
		left := table[e.previous]
		left.Holder, left.Trail = "", left.Trail+" "+user
		table[e.previous] = left
	}
}

// tables wants the users' read models to end as the last release folds the events.
func (c *checker) tables() {
	var history []userEvent
	for _, e := range c.PublishedEvents {
		if is("user", e.Stream) {
			data := decode[struct{ Name, Previous string }](c, e)
			history = append(history, userEvent{e, data.Name, data.Previous})
		}
	}
	last, holders := releases[c.Release], map[string]Row{}
	for _, e := range history {
		last.addToHolders(holders, e)
	}
	for _, difference := range differences(c.Final.Names, last.names(history, c.Heads)) {
		c.found(Wrong, NamesTable, "%s", difference)
	}
	for _, difference := range differences(c.Final.Holders, holders) {
		c.found(Wrong, HoldersTable, "%s", difference)
	}
	c.samples(history)
}

// samples checks the tables that later rebuilds replaced. In each sample, some
// release must account for the inline model from exactly the committed events, and
// some release for the async model from a beginning of the history.
func (c *checker) samples(history []userEvent) {
	namesFit, holdersFit := make([]bool, len(c.Samples)), make([]bool, len(c.Samples))
	byClaims := map[int64][]int{} // the samples whose async model has seen that many
	for i, s := range c.Samples {
		var claims int64
		for _, row := range s.Holders {
			claims += row.Turns
		}
		byClaims[claims], holdersFit[i] = append(byClaims[claims], i), len(s.Holders) == 0
	}
	for name, r := range releases {
		for i, s := range c.Samples {
			namesFit[i] = namesFit[i] || s.mayBeOf(name) && maps.Equal(s.Names, r.names(history, s.Heads))
		}
		var claims int64
		holders := map[string]Row{}
		for _, e := range history {
			r.addToHolders(holders, e)
			if e.Type == "claimed" {
				claims++
			}
			for _, i := range byClaims[claims] {
				holdersFit[i] = holdersFit[i] || c.Samples[i].mayBeOf(name) && maps.Equal(c.Samples[i].Holders, holders)
			}
		}
	}
	for i, s := range c.Samples {
		if !namesFit[i] {
			c.found(Wrong, NamesTable, "at %s it did not equal the committed events", s.At.Format(time.StampMilli))
		}
		if !holdersFit[i] {
			c.found(Wrong, HoldersTable, "at %s it equalled no beginning of the history", s.At.Format(time.StampMilli))
		}
	}
}

func (s Sample) mayBeOf(release string) bool { return s.Release == "" || s.Release == release }

// differences describes each row in which a table differs from the fold of its events.
func differences[R comparable](table, folded map[string]R) (found []string) {
	for _, key := range keys(table, folded) {
		got, present := table[key]
		want, wanted := folded[key]
		switch {
		case !present:
			found = append(found, fmt.Sprintf("row %q is missing, and the events give %+v", key, want))
		case !wanted || got != want:
			found = append(found, fmt.Sprintf("row %q is %+v, and the events give %+v", key, got, want))
		}
	}
	return found
}
