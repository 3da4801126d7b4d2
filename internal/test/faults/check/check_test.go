package check

import (
	"slices"
	"strings"
	"testing"
)

// sound returns the evidence of a run that kept every guarantee.
func sound() *Evidence {
	events := []Event{
		{"a", 1, "e1", "opened", "open-a", `{"owner":"a"}`},
		{"a", 2, "e2", "deposited", "ten", `{"amount":10,"balance":10}`},
		{"a", 3, "e3", "deposited", "ten-more", `{"amount":10,"balance":20}`},
		{"a", 4, "e4", "withdrawn", "move", `{"amount":15,"balance":5}`},
		{"b", 1, "e5", "opened", "open-b", `{"owner":"b"}`},
		{"b", 2, "e6", "deposited", "move", `{"amount":15,"balance":15}`},
	}
	letters := []DeadLetter{{"too-much", "rejected", "insufficient funds", "6"}}
	return &Evidence{
		Sent: []Command{
			{ID: "open-a", Account: "a", Name: "open", Body: "1", Sequence: 1},
			{ID: "open-b", Account: "b", Name: "open", Body: "2", Sequence: 2},
			{ID: "ten", Account: "a", Name: "deposit", Amount: 10, Body: "3", Sequence: 3},
			{ID: "ten-more", Account: "a", Name: "deposit", Amount: 10, Body: "4", Sequence: 4},
			{ID: "move", Account: "a", Name: "transfer", To: "b", Amount: 15, Body: "5", Sequence: 5},
			{ID: "too-much", Account: "b", Name: "withdraw", Amount: 99, Body: "6", Sequence: 6, Doomed: true},
		},
		Journal: []Decision{
			{"b", "open-b", "applied", "2"},
			{"a", "open-a", "applied", "1"},
			{"a", "ten", "applied", "3"},
			{"a", "ten-more", "applied", "4"},
			{"a", "move", "applied", "5"},
			{"b", "too-much", "rejected", "6"},
		},
		Events: events, PublishedEvents: slices.Clone(events), Heads: map[string]int64{"a": 4, "b": 2},
		DeadLetters: letters, PublishedDeadLetters: slices.Clone(letters),
	}
}

func TestSoundEvidencePasses(t *testing.T) {
	if findings := sound().Check(); len(findings) > 0 {
		t.Errorf("found %v", findings)
	}
}

func TestEachPlantedBreachIsFound(t *testing.T) {
	for name, c := range map[string]struct {
		kind  Kind
		place Place
		plant func(e *Evidence)
	}{
		"no verdict":        {Lost, Journal, func(e *Evidence) { e.Journal = slices.Delete(e.Journal, 2, 3) }},
		"two verdicts":      {Repeated, Journal, func(e *Evidence) { e.Journal = append(e.Journal, e.Journal[2]) }},
		"verdicts swapped":  {Reordered, Journal, func(e *Evidence) { slices.Reverse(e.Journal[2:4]) }},
		"a retry":           {Charged, Journal, func(e *Evidence) { e.Journal = append(e.Journal, Decision{"a", "ten", "retry", "3"}) }},
		"another body":      {Wrong, Journal, func(e *Evidence) { e.Journal[2].Body = "x" }},
		"overdraft applied": {Wrong, Journal, func(e *Evidence) { e.Journal[5].Outcome = "applied" }},
		"deposit rejected":  {Wrong, Journal, func(e *Evidence) { e.Journal[2].Outcome = "rejected" }},

		"half a transfer": {Lost, Events, func(e *Evidence) { e.Events = e.Events[:5] }},
		"applied twice": {Repeated, Events, func(e *Evidence) {
			e.Events = append(e.Events, Event{"b", 3, "e7", "deposited", "move", `{"amount":15,"balance":30}`})
		}},
		"swapped, with every balance right": {Reordered, Events, func(e *Evidence) {
			e.Events[1].CommandID, e.Events[2].CommandID = "ten-more", "ten"
		}},
		"event from nowhere": {Wrong, Events, func(e *Evidence) { e.Events[1].CommandID = "stranger" }},
		"head behind":        {Wrong, Events, func(e *Evidence) { e.Heads["a"] = 3 }},
		"stale state":        {Wrong, Balances, func(e *Evidence) { e.Events[2].Data = `{"amount":10,"balance":10}` }},
		"another amount":     {Wrong, Balances, func(e *Evidence) { e.Events[5].Data = `{"amount":16,"balance":16}` }},
		"gap in versions":    {Wrong, Balances, func(e *Evidence) { e.Events[5].Version = 3 }},
		"money gone":         {Wrong, Balances, func(e *Evidence) { e.Events = e.Events[:5] }},

		"not published":     {Lost, EventStream, func(e *Evidence) { e.PublishedEvents = e.PublishedEvents[1:] }},
		"published twice":   {Repeated, EventStream, func(e *Evidence) { e.PublishedEvents = append(e.PublishedEvents, e.Events[5]) }},
		"published swapped": {Reordered, EventStream, func(e *Evidence) { slices.Reverse(e.PublishedEvents[1:3]) }},
		"published altered": {Wrong, EventStream, func(e *Evidence) { e.PublishedEvents[1].Data = "{}" }},

		"healthy dead letter":  {DeadLettered, DeadLetters, func(e *Evidence) { e.DeadLetters[0].CommandID = "ten" }},
		"two dead letters":     {Repeated, DeadLetters, func(e *Evidence) { e.DeadLetters = append(e.DeadLetters, e.DeadLetters[0]) }},
		"dead letter altered":  {Wrong, DeadLetterStream, func(e *Evidence) { e.PublishedDeadLetters[0].Body = "x" }},
		"dead letter not sent": {Lost, DeadLetterStream, func(e *Evidence) { e.PublishedDeadLetters = nil }},
		"never acked":          {Wrong, CommandStream, func(e *Evidence) { e.Unacked = 1 }},
	} {
		t.Run(strings.ReplaceAll(name, ",", ""), func(t *testing.T) {
			evidence := sound()
			c.plant(evidence)
			findings := evidence.Check()
			if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Kind == c.kind && f.Place == c.place }) {
				t.Errorf("found %v, want %q in the %s", findings, c.kind, c.place)
			}
		})
	}
}
