// Package check compares the commands that were sent with what PostgreSQL
// and NATS hold afterwards. It imports nothing from Settle and spells out every
// name itself, so that a mistake in Settle cannot hide itself here.
package check

import "fmt"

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
	Duplicate    Kind = "taken name accepted"
	Refused      Kind = "free name refused"
)

// Kinds lists every Kind.
func Kinds() []Kind {
	return []Kind{Lost, Repeated, Reordered, DeadLettered, Charged, Wrong, Duplicate, Refused}
}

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
	Claims           Place = "claims to names"
	BalancesTable    Place = "table balances"
	NamesTable       Place = "table names"
	HoldersTable     Place = "table holders"
	FollowUps        Place = "follow-ups"
	Timers           Place = "timers"
	Reactions        Place = "reactions"
	Redrives         Place = "redrives"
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
	refused  map[*Command]bool // the claims whose verdict is not "applied"
	findings []Finding
}

// Check returns every breach that the evidence shows. It takes each command to
// be one that applies if all are decided in order, except for an overdraft, a
// claim to a name that is taken, and a pass before its redrive.
func (e *Evidence) Check() []Finding {
	c := checker{Evidence: e, sent: make(map[string]*Command, len(e.Sent)), refused: map[*Command]bool{}}
	for i := range e.Sent {
		c.sent[e.Sent[i].ID] = &e.Sent[i]
	}
	c.journal()
	c.effects()
	c.versions()
	c.balances()
	c.publishedEvents()
	c.deadLetters(DeadLetters, e.DeadLetters)
	c.deadLetters(DeadLetterStream, e.PublishedDeadLetters)
	c.claims()
	c.tables()
	c.sagas()
	if e.Unacked > 0 {
		c.found(Wrong, CommandStream, "%d messages were never acked", e.Unacked)
	}
	return c.findings
}

func (c *checker) found(kind Kind, place Place, format string, args ...any) {
	c.findings = append(c.findings, Finding{kind, place, fmt.Sprintf(format, args...)})
}

func (c *Command) String() string {
	return fmt.Sprintf("%s (%s to %s, number %d)", c.ID, c.Name, c.Stream, c.Sequence)
}

// overtaken reports whether a command that was sent after this one came before it.
func (c *Command) overtaken(before *Command) bool {
	return before != nil && before.Sequence > c.Sequence
}
