package cli

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/source"
)

type statusCmd struct{}

// Run prints what PostgreSQL knows even if NATS is down. It exits with 1 if a server holds the service up.
func (statusCmd) Run(ctx context.Context, env *Env) error {
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	js, natsErr := env.JetStream()
	report, err := status.Read(ctx, pool, js, env.Namespace())
	if err != nil {
		return err
	}
	if natsErr != nil {
		report.NATSError = natsErr.Error()
	}
	if env.JSON {
		err = env.PrintJSON(report)
	} else {
		err = printStatus(env, &report)
	}
	if err == nil && (report.NATSError != "" || slices.ContainsFunc(report.Problems, status.Problem.BlamesAServer)) {
		return program.ErrFinding
	}
	return err
}

func printStatus(env *Env, r *status.Report) error {
	table := env.Table()
	table.Row("Namespace", r.Namespace)
	if r.Paused {
		table.Row("Paused", "by "+r.PausedBy+" at "+stamp(r.PausedAt))
	}
	for _, hold := range r.PausedSubscriptions {
		table.Row("Paused", hold.Name+", by "+hold.PausedBy+" at "+stamp(hold.PausedAt))
	}
	if standstill := r.Standstill; standstill != nil {
		table.Row("Waiting", fmt.Sprintf("for %s, until the consumers' inline read models are live", max(r.Time.Sub(standstill.Since), 0).Round(time.Second)))
		for _, reason := range standstill.Reasons {
			table.Row("", reason)
		}
	}
	if r.Repartition != nil {
		table.Row("Repartition", describeRepartition(env.Name, r.Repartition))
	}
	if r.Lag == nil {
		table.Row("Lag", "unknown: "+r.NATSError)
	} else {
		table.Row("Lag", describeQueue("command", relay.Queue{Count: r.Lag.Waiting, OldestSeconds: r.Lag.OldestSeconds}))
	}
	if waiting := deliveriesToReactions(r); waiting > 0 {
		table.Row("Reactions", fmt.Sprintf("%s waiting; see \"%s projections\"", count(int(waiting), "event"), env.Name))
	}
	for _, s := range r.Sources {
		table.Row("Source", describeSource(s))
	}
	events := describeQueue("event", r.Outbox.Events)
	if r.Outbox.StreamUnknown {
		events = "an unknown number of events"
	}
	table.Row("Outbox", strings.Join([]string{
		events, describeQueue("dead letter", r.Outbox.DeadLetters), describeQueue("message", r.Outbox.Messages),
		fmt.Sprintf("%d scheduled", r.Outbox.Scheduled),
	}, ", "))
	table.Row("Dead letters", fmt.Sprintf("%d open, %d redriving", r.DeadLetters.Open, r.DeadLetters.Redriving))
	if err := table.Flush(); err != nil {
		return err
	}
	if err := printMembers(env, r); err != nil {
		return err
	}
	for _, p := range r.Problems {
		env.Notef("%s: %s.\n  %s\n", p.Level, p.Message, strings.ReplaceAll(p.Fix, "`consumer ", "`"+env.Name+" "))
	}
	if r.DeadLetters.Faults() > 0 {
		env.Notef("For the causes of the dead letters, run \"%s dlq list --group\".\n", env.Name)
	}
	return nil
}

// deliveriesToReactions leaves out those to sources, which have rows of their own.
func deliveriesToReactions(r *status.Report) int64 {
	if r.Lag == nil {
		return 0
	}
	waiting := r.Lag.Deliveries
	for _, s := range r.Sources {
		waiting -= s.Taken
	}
	return waiting
}

func describeSource(s source.Status) string {
	text := fmt.Sprintf("%s: %s of %s waiting", s.Name, count(int(s.Waiting()), "message"), s.Stream)
	if s.Failure != "" {
		text += "; the first is being retried: " + s.Failure
	}
	if s.Problem != "" {
		text += "; it cannot be read: " + s.Problem
	}
	if s.Missed != "" {
		text += "; " + s.Missed
	}
	return text
}

func describeQueue(noun string, q relay.Queue) string {
	if q.Count == 0 {
		return count(0, noun)
	}
	return fmt.Sprintf("%s (oldest %s)", count(int(q.Count), noun), time.Duration(q.OldestSeconds*float64(time.Second)).Round(100*time.Millisecond))
}

func printMembers(env *Env, r *status.Report) error {
	if len(r.Members) == 0 {
		return nil
	}
	env.Printf("\n")
	table := env.Table("ROLE", "PROCESS", "BUILD", "STARTED", "HOLDS")
	for _, m := range r.Members {
		holds := "standing by"
		switch {
		case m.Leaving:
			holds = "nothing: it is stopping, cut off from NATS, or waiting to take over"
		case m.Leases > 0 && m.Role == lease.RoleConsumer:
			holds = describePartitions(r.Partitions, m.Name)
		case m.Leases > 0:
			holds = "the lease"
		}
		table.Row(m.Role, m.Name, m.Build, stamp(m.StartedAt), holds)
	}
	return table.Flush()
}

// describePartitions lists an owner's partitions: each with the commands that wait
// in it, and idle neighbours as a range.
func describePartitions(partitions []status.Partition, owner string) string {
	var names []string
	first := "" // the start of the last range in the list, if the next partition may extend it
	for _, p := range partitions {
		name := strconv.Itoa(p.Partition)
		if p.Strays {
			name, first = "strays", ""
		}
		switch {
		case p.Owner != owner:
			first = ""
		case p.Waiting != nil && *p.Waiting > 0:
			names, first = append(names, fmt.Sprintf("%s (%d waiting)", name, *p.Waiting)), ""
		case first == "":
			names, first = append(names, name), name
		default:
			names[len(names)-1] = first + "-" + name
		}
	}
	return "partitions " + strings.Join(names, ", ")
}
