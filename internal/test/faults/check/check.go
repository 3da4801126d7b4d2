// Package check compares the ledger commands that were sent with what PostgreSQL
// and NATS hold afterwards. It imports nothing from Settle and spells out every
// name itself, so that a mistake in Settle cannot hide itself here.
package check

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// A Kind is a way in which a guarantee can be broken.
type Kind string

// The kinds of finding.
const (
	Lost         Kind = "lost"
	Repeated     Kind = "repeated"
	Reordered    Kind = "out of order"
	DeadLettered Kind = "healthy but dead-lettered"
	Charged      Kind = "charged an attempt for a fault"
	Wrong        Kind = "wrong in content"
)

// Kinds lists every Kind.
func Kinds() []Kind { return []Kind{Lost, Repeated, Reordered, DeadLettered, Charged, Wrong} }

// A Place is where a finding was made.
type Place string

// The places.
const (
	Journal          Place = "journal"
	Events           Place = "events table"
	Balances         Place = "balances"
	DeadLetters      Place = "dead letters table"
	CommandStream    Place = "command stream"
	EventStream      Place = "event stream"
	DeadLetterStream Place = "dead-letter stream"
)

// A Finding is one breach of a guarantee.
type Finding struct {
	Kind   Kind
	Place  Place
	Detail string
}

func (f Finding) String() string { return fmt.Sprintf("%s, in the %s: %s", f.Kind, f.Place, f.Detail) }

type checker struct {
	*Evidence
	sent     map[string]*Command
	findings []Finding
}

// Check returns every breach that the evidence shows. It takes each command that
// is not doomed to be one that applies if all are decided in order.
func (e *Evidence) Check() []Finding {
	c := checker{Evidence: e, sent: make(map[string]*Command, len(e.Sent))}
	for i := range e.Sent {
		c.sent[e.Sent[i].ID] = &e.Sent[i]
	}
	c.journal()
	c.effects()
	c.balances()
	c.publishedEvents()
	c.deadLetters(DeadLetters, e.DeadLetters)
	c.deadLetters(DeadLetterStream, e.PublishedDeadLetters)
	if e.Unacked > 0 {
		c.found(Wrong, CommandStream, "%d messages were never acked", e.Unacked)
	}
	return c.findings
}

func (c *checker) found(kind Kind, place Place, format string, args ...any) {
	c.findings = append(c.findings, Finding{kind, place, fmt.Sprintf(format, args...)})
}

func (c *Command) String() string {
	return fmt.Sprintf("%s (%s to %s, sequence %d)", c.ID, c.Name, c.Account, c.Sequence)
}

// journal wants one verdict for each command, in the order stored.
func (c *checker) journal() {
	decided := make(map[*Command]bool, len(c.Sent))
	latest := map[string]*Command{}
	for _, d := range c.Journal {
		command := c.sent[d.CommandID]
		switch {
		case command == nil || command.Account != d.Account || command.Body != d.Body:
			c.found(Wrong, Journal, "%+v was never sent", d)
			continue
		case d.Outcome == "retry":
			c.found(Charged, Journal, "%s", command)
			continue
		case decided[command]:
			c.found(Repeated, Journal, "%s has a second verdict, %s", command, d.Outcome)
			continue
		case command.Doomed == (d.Outcome == "applied"):
			c.found(Wrong, Journal, "%s has the verdict %s", command, d.Outcome)
		}
		if before := latest[d.Account]; before != nil && before.Sequence > command.Sequence {
			c.found(Reordered, Journal, "%s was decided after %s", command, before)
		}
		decided[command], latest[d.Account] = true, command
	}
	for i := range c.Sent {
		if !decided[&c.Sent[i]] {
			c.found(Lost, Journal, "%s has no verdict", &c.Sent[i])
		}
	}
}

// An effect is an event that a command must cause.
type effect struct {
	command            *Command
	account, eventType string
}

func (c *Command) effects() []effect {
	switch {
	case c.Doomed:
		return nil
	case c.Name == "open":
		return []effect{{c, c.Account, "opened"}}
	case c.Name == "deposit":
		return []effect{{c, c.Account, "deposited"}}
	case c.Name == "withdraw":
		return []effect{{c, c.Account, "withdrawn"}}
	default:
		return []effect{{c, c.Account, "withdrawn"}, {c, c.To, "deposited"}}
	}
}

