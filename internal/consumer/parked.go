package consumer

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/wire/broker"
)

const concurrentFetches = 32

// fetchParked gives each run its commands, reading the parked ones from the
// stream again. If that fails the session ends, and its successor starts over.
func (r *Runner) fetchParked(ctx context.Context, runs []*run) {
	var fetches errgroup.Group
	fetches.SetLimit(concurrentFetches)
	for _, run := range runs {
		run.commands = make([]*command, len(run.tickets))
		for i, t := range run.tickets {
			if run.commands[i] = t.command; t.command == nil {
				fetches.Go(func() error {
					run.commands[i] = r.fetch(ctx, run.lane.session, t.seq)
					return nil
				})
			}
		}
	}
	_ = fetches.Wait() // each fetch deals with its own failure
}

func (r *Runner) fetch(ctx context.Context, s *session, seq uint64) *command {
	if s.ctx.Err() != nil {
		return &command{}
	}
	m, err := r.getMessage(ctx, seq)
	if err != nil {
		// Even if it was not found: only a new consumer can say that it is gone.
		s.cancel(fmt.Errorf("fetch a parked command: %w", err))
		return &command{}
	}
	return r.read(m, r.config.Namespace.ParseAddress(m.subject))
}

func (r *Runner) getMessage(ctx context.Context, seq uint64) (message, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	stored, err := broker.GetStored(ctx, r.config.NATS, r.config.Namespace.CommandStream(), seq)
	if err != nil {
		return message{}, err
	}
	m := message{subject: stored.Subject, data: stored.Data, seq: seq, stored: stored.Time.UnixNano()}
	if m.headers, err = stored.Header(); err != nil {
		m.garbled = stored.RawHeader
	}
	return m, nil
}
