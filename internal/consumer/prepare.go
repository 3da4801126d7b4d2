package consumer

import (
	"context"
	"fmt"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// crashedAfter is how many processes must die running a command for it to be
// dead-lettered. Fewer could be the work of a command that is not yet a suspect.
const crashedAfter = 3

// prepare reads, in one round trip, what the journal knows of the commands and
// the state that is not in the cache.
func (r *Runner) prepare(ctx context.Context, kind batchKind, spans []span) (*view, error) {
	if err := r.checkRedrives(ctx, spans); err != nil {
		return nil, err
	}
	v := r.newView(ctx, kind, len(spans))
	count := 0
	for _, s := range spans {
		count += s.to - s.from
	}
	keys := make([]journal.Key, 0, count)
	var stopping []event.StreamID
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
		c.problem = newerr.Handler(errors.CodeCrashed, fmt.Errorf("the process died %d times while running this command", deaths))
	}
	return err
}
