package check

import "strings"

// journal wants one verdict for each command, in the order stored. A pass has a
// second one, from its redrive.
func (c *checker) journal() {
	var redrives, owed []Decision
	decided := make(map[*Command]bool, len(c.Sent))
	latest := map[string]*Command{}
	for _, d := range c.Journal {
		command := c.sent[d.CommandID]
		switch {
		case d.Body == StrayBody && d.Outcome != "applied":
			continue
		case d.Body == StrayBody:
			c.found(Wrong, Journal, "the stray %+v applied", d)
			continue
		case d.Outcome == "retry":
			c.found(Charged, Journal, "%+v", d)
			continue
		case is("tally", d.Stream) || is("reporter-on-job", d.Stream):
			owed = append(owed, d)
			continue
		case command == nil || command.Stream != d.Stream || command.Body != d.Body:
			c.found(Wrong, Journal, "%+v was never sent", d)
			continue
		case decided[command] && command.Name == "pass":
			redrives = append(redrives, d)
			continue
		case decided[command]:
			c.found(Repeated, Journal, "%s has a second verdict, %s", command, d.Outcome)
			continue
		case command.Name == "claim":
			c.refused[command] = d.Outcome != "applied"
		case (command.Doomed || command.Name == "pass") == (d.Outcome == "applied"):
			c.found(Wrong, Journal, "%s has the verdict %s", command, d.Outcome)
		}
		if before := latest[d.Stream]; command.overtaken(before) {
			c.found(Reordered, Journal, "%s was decided after %s", command, before)
		}
		decided[command], latest[d.Stream] = true, command
	}
	for i := range c.Sent {
		if !decided[&c.Sent[i]] {
			c.found(Lost, Journal, "%s has no verdict", &c.Sent[i])
		}
	}
	c.redrives(redrives)
	c.owedVerdicts(owed)
}

// redrives wants the redrive of each pass to apply once, in the order of its gate.
func (c *checker) redrives(verdicts []Decision) {
	done := c.newOrder(Redrives)
	for _, d := range verdicts {
		if d.Outcome != "applied" {
			c.found(Wrong, Redrives, "%+v", d)
		}
		done.add(c.sent[d.CommandID])
	}
	done.wantAll("pass")
}

// owedVerdicts wants the commands that Settle sent by itself to apply, once each.
func (c *checker) owedVerdicts(verdicts []Decision) {
	seen := map[[2]string]bool{}
	for _, d := range verdicts {
		key := [2]string{d.Stream, d.CommandID}
		switch {
		case seen[key]:
			c.found(Repeated, Journal, "%+v is a second verdict", d)
		case d.Outcome != "applied":
			c.found(Wrong, Journal, "%+v did not apply", d)
		}
		seen[key] = true
	}
}

// letterCode returns the code of the dead letter that a command must leave in a
// place, or "" if it must leave none.
func (c *checker) letterCode(place Place, command *Command) string {
	switch {
	case command.Doomed:
		return "rejected"
	case c.refused[command]:
		return "storage"
	case command.Name == "pass" && place == DeadLetters: // the stream keeps no resolved letter
		return "unauthorized"
	}
	return ""
}

// deadLetters wants one for each command that must fail, with its exact body, and
// no other. A stray command may leave one.
func (c *checker) deadLetters(place Place, letters []DeadLetter) {
	seen := map[string]bool{}
	for _, l := range letters {
		switch command := c.sent[l.CommandID]; {
		case seen[l.CommandID]:
			c.found(Repeated, place, "%+v", l)
		case strings.HasPrefix(l.CommandID, Stray):
		case command == nil || c.letterCode(place, command) == "":
			c.found(DeadLettered, place, "%+v", l)
		case l.Code != c.letterCode(place, command) || l.Body != command.Body || l.Resolved != (command.Name == "pass"):
			c.found(Wrong, place, "%+v is not what %s leaves", l, command)
		}
		seen[l.CommandID] = true
	}
	for i := range c.Sent {
		if command := &c.Sent[i]; c.letterCode(place, command) != "" && !seen[command.ID] {
			c.found(Lost, place, "the letter of %s", command)
		}
	}
}
