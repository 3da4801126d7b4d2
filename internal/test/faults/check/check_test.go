package check

import (
	"slices"
	"testing"
)

// sound returns the evidence of a run that kept every guarantee.
func sound() *Evidence {
	events := []Event{
		{"account/a", 1, "e1", "opened", "open-a", `{"owner":"a"}`},
		{"account/a", 2, "e2", "deposited", "ten", `{"amount":10,"balance":10}`},
		{"account/a", 3, "e3", "deposited", "ten-more", `{"amount":10,"balance":20}`},
		{"account/a", 4, "e4", "withdrawn", "move", `{"amount":15,"balance":5}`},
		{"account/b", 1, "e5", "opened", "open-b", `{"owner":"b"}`},
		{"account/b", 2, "e6", "deposited", "move", `{"amount":15,"balance":15}`},
	}
	letters := []DeadLetter{{"too-much", "rejected", "insufficient funds", "6", false}}
	return &Evidence{
		Sent: []Command{
			{ID: "open-a", Stream: "account/a", Name: "open", Body: "1", Sequence: 1},
			{ID: "open-b", Stream: "account/b", Name: "open", Body: "2", Sequence: 2},
			{ID: "ten", Stream: "account/a", Name: "deposit", Amount: 10, Body: "3", Sequence: 3},
			{ID: "ten-more", Stream: "account/a", Name: "deposit", Amount: 10, Body: "4", Sequence: 4},
			{ID: "move", Stream: "account/a", Name: "transfer", To: "account/b", Amount: 15, Body: "5", Sequence: 5},
			{ID: "too-much", Stream: "account/b", Name: "withdraw", Amount: 99, Body: "6", Sequence: 6, Doomed: true},
		},
		Journal: []Decision{
			{"account/b", "open-b", "applied", "2"},
			{"account/a", "open-a", "applied", "1"},
			{"account/a", "ten", "applied", "3"},
			{"account/a", "ten-more", "applied", "4"},
			{"account/a", "move", "applied", "5"},
			{"account/b", "too-much", "rejected", "6"},
		},
		Events: events, PublishedEvents: slices.Clone(events), Heads: map[string]int64{"account/a": 4, "account/b": 2},
		Balances:    map[string]Balance{"a": {"USD", 5, false}, "b": {"USD", 15, false}},
		DeadLetters: letters, PublishedDeadLetters: slices.Clone(letters),
	}
}

// A breach is a change to sound evidence, and what the checker must find in it.
type breach struct {
	kind  Kind
	place Place
	plant func(e *Evidence)
}

// wantFound wants no finding in the sound evidence, and each breach found.
func wantFound(t *testing.T, sound func() *Evidence, breaches map[string]breach) {
	t.Helper()
	if findings := sound().Check(); len(findings) > 0 {
		t.Errorf("found %v in sound evidence", findings)
	}
	for name, b := range breaches {
		evidence := sound()
		b.plant(evidence)
		findings := evidence.Check()
		if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Kind == b.kind && f.Place == b.place }) {
			t.Errorf("%s: found %v, want %q in the %s", name, findings, b.kind, b.place)
		}
	}
}

func TestBreachesInTheLedgerAreFound(t *testing.T) {
	wantFound(t, sound, map[string]breach{
		"no verdict":        {Lost, Journal, func(e *Evidence) { e.Journal = slices.Delete(e.Journal, 2, 3) }},
		"two verdicts":      {Repeated, Journal, func(e *Evidence) { e.Journal = append(e.Journal, e.Journal[2]) }},
		"verdicts swapped":  {Reordered, Journal, func(e *Evidence) { slices.Reverse(e.Journal[2:4]) }},
		"a retry":           {Charged, Journal, func(e *Evidence) { e.Journal = append(e.Journal, Decision{"account/a", "ten", "retry", "3"}) }},
		"another body":      {Wrong, Journal, func(e *Evidence) { e.Journal[2].Body = "x" }},
		"overdraft applied": {Wrong, Journal, func(e *Evidence) { e.Journal[5].Outcome = "applied" }},
		"deposit rejected":  {Wrong, Journal, func(e *Evidence) { e.Journal[2].Outcome = "rejected" }},

		"half a transfer": {Lost, Events, func(e *Evidence) { e.Events = e.Events[:5] }},
		"applied twice": {Repeated, Events, func(e *Evidence) {
			e.Events = append(e.Events, Event{"account/b", 3, "e7", "deposited", "move", `{"amount":15,"balance":30}`})
		}},
		"swapped, with every balance right": {Reordered, Events, func(e *Evidence) {
			e.Events[1].CommandID, e.Events[2].CommandID = "ten-more", "ten"
		}},
		"event from nowhere": {Wrong, Events, func(e *Evidence) { e.Events[1].CommandID = "stranger" }},
		"head behind":        {Wrong, Events, func(e *Evidence) { e.Heads["account/a"] = 3 }},
		"stale state":        {Wrong, Balances, func(e *Evidence) { e.Events[2].Data = `{"amount":10,"balance":10}` }},
		"another amount":     {Wrong, Balances, func(e *Evidence) { e.Events[5].Data = `{"amount":16,"balance":16}` }},
		"gap in versions":    {Wrong, Events, func(e *Evidence) { e.Events[5].Version = 3 }},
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

		"row behind":  {Wrong, BalancesTable, func(e *Evidence) { e.Balances["a"] = Balance{"USD", 20, false} }},
		"row missing": {Wrong, BalancesTable, func(e *Evidence) { delete(e.Balances, "b") }},
	})
}
