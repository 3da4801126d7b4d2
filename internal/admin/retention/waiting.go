package retention

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// defaultWaitTimeout is well beyond the time that a command's attempts take by default.
	defaultWaitTimeout = 10 * time.Minute

	pollEvery = 200 * time.Millisecond
)

// A queue reports the numbers of its first and last command. It is empty if first > last.
type queue func(context.Context) (first, last uint64, err error)

// awaitCommands returns once every command that is in flight now has been dealt
// with. Even a new message may repeat a command that was decided long ago, since
// the relay can store one again after an outage.
func (p Pruner) awaitCommands(ctx context.Context) error {
	timeout := cmp.Or(p.waitTimeout, defaultWaitTimeout)
	deadline := time.Now().Add(timeout)
	announce := sync.OnceFunc(func() {
		if p.Waiting != nil {
			p.Waiting(timeout)
		}
	})
	// A command whose id is not in its canonical spelling is forwarded through the
	// outbox, so it passes all four queues.
	for _, step := range []struct {
		where string
		look  queue
	}{{"NATS", p.inNATS}, {"the outbox", p.inOutbox}, {"the obligations", p.inObligations}, {"NATS", p.inNATS}} {
		first, mark, err := step.look(ctx)
		for last := mark; err == nil && first <= min(last, mark); first, last, err = step.look(ctx) {
			if time.Now().After(deadline) {
				return fmt.Errorf("a command still waits in %s after %s, and may repeat an old one: "+
					"check with `status` that the consumer and the relay are running", step.where, timeout)
			}
			announce()
			wait.Sleep(ctx, pollEvery, nil)
			if err := ctx.Err(); err != nil {
				return err
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p Pruner) inNATS(ctx context.Context) (first, last uint64, err error) {
	stream, err := p.JetStream.Stream(ctx, p.Namespace.CommandStream())
	if err != nil {
		return 0, 0, broker.Classify("look at the waiting commands", err)
	}
	state := stream.CachedInfo().State
	if state.Msgs == 0 {
		return 1, 0, nil
	}
	return state.FirstSeq, state.LastSeq, nil
}

func (p Pruner) inOutbox(ctx context.Context) (first, last uint64, err error) {
	err = p.Pool.QueryRow(ctx, p.schema().SQL(`
		SELECT coalesce(min(id), 1), coalesce(max(id), 0) FROM settle.outbox WHERE NOT held AND starts_with(topic, $1::text)`),
		string(p.Namespace)+".cmd.").Scan(&first, &last)
	return first, last, postgres.Classify("look at the commands in the outbox", err)
}

func (p Pruner) inObligations(ctx context.Context) (first, last uint64, err error) {
	err = p.Pool.QueryRow(ctx, p.schema().SQL(`SELECT coalesce(min(id), 1), coalesce(max(id), 0) FROM settle.obligations`)).Scan(&first, &last)
	return first, last, postgres.Classify("look at the obligations", err)
}
