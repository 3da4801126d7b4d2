package doctor

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
)

// These thresholds are the same as in the alert rules.
const (
	oldOutbox  = 2 * time.Minute
	oldCommand = 5 * time.Minute
)

// agreement makes the checks with which consumers and relays refuse to start.
func (e *exam) agreement(ctx context.Context) (string, error) {
	for _, err := range []error{
		relay.CheckNotAhead(ctx, e.pool, e.js, e.Namespace),
		e.checkEpochs(ctx),
	} {
		if errors.CodeOf(err) == errors.CodeInvalidState {
			e.found(Problem, `Follow "NATS is ahead of PostgreSQL" in docs/operations.md.`, "%v", err)
		} else if err != nil {
			return "", err
		}
	}
	return "NATS holds nothing that PostgreSQL has lost", nil
}

// checkEpochs reads NATS first, so that a consumer made meanwhile is no finding.
func (e *exam) checkEpochs(ctx context.Context) error {
	stream, err := e.js.Stream(ctx, e.Namespace.CommandStream())
	if err != nil {
		return err
	}
	newest := map[int]int64{}
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		var slot int
		var epoch int64
		if _, err := fmt.Sscanf(strings.ReplaceAll(name, "_", " "), "p%d e%d", &slot, &epoch); err == nil {
			newest[slot] = max(newest[slot], epoch)
		}
	}
	epochs, err := lease.Epochs(ctx, e.pool, postgres.Schema(e.Namespace), lease.RoleConsumer)
	if err := errors.Join(err, names.Err()); err != nil {
		return err
	}
	for slot, epoch := range newest {
		if epoch > epochs[slot] {
			return newerr.Repository(errors.CodeInvalidState, "", errors.New("the command stream has consumers of which PostgreSQL has no record"))
		}
	}
	return nil
}

func (e *exam) service(ctx context.Context) (string, error) {
	report, err := status.Read(ctx, e.pool, e.js, e.Namespace)
	if err != nil {
		return "", err
	}
	members := map[string]int{}
	for _, m := range report.Members {
		members[m.Role]++
	}
	var vacant int
	for _, p := range report.Partitions {
		if p.Owner == "" {
			vacant++
		}
	}
	switch {
	case members[lease.RoleConsumer] == 0:
		e.found(Problem, "Start `consumer run`. If one is running, its /readyz says what it waits for.", "no consumer is running")
	case vacant > 0:
		e.found(Warning, "That is normal for a moment in a rollout. If it lasts, read the consumers' logs.", "%d partitions have no owner", vacant)
	}
	if members[lease.RoleRelay] == 0 {
		e.found(Problem, "Start `outbox-relay`, with the same URLs and namespace.", "no relay is running, so nothing is published")
	}
	if report.Paused {
		e.found(Warning, "Run `consumer resume`.", "%s paused the service at %s", report.PausedBy, report.PausedAt.Format(time.RFC3339))
	}
	e.backlogs(report)
	return fmt.Sprintf("consumers: %d, relays: %d, and nothing has waited long", members[lease.RoleConsumer], members[lease.RoleRelay]), nil
}

func (e *exam) backlogs(report status.Report) {
	seconds := func(n float64) time.Duration { return time.Duration(n) * time.Second }
	box := report.Outbox
	if age := seconds(max(box.Events.OldestSeconds, box.DeadLetters.OldestSeconds, box.Messages.OldestSeconds)); age > oldOutbox {
		e.found(Problem, "See that a relay is running. Its /readyz and its log say what holds it up.", "the oldest entry of the outbox has waited %s", age)
	}
	if box.SetAside+box.HeldKeys > 0 {
		e.found(Warning, `See "Refused messages" in docs/outbox.md.`, "refused messages: %d set aside, %d being retried", box.SetAside, box.HeldKeys)
	}
	if lag := report.Lag; lag != nil && seconds(lag.OldestSeconds) > oldCommand {
		e.found(Warning, "See SettleCommandsWaiting in docs/observability.md.", "the oldest of %d commands has waited %s", lag.Waiting, seconds(lag.OldestSeconds))
	}
	if open := report.DeadLetters.Open; open > 0 {
		e.found(Warning, "Run `consumer dlq list`, then redrive, repair or discard them.", "open dead letters: %d", open)
	}
}
