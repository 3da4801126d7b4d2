package doctor

import (
	"context"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
)

func (e *exam) agreement(ctx context.Context) (string, error) {
	err := relay.CheckNotAhead(ctx, e.pool, e.js, e.Namespace)
	if errors.CodeOf(err) == errors.CodeInvalidState {
		e.found(Problem, "Run `consumer reconcile`.", "%v", err)
		return "", nil
	}
	return "NATS holds nothing that PostgreSQL has lost", err
}

// service reports the problems that status, the probes and the console show too.
func (e *exam) service(ctx context.Context) (string, error) {
	report, err := status.Read(ctx, e.pool, e.js, e.Namespace)
	if err != nil {
		return "", err
	}
	levels := map[status.Level]Level{status.Outage: Problem, status.Warning: Warning}
	for _, p := range report.Problems {
		if saidEarlier := p.Kind == status.KindAhead || p.Kind == status.KindNATS && e.js == nil; !saidEarlier {
			e.found(levels[p.Level], p.Fix, "%s", p.Message)
		}
	}
	if open := report.DeadLetters.Faults(); open > 0 {
		e.found(Warning, "Run `consumer dlq list`, then redrive, repair or discard them.", "open dead letters: %d", open)
	}
	if change := report.Repartition; change != nil && change.Unfinished {
		e.found(Warning, fmt.Sprintf("Unless it is still running, run `consumer repartition %d --yes` again.", change.To), "the change to %d partitions is unfinished", change.To)
	}
	members := map[string]int{}
	for _, m := range report.Members {
		members[m.Role]++
	}
	return fmt.Sprintf("consumers: %d, relays: %d, and nothing has waited long", members[lease.RoleConsumer], members[lease.RoleRelay]), nil
}
