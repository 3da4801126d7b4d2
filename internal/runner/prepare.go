package runner

import (
	"context"
	"fmt"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/journal"
	"github.com/settle/settle/internal/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
)

const (
	concurrentFetches = 32

	// crashedAfter is how many processes must die running a command for it to be
	// dead-lettered. One death could be anyone's.
	crashedAfter = 2
)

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
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	m, err := s.stream.GetMsg(ctx, seq)
	if err != nil {
		// Not finding it may be a lagging replica's answer, so only a new
		// consumer can say that it is gone.
		s.cancel(wire.Classify("fetch a parked command", err))
		return &command{}
	}
	return r.read(
		message{subject: m.Subject, headers: m.Header, data: m.Data, seq: m.Sequence, stored: m.Time.UnixNano()},
		r.config.Namespace.ParseAddress(m.Subject))
}

// prepare reads, in one round trip, what the journal knows of the commands and
// the state that is not in the cache.
func (r *Runner) prepare(ctx context.Context, kind batchKind, spans []span) (*view, error) {
	if err := r.checkRedrives(ctx, spans); err != nil {
		return nil, err
	}
	v := r.newView(ctx, kind, len(spans))
	var (
		keys     []journal.Key
		stopping []event.StreamID
	)
	for _, s := range spans {
		var previous event.StreamID
		for _, c := range s.commands[s.from:s.to] {
			if c.void || c.forward != nil {
				continue
			}
			keys = append(keys, c.key)
			if c.redrive != nil {
				r.states.forgive(c.key.Stream)
			}
			for _, read := range c.call.reads() {
				v.want(read.Before.Stream)
			}
			if c.key.Stream != previous && c.problem == nil {
				if r.registry.Knows(c.key.Stream.Aggregate, c.name) {
					v.want(c.key.Stream)
				} else if !r.registry.IsEventHandler(c.key.Stream.Aggregate) {
					continue
				}
				previous = c.key.Stream
				if r.registry.StopsAtDeadLetter(c.key.Stream.Aggregate) {
					stopping = append(stopping, c.key.Stream)
				}
			}
		}
	}

	b := postgres.NewPinnedBatch()
	v.journal = journal.QueueFind(b, r.schema, keys)
	v.stops = journal.QueueFindStops(b, r.schema, stopping)
	v.deliveries = subscription.QueueDeliveries(b, r.schema, r.registry, keys)
	v.queueReads(b)
	if err := r.send(ctx, r.config.Pool, "read the journal", b); err != nil {
		return nil, err
	}
	if kind == suspect {
		return v, r.markSuspect(ctx, v, spans[0].commands[spans[0].from])
	}
	return v, nil
}

// checkRedrives asks PostgreSQL about the commands that claim to be redrives.
func (r *Runner) checkRedrives(ctx context.Context, spans []span) error {
	var (
		claims []*command
		tokens []uuid.UUID
	)
	for _, s := range spans {
		for _, c := range s.commands[s.from:s.to] {
			if c.token != uuid.Nil {
				claims, tokens = append(claims, c), append(tokens, c.token)
			}
		}
	}
	if len(claims) == 0 {
		return nil
	}
	b := postgres.NewPinnedBatch()
	redrives := journal.QueueFindRedrives(b, r.schema, tokens)
	if err := r.send(ctx, r.config.Pool, "look up redrives", b); err != nil {
		return err
	}
	for _, c := range claims {
		r.authorise(c, redrives[c.token])
	}
	return nil
}

// markSuspect leaves word that a command is about to run, since a crash leaves
// none. If too many such markers have outlived their processes, it does not run.
func (r *Runner) markSuspect(ctx context.Context, v *view, c *command) error {
	if c.void || c.forward != nil || c.problem != nil || r.recall(c, v.journal[c.key]).kind != stepDecide {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	deaths, err := journal.MarkStart(ctx, r.config.Pool, r.schema, c.key, r.keeper.Member())
	if deaths >= crashedAfter {
		c.problem = errors.Handler(errors.CodeCrashed, fmt.Errorf("the process died %d times while running this command alone", deaths))
	}
	return err
}
