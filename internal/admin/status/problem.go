package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/wire"
)

// These thresholds are the same as in the alert rules.
const (
	oldOutbox  = 2 * time.Minute
	oldCommand = 5 * time.Minute
)

const maxMessage = 1000

// A Kind is a sort of problem.
type Kind string

// The kinds.
const (
	KindPostgres   Kind = "postgresql" // it is down, read-only or full, or awaits a standby
	KindNATSDisk   Kind = "nats_disk"
	KindNATS       Kind = "nats"       // it is down, or lacks a stream
	KindNATSFull   Kind = "nats_full"  // a stream or the account is at its limit
	KindAhead      Kind = "nats_ahead" // NATS holds what PostgreSQL has lost
	KindFailing    Kind = "failing"    // a consumer or a relay says that it cannot work
	KindNoConsumer Kind = "no_consumer"
	KindNoRelay    Kind = "no_relay"
	KindStandstill Kind = "standstill"
	KindOldOutbox  Kind = "old_outbox"
	KindSource     Kind = "source"     // it cannot read its stream
	KindReadModel  Kind = "read_model" // its tables cannot be written, or new ones cannot go live
	KindPaused     Kind = "paused"
	KindUnowned    Kind = "unowned"
	KindStuck      Kind = "stuck" // work that keeps failing, and is being tried again
	KindRefused    Kind = "refused_messages"
	KindOldCommand Kind = "old_command"
)

// causesFirst orders the kinds so that a cause comes before what it leads to.
var causesFirst = []Kind{
	KindPostgres, KindNATSDisk, KindNATS, KindNATSFull, KindAhead, KindFailing, KindNoConsumer, KindNoRelay, KindStandstill, KindOldOutbox,
	KindSource, KindReadModel, KindPaused, KindUnowned, KindStuck, KindRefused, KindOldCommand,
}

// A Level says how much a problem matters.
type Level string

// The levels.
const (
	Outage  Level = "outage"  // commands are not being decided, events are not being published, or a source or a read model has stopped
	Warning Level = "warning" // some work waits, or an operator has asked for the wait
)

// A Problem is something that holds work up. The probes, status, doctor and the console all show these.
type Problem struct {
	Kind    Kind   `json:"kind"`
	Level   Level  `json:"level"`
	Title   string `json:"title"`   // a few words, for a headline
	Message string `json:"message"` // it names the server or the process, and the cause
	Fix     string `json:"fix"`
}

// Sentence returns the message as a sentence, unless it starts with the name of whoever has paused.
func (p Problem) Sentence() string {
	if p.Kind == KindPaused {
		return p.Message + "."
	}
	return strings.ToUpper(p.Message[:1]) + p.Message[1:] + "."
}

// BlamesAServer reports whether the problem is an outage that starting or resuming the service would not end.
func (p Problem) BlamesAServer() bool {
	return p.Level == Outage && slices.Contains([]Kind{KindPostgres, KindNATSDisk, KindNATS, KindNATSFull, KindAhead, KindFailing}, p.Kind)
}

// Problems are in order, with the worst first.
type Problems []Problem

func (ps *Problems) add(kind Kind, level Level, title, fix, format string, args ...any) {
	message := wire.Printable(strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " "), maxMessage)
	*ps = append(*ps, Problem{Kind: kind, Level: level, Title: title, Message: message, Fix: fix})
	levels := []Level{Outage, Warning}
	slices.SortStableFunc(*ps, func(a, b Problem) int {
		return cmp.Or(slices.Index(levels, a.Level)-slices.Index(levels, b.Level), slices.Index(causesFirst, a.Kind)-slices.Index(causesFirst, b.Kind))
	})
}

// Has reports whether any of the problems is of the kind.
func (ps Problems) Has(kind Kind) bool {
	return slices.ContainsFunc(ps, func(p Problem) bool { return p.Kind == kind })
}

