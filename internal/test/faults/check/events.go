package check

import (
	"encoding/json"
	"maps"
	"slices"
)

// An effect is an event that a command must cause.
type effect struct {
	command           *Command
	stream, eventType string
}

var eventTypes = map[string]string{
	"open": "opened", "deposit": "deposited", "withdraw": "withdrawn", "transfer": "withdrawn",
	"claim": "claimed", "visit": "visited", "step": "stepped", "unlock": "unlocked", "pass": "passed",
}

func (c *checker) effectsOf(command *Command) []effect {
	if command.Doomed || c.refused[command] {
		return nil
	}
	own := effect{command, command.Stream, eventTypes[command.Name]}
	if command.Name == "transfer" {
		return []effect{own, {command, command.To, "deposited"}}
	}
	return []effect{own}
}

// effects wants each command's events once. In any history, those that come from
// one aggregate's commands must be in the order of these commands. Redriven
// commands have an order of their own.
func (c *checker) effects() {
	type route struct {
		from, to string
		redriven bool
	}
	seen := make(map[effect]bool, len(c.Events))
	latest := map[route]*Command{}
	for _, e := range c.Events {
		if is("tally", e.Stream) {
			continue // left to sagas
		}
		command := c.sent[e.CommandID]
		got := effect{command, e.Stream, e.Type}
		if command == nil || !slices.Contains(c.effectsOf(command), got) {
			c.found(Wrong, Events, "no command called for %+v", e)
			continue
		}
		if seen[got] {
			c.found(Repeated, Events, "%s took effect again at version %d of %s", command, e.Version, e.Stream)
			continue
		}
		r := route{command.Stream, e.Stream, command.Name == "pass"}
		if before := latest[r]; command.overtaken(before) {
			c.found(Reordered, Events, "%s follows %s at version %d of %s", command, before, e.Version, e.Stream)
		}
		seen[got], latest[r] = true, command
	}
	for i := range c.Sent {
		for _, want := range c.effectsOf(&c.Sent[i]) {
			if !seen[want] {
				c.found(Lost, Events, "%s left no %s event in %s", want.command, want.eventType, want.stream)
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

// versions wants each history to count up from 1 to its head.
func (c *checker) versions() {
	version := map[string]int64{}
	for _, e := range c.Events {
		if e.Version != version[e.Stream]+1 {
			c.found(Wrong, Events, "%+v follows version %d", e, version[e.Stream])
		}
		version[e.Stream] = e.Version
	}
	for _, stream := range keys(version, c.Heads) {
		if c.Heads[stream] != version[stream] {
			c.found(Wrong, Events, "%s ends at version %d, and its head says %d", stream, version[stream], c.Heads[stream])
		}
	}
}

// keys returns the keys of both maps, sorted.
func keys[V any](a, b map[string]V) []string {
	all := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(all)
	return slices.Compact(all)
}

// decode returns an event's data. Data that cannot be read is a finding.
func decode[T any](c *checker, e Event) (data T) {
	if err := json.Unmarshal([]byte(e.Data), &data); err != nil {
		c.found(Wrong, Events, "%+v: %v", e, err)
	}
	return data
}

// balances wants each event to follow from the one before, which shows a decision
// on stale state, and each history to end where the commands add up to. The
// inline model must end there too.
func (c *checker) balances() {
	balance := map[string]int64{}
	for _, e := range c.Events {
		if !is("account", e.Stream) {
			continue
		}
		data := decode[struct{ Amount, Balance int64 }](c, e)
		command := c.sent[e.CommandID]
		if command != nil && data.Amount != command.Amount || data.Balance < 0 || data.Balance != balance[e.Stream]+signed(e.Type, data.Amount) {
			c.found(Wrong, Balances, "%+v does not follow from the balance %d", e, balance[e.Stream])
		}
		balance[e.Stream] = data.Balance
	}
	want := map[string]int64{}
	for i := range c.Sent {
		for _, e := range c.effectsOf(&c.Sent[i]) {
			want[e.stream] += signed(e.eventType, e.command.Amount)
		}
	}
	for _, stream := range keys(want, balance) {
		if balance[stream] != want[stream] {
			c.found(Wrong, Balances, "%s ends with %d, and its commands add up to %d", stream, balance[stream], want[stream])
		}
	}
	table := map[string]Balance{}
	for stream, amount := range balance {
		table[idOf(stream)] = Balance{Currency: "USD", Balance: amount}
	}
	for _, difference := range differences(c.Balances, table) {
		c.found(Wrong, BalancesTable, "%s", difference)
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
			c.found(Repeated, EventStream, "version %d of %s", e.Version, e.Stream)
			continue
		case e.Version < latest[e.Stream]:
			c.found(Reordered, EventStream, "version %d of %s follows version %d", e.Version, e.Stream, latest[e.Stream])
		}
		published[e], latest[e.Stream] = true, e.Version
	}
	for _, e := range c.Events {
		if !published[e] {
			c.found(Lost, EventStream, "version %d of %s", e.Version, e.Stream)
		}
	}
}