// effects wants each command's events once. In any history, those that come from
// one account's commands must be in the order of these commands.
func (c *checker) effects() {
	type route struct{ from, to string }
	seen := make(map[effect]bool, len(c.Events))
	latest := map[route]*Command{}
	for _, e := range c.Events {
		command := c.sent[e.CommandID]
		got := effect{command, e.Account, e.Type}
		if command == nil || !slices.Contains(command.effects(), got) {
			c.found(Wrong, Events, "no command called for %+v", e)
			continue
		}
		if seen[got] {
			c.found(Repeated, Events, "%s took effect again at version %d of %s", command, e.Version, e.Account)
			continue
		}
		r := route{command.Account, e.Account}
		if before := latest[r]; before != nil && before.Sequence > command.Sequence {
			c.found(Reordered, Events, "%s follows %s at version %d of %s", command, before, e.Version, e.Account)
		}
		seen[got], latest[r] = true, command
	}
	for i := range c.Sent {
		for _, want := range c.Sent[i].effects() {
			if !seen[want] {
				c.found(Lost, Events, "%s left no %s event in %s", want.command, want.eventType, want.account)
			}
		}
	}
}

func signed(eventType string, amount int64) int64 {
	if eventType == "withdrawn" {
		return -amount
	}
	return amount
}

// balances wants each event to follow from the one before, which shows a decision
// on stale state, and each history to end where the commands add up to.
func (c *checker) balances() {
	balance, version := map[string]int64{}, map[string]int64{}
	for _, e := range c.Events {
		var data struct{ Amount, Balance int64 }
		err := json.Unmarshal([]byte(e.Data), &data)
		command := c.sent[e.CommandID]
		if err != nil || e.Version != version[e.Account]+1 || command != nil && data.Amount != command.Amount ||
			data.Balance < 0 || data.Balance != balance[e.Account]+signed(e.Type, data.Amount) {
			c.found(Wrong, Balances, "%+v does not follow from version %d with balance %d", e, version[e.Account], balance[e.Account])
		}
		balance[e.Account], version[e.Account] = data.Balance, e.Version
	}
	want := map[string]int64{}
	for i := range c.Sent {
		for _, e := range c.Sent[i].effects() {
			want[e.account] += signed(e.eventType, e.command.Amount)
		}
	}
	for _, account := range slices.Sorted(maps.Keys(want)) {
		if balance[account] != want[account] {
			c.found(Wrong, Balances, "%s ends with %d, and its commands add up to %d", account, balance[account], want[account])
		}
		if c.Heads[account] != version[account] {
			c.found(Wrong, Events, "%s ends at version %d, and its head says %d", account, version[account], c.Heads[account])
		}
	}
}

// publishedEvents wants each committed event once, unchanged, in version order.
func (c *checker) publishedEvents() {
	published := make(map[Event]bool, len(c.Events))
	for _, e := range c.Events {
		published[e] = false
	}
	latest := map[string]int64{}
	for _, e := range c.PublishedEvents {
		switch again, committed := published[e]; {
		case !committed:
			c.found(Wrong, EventStream, "%+v was never committed", e)
			continue
		case again:
			c.found(Repeated, EventStream, "version %d of %s", e.Version, e.Account)
			continue
		case e.Version < latest[e.Account]:
			c.found(Reordered, EventStream, "version %d of %s follows version %d", e.Version, e.Account, latest[e.Account])
		}
		published[e], latest[e.Account] = true, e.Version
	}
	for _, e := range c.Events {
		if !published[e] {
			c.found(Lost, EventStream, "version %d of %s", e.Version, e.Account)
		}
	}
}

// deadLetters wants one for each doomed command, with its exact body, and no other.
func (c *checker) deadLetters(place Place, letters []DeadLetter) {
	seen := map[string]bool{}
	for _, l := range letters {
		switch command := c.sent[l.CommandID]; {
		case command != nil && !command.Doomed:
			c.found(DeadLettered, place, "%s: %s: %s", command, l.Code, l.Message)
		case seen[l.CommandID]:
			c.found(Repeated, place, "%+v", l)
		case command == nil || l.Code != "rejected" || l.Body != command.Body:
			c.found(Wrong, place, "%+v is not an overdraft that was sent", l)
		}
		seen[l.CommandID] = true
	}
	for i := range c.Sent {
		if c.Sent[i].Doomed && !seen[c.Sent[i].ID] {
			c.found(Lost, place, "the overdraft %s", &c.Sent[i])
		}
	}
}
