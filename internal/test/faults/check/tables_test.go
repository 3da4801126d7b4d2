package check

import (
	"fmt"
	"slices"
	"testing"
)

// soundNames returns a run in which Bob is refused x while Ann holds it, and gets
// it once she has moved on.
func soundNames() *Evidence {
	var s script
	claim := func(id, user, name, previous string) {
		s.send(Command{ID: id, Stream: "user/" + user, Name: "claim", Claim: name}, "applied")
		s.commit("user/"+user, "claimed", id, fmt.Sprintf(`{"Name":%q,"Previous":%q}`, name, previous))
	}
	claim("ann-x", "ann", "x", "")
	s.send(Command{ID: "too-soon", Stream: "user/bob", Name: "claim", Claim: "x"}, "dead_lettered")
	claim("ann-y", "ann", "y", "x")
	claim("bob-x", "bob", "x", "")
	s.send(Command{ID: "visit", Stream: "user/bob", Name: "visit"}, "applied")
	s.commit("user/bob", "visited", "visit", `{"Name":"x"}`)

	s.DeadLetters = []DeadLetter{{CommandID: "too-soon", Code: "storage"}}
	s.PublishedDeadLetters = slices.Clone(s.DeadLetters)
	s.Samples = []Sample{{ // under the release "column", whose async model is an event behind
		Heads:   map[string]int64{"user/ann": 2},
		Names:   map[string]Row{"ann": {Holder: "ann", Name: "y", Claims: 2}},
		Holders: map[string]Row{"x": {Name: "x", Holder: "ann", Trail: " ann", Turns: 1, Claims: 1}},
	}}
	s.Release, s.Final = "event", Sample{
		Names: map[string]Row{"ann": {Holder: "ann", Name: "y"}, "bob": {Holder: "bob", Name: "x", Visits: 1}},
		Holders: map[string]Row{
			"x": {Name: "x", Holder: "bob", Trail: " ann ann bob", Turns: 2, Visits: 1},
			"y": {Name: "y", Holder: "ann", Trail: " ann", Turns: 1},
		},
	}
	return &s.Evidence
}

func TestBreachesInTheReadModelsAreFound(t *testing.T) {
	refuseAt := func(sent int) func(*Evidence) {
		return func(e *Evidence) {
			e.command("too-soon").SentAt, e.command("too-soon").AnsweredAt = second(sent), second(sent+1)
		}
	}
	wantFound(t, soundNames, map[string]breach{
		"taken before it was given up": {Duplicate, Claims, func(e *Evidence) { slices.Reverse(e.PublishedEvents[1:3]) }},
		"refused before it was taken":  {Refused, Claims, refuseAt(1)},
		"refused after it was free":    {Refused, Claims, refuseAt(35)},
		"refused to its own holder":    {Refused, Claims, refuseAt(45)},
		"refused though never held":    {Refused, Claims, func(e *Evidence) { e.command("too-soon").Claim = "z" }},
		"claim on stale state":         {Wrong, Claims, func(e *Evidence) { e.PublishedEvents[1].Data = `{"Name":"y"}` }},
		"refusal with no letter":       {Lost, DeadLetters, func(e *Evidence) { e.DeadLetters = nil }},
		"refusal with an event":        {Wrong, Events, func(e *Evidence) { e.Events[2].CommandID = "too-soon" }},

		"inline row missing":       {Wrong, NamesTable, func(e *Evidence) { delete(e.Final.Names, "bob") }},
		"inline row from nowhere":  {Wrong, NamesTable, func(e *Evidence) { e.Final.Names["cy"] = Row{} }},
		"inline of an old release": {Wrong, NamesTable, func(e *Evidence) { e.Release = "first" }},
		"inline behind for a time": {Wrong, NamesTable, func(e *Evidence) { e.Samples[0].Heads["user/bob"] = 1 }},
		"inline not swapped":       {Wrong, NamesTable, func(e *Evidence) { e.Samples[0].Release = "async-column" }},

		"async not swapped":       {Wrong, HoldersTable, func(e *Evidence) { e.Samples[0].Release = "first" }},
		"async of an old release": {Wrong, HoldersTable, func(e *Evidence) { e.Release = "first" }},
		"async out of order": {Wrong, HoldersTable, func(e *Evidence) {
			e.Final.Holders["x"] = Row{Name: "x", Holder: "bob", Trail: " ann bob ann", Turns: 2, Visits: 1}
		}},
		"async skipped an event for a time": {Wrong, HoldersTable, func(e *Evidence) {
			e.Samples[0].Holders = map[string]Row{"x": {Name: "x", Holder: "bob", Trail: " bob", Turns: 1}}
		}},
		"async dead letter": {DeadLettered, DeadLetters, func(e *Evidence) { e.DeadLetters = append(e.DeadLetters, DeadLetter{CommandID: "e1"}) }},
	})
}
