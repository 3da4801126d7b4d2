package check

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func note(cause, via string) string { return fmt.Sprintf(`"Cause":%q,"Via":%q`, cause, via) }

// soundSagas returns a run with timers that are cancelled, replaced and left to
// fire, two redrives, and a stray command.
func soundSagas() *Evidence {
	var s script
	tell := func(cause, via string) {
		s.Journal = append(s.Journal, Decision{Stream: "tally/j", CommandID: cause + via, Outcome: "applied"})
		s.commit("tally/j", "noted", cause+via, fmt.Sprintf(`{%s,"At":%q}`, note(cause, via), second(100).Format(time.RFC3339)))
	}
	for _, c := range []Command{
		{ID: "cancelled", Timer: "a"},
		{ID: "cancel", Timer: "a", Cancel: true},
		{ID: "replaced", Timer: "b"},
		{ID: "one", Timer: "b"},
		{ID: "two", Timer: "c"},
	} {
		c.Stream, c.Name = "job/j", "step"
		s.send(c, "applied")
		s.commit(c.Stream, "stepped", c.ID, fmt.Sprintf(`{"Due":%q}`, second(10*len(s.Sent)+15).Format(time.RFC3339)))
		tell(c.ID, "follow-up")
		tell(c.ID, "reaction")
	}
	tell("one", "timer")
	tell("two", "timer")

	s.Journal = append(s.Journal, Decision{Stream: "reporter-on-job/j", CommandID: Stray + "-1", Outcome: "dead_lettered", Body: StrayBody})
	s.DeadLetters = []DeadLetter{{CommandID: Stray + "-1"}}
	passes := []string{"pass-1", "pass-2"}
	for _, id := range passes {
		s.send(Command{ID: id, Stream: "gate/g", Name: "pass"}, "dead_lettered")
		s.DeadLetters = append(s.DeadLetters, DeadLetter{CommandID: id, Code: "unauthorized", Resolved: true})
	}
	s.send(Command{ID: "unlock", Stream: "gate/g", Name: "unlock"}, "applied")
	s.commit("gate/g", "unlocked", "unlock", "{}")
	for _, id := range passes {
		s.Journal = append(s.Journal, Decision{Stream: "gate/g", CommandID: id, Outcome: "applied"})
		s.commit("gate/g", "passed", id, "{}")
	}
	return &s.Evidence
}

func TestBreachesInTheSagasAreFound(t *testing.T) {
	fire := func(cause string) func(*Evidence) {
		return func(e *Evidence) {
			fired := e.Events[e.event(note("one", "timer"))]
			fired.Data = strings.Replace(fired.Data, "one", cause, 1)
			e.Events = slices.Insert(e.Events, 0, fired)
		}
	}
	redrives := func(e *Evidence) []Decision { return e.Journal[len(e.Journal)-2:] }
	breaches := map[string]breach{
		"cancelled timer fired": {Wrong, Timers, fire("cancelled")},
		"replaced timer fired":  {Wrong, Timers, fire("replaced")},
		"timer never set":       {Wrong, Events, fire("cancel")},
		"timer fired early": {Wrong, Timers, func(e *Evidence) {
			e.Events[e.event(second(65).Format(time.RFC3339))].Data = `{"Due":"2000-01-01T00:00:00Z"}`
		}},
		"follow-up decided twice": {Repeated, Journal, func(e *Evidence) { e.Journal = append(e.Journal, e.Journal[1]) }},
		"stray applied":           {Wrong, Journal, func(e *Evidence) { e.Journal[1].Body = StrayBody }},
		"follow-up failed":        {Wrong, Journal, func(e *Evidence) { e.Journal[1].Outcome = "dead_lettered" }},
		"follow-up retried":       {Charged, Journal, func(e *Evidence) { e.Journal[1].Outcome = "retry" }},

		"redrive lost":         {Lost, Redrives, func(e *Evidence) { e.Journal = e.Journal[:len(e.Journal)-1] }},
		"redrive twice":        {Repeated, Redrives, func(e *Evidence) { e.Journal = append(e.Journal, redrives(e)[1]) }},
		"redrives swapped":     {Reordered, Redrives, func(e *Evidence) { slices.Reverse(redrives(e)) }},
		"redrive failed":       {Wrong, Redrives, func(e *Evidence) { redrives(e)[0].Outcome = "dead_lettered" }},
		"letter unresolved":    {Wrong, DeadLetters, func(e *Evidence) { e.DeadLetters[1].Resolved = false }},
		"resolved letter kept": {DeadLettered, DeadLetterStream, func(e *Evidence) { e.PublishedDeadLetters = e.DeadLetters[1:2] }},
	}
	for via, place := range map[string]Place{"follow-up": FollowUps, "reaction": Reactions, "timer": Timers} {
		one, two := soundSagas().event(note("one", via)), soundSagas().event(note("two", via))
		breaches[via+" lost"] = breach{Lost, place, func(e *Evidence) { e.Events = slices.Delete(e.Events, one, one+1) }}
		breaches[via+" twice"] = breach{Repeated, place, func(e *Evidence) { e.Events[two].Data = e.Events[one].Data }}
		breaches[via+"s swapped"] = breach{Reordered, place, func(e *Evidence) {
			e.Events[one].Data, e.Events[two].Data = e.Events[two].Data, e.Events[one].Data
		}}
	}
	wantFound(t, soundSagas, breaches)
}
