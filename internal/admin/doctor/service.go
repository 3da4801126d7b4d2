package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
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

// service reports the problems that status, the probes and the console show too.
func (e *exam) service(ctx context.Context) (string, error) {
	report, err := status.Read(ctx, e.pool, e.js, e.Namespace)
	if err != nil {
		return "", err
	}
	levels := map[status.Level]Level{status.Outage: Problem, status.Warning: Warning}
	for _, p := range report.Problems {
		if e.js != nil || p.Kind != status.KindNATS { // an earlier check has said why NATS cannot be asked
			e.found(levels[p.Level], p.Fix, "%s", p.Message)
		}
	}
	if open := report.DeadLetters.Faults(); open > 0 {
		e.found(Warning, "Run `consumer dlq list`, then redrive, repair or discard them.", "open dead letters: %d", open)
	}
	members := map[string]int{}
	for _, m := range report.Members {
		members[m.Role]++
	}
	return fmt.Sprintf("consumers: %d, relays: %d, and nothing has waited long", members[lease.RoleConsumer], members[lease.RoleRelay]), nil
}
