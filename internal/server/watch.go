package server

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/base/wait"
)

const (
	watchGap     = 5 * time.Second // between two looks at a service that is well
	watchGapIll  = 2 * time.Second
	watchTimeout = 5 * time.Second
)

// watch tells state of the whole service's problems until ctx ends.
func (h *Host) watch(ctx context.Context, js jetstream.JetStream, state *Health) {
	for gap := watchGapIll; ; {
		wait.Sleep(ctx, gap, nil) // at the start too, so that this process has joined the others
		looking, cancel := context.WithTimeout(ctx, watchTimeout)
		problems := status.Diagnose(looking, h.Pool, js, h.Namespace)
		cancel()
		if ctx.Err() != nil {
			return
		}
		before := state.diskFailure()
		state.observed(problems)
		if now := state.diskFailure(); now != nil && before == nil {
			h.Logger.Warn("NATS takes no messages until it has room and is restarted", "error", now)
		}
		gap = watchGap
		if len(problems) > 0 {
			gap = watchGapIll
		}
	}
}