// judgeProcesses finds the problems of the consumers and relays.
func (r *Report) judgeProcesses() {
	r.judgeTroubles(lease.RoleConsumer, "A consumer cannot work")
	r.judgeTroubles(lease.RoleRelay, "A relay cannot work")
	// A process cannot show that it lives to a database that takes no writes.
	if !r.Problems.Has(KindPostgres) && !r.running(lease.RoleConsumer) {
		r.Problems.add(KindNoConsumer, Outage, "No consumer is running", "Start `consumer run`. If one is running, its /readyz says what it waits for.",
			"no consumer is running, so commands wait")
	}
	if !r.Problems.Has(KindPostgres) && !r.running(lease.RoleRelay) {
		r.Problems.add(KindNoRelay, Outage, "No relay is running", "Start `outbox-relay`, with the same URLs and namespace.",
			"no relay is running, so events, redrives and follow-up commands wait in the outbox")
	}
	if r.Standstill != nil {
		r.Problems.add(KindStandstill, Outage, "Waiting for read models", "`consumer status` says what is left to do. A rollback ends the wait.",
			"commands wait until the consumers' inline read models are live")
	}
	unowned := slices.DeleteFunc(slices.Clone(r.Partitions), func(p Partition) bool { return p.Owner != "" })
	if explained := len(r.Problems) > 0 && r.Problems[0].Kind != KindNoRelay; len(unowned) > 0 && !explained {
		r.Problems.add(KindUnowned, Warning, "Partitions without an owner", "That is normal for a moment in a rollout. If it lasts, read the consumers' logs.",
			"%d partitions have no owner", len(unowned))
	}
	if r.Paused {
		r.Problems.add(KindPaused, Warning, "Paused", "Run `consumer resume`.",
			"%s paused the service at %s; commands wait in the stream, and spend no attempts", r.PausedBy, r.PausedAt.Format(time.RFC3339))
	}
	for _, hold := range r.PausedSubscriptions {
		r.Problems.add(KindPaused, Warning, "Partly paused", fmt.Sprintf("Run `consumer resume %s`.", hold.Name),
			"%s paused %s at %s", hold.PausedBy, hold.Name, hold.PausedAt.UTC().Format(time.RFC3339))
	}
}

func (r *Report) running(role string) bool {
	return slices.ContainsFunc(r.Members, func(m Member) bool { return m.Role == role })
}

// judgeTroubles makes one problem of what a role's members say. It is only a warning if others do all of their work.
func (r *Report) judgeTroubles(role, title string) {
	var troubled []Member
	var relieved bool
	for _, m := range r.Members {
		switch {
		case m.Role != role:
		case m.Trouble != "":
			troubled = append(troubled, m)
		case !m.Leaving:
			relieved = true
		}
	}
	if len(troubled) == 0 {
		return
	}
	worst, level, others := slices.MaxFunc(troubled, func(a, b Member) int { return a.Leases - b.Leases }), Outage, ""
	if relieved && worst.Leases == 0 {
		level = Warning
	}
	if len(troubled) > 1 {
		others = fmt.Sprintf(" and %d more", len(troubled)-1)
	}
	r.Problems.add(KindFailing, level, title, "Remove the cause. Work then goes on by itself, and nothing is lost.",
		"%s %s%s cannot work: %s", role, worst.Name, others, worst.Trouble)
}

// judgeBacklogs finds work that has waited for long, or for an operator.
func (r *Report) judgeBacklogs() {
	seconds := func(n float64) time.Duration { return time.Duration(n) * time.Second }
	box := r.Outbox
	if age := seconds(max(box.Events.OldestSeconds, box.DeadLetters.OldestSeconds, box.Messages.OldestSeconds)); age > oldOutbox {
		r.Problems.add(KindOldOutbox, Outage, "The outbox is held up", "See that a relay is running. Its /readyz and its log say what holds it up.",
			"the oldest entry of the outbox has waited %s", age)
	}
	if box.SetAside+box.HeldKeys > 0 {
		r.Problems.add(KindRefused, Warning, "Messages are refused", "Run `consumer outbox` for the causes, then retry or drop them.",
			"refused messages: %d set aside, %d being retried; each holds up its key", box.SetAside, box.HeldKeys)
	}
	if r.Lag != nil && seconds(r.Lag.OldestSeconds) > oldCommand {
		r.Problems.add(KindOldCommand, Warning, "Commands are waiting", "Run `consumer waiting`. If nothing is failing, see SettleCommandsWaiting in docs/observability.md.",
			"the oldest of %d commands has waited %s", r.Lag.Waiting, seconds(r.Lag.OldestSeconds))
	}
}
