package consumer

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/waits"
)

// maxRounds bounds how often one try decides again. A further round is needed
// only when the last one read a stream that none had read before.
const maxRounds = 8

// A batch is lanes that are decided together and committed together. One
// goroutine owns it, along with its commands, views, rounds and transactions.
type batch struct {
	*replica
	*plan
	lanes []lane

	freeSlots  int  // of plan.Slots, which no running call has
	optimistic bool // during its first try only; see optimism.go
}

// A lane is one aggregate's commands in a batch. Its Result says what has become of them.
type lane struct {
	*work
	commands []*command // one for each of work.Commands
	stopped  bool       // no further command is for this batch
	running  *call      // of the first command that is not acked, if it is to join a later batch
	wait     *waits.Row // why that command backs off, for operators
}

// A span is consecutive commands of a lane: commands[from:to].
type span struct {
	*lane
	from, to int
}

// runBatch carries out a plan, and gives its lanes back to the scheduler.
func runBatch(ctx context.Context, r *replica, p *plan) {
	growStack()
	b := &batch{replica: r, plan: p, freeSlots: p.Slots, lanes: make([]lane, len(p.Work))}
	spans := make([]span, len(p.Work))
	for i := range p.Work {
		b.lanes[i].work = &p.Work[i]
		spans[i] = span{lane: &b.lanes[i], to: len(p.Work[i].Commands)}
	}
	b.fetchParked()
	b.optimistic = p.Kind == scheduler.Shared && r.caution.allowsOptimism()
	outage := b.run(ctx, spans)
	if errors.CodeOf(outage) != errors.CodeLockExpired && ctx.Err() == nil {
		r.health.report(sourceBatches, outage)
	}

	for i := range b.lanes {
		b.lanes[i].leave(outage != nil)
	}
	r.dispatcher.input(func(s *schedule, now scheduler.Time) {
		s.Finish(now, p, outage != nil)
		for i := range b.lanes {
			b.lanes[i].leaveNote()
		}
	})
	for _, l := range b.lanes {
		if l.running != nil {
			r.rejoinAfter(l.running, l.Detached())
		}
	}
}

// try is a command's life: load, decide, commit, acknowledge. If it returns an
// error it has acked nothing, though the commit may have happened.
//
// It decides on the states that it has, then locks the head of every stream that
// was read. If any had moved, it decides again while holding those locks, so
// contention cannot starve it. Calls that read nothing stale are not repeated.
func (b *batch) try(ctx context.Context, spans []span) error {
	defer b.health.trying(b)()
	view, err := b.load(ctx, spans)
	if err != nil {
		return err
	}
	tx := b.db.transaction(b.Registry, spans)
	defer tx.end(ctx)

	for range maxRounds {
		round, err := b.decide(ctx, view, spans, tx.heads)
		if err != nil {
			return err
		}
		if !round.checkedByCommit() {
			return errNeedsJournal
		}
		writes := b.collect(round)
		stale, err := b.commit(ctx, tx, view, writes)
		if stale || round.discouragesOptimism() {
			b.caution.raise()
		}
		if err != nil {
			return err
		}
		if stale {
			b.metrics.recoveries.WithLabelValues(string(policy.Reload)).Inc()
			view.pin(tx.heads)
			spans = round.reached()
			continue
		}
		b.states.committed(writes)
		b.acknowledge(ctx, round, writes)
		return nil
	}
	return newerr.Repository(errors.CodeConcurrentWrite, "commit", fmt.Errorf("streams kept changing for %d rounds", maxRounds))
}

// commit commits a round's writes, unless it reports that they rest on stale states.
func (b *batch) commit(ctx context.Context, tx *transaction, v *view, w *writes) (stale bool, err error) {
	if b.optimistic && tx.mayCommitAtOnce(w) {
		return false, tx.commitAtOnce(ctx, w)
	}
	stale, err = tx.lock(ctx, v, w)
	if stale || err != nil {
		return stale, err
	}
	return false, tx.commit(ctx, w)
}

// fetchParked gives each lane its commands, reading the parked ones from the
// stream. A lane that then lacks one belongs to a session that has ended.
func (b *batch) fetchParked() {
	const concurrentFetches = 32
	var fetches errgroup.Group
	fetches.SetLimit(concurrentFetches)
	for i := range b.lanes {
		l := &b.lanes[i]
		l.commands = make([]*command, len(l.Commands))
		for j, q := range l.Commands {
			l.commands[j] = q.Command
			if j == 0 && q.Command != nil {
				l.running = q.Command.call // until a round reaches it
			}
			if q.Command == nil {
				fetches.Go(func() error {
					l.commands[j] = l.Session.fetch(q.Seq)
					return nil
				})
			}
		}
	}
	_ = fetches.Wait() // each fetch deals with its own failure
}

// leave completes the lane's result. Only a call that was left running is kept
// for a later batch: any other decision is cheap to make again, and holds states.
func (l *lane) leave(outage bool) {
	if outage || l.Result.Wait != nil {
		l.running = nil
	}
	left := l.commands[l.Result.Acked:]
	for _, c := range left {
		if c != nil && c.call != nil && c.call != l.running {
			c.call.cancel()
			c.call = nil
		}
	}
	if len(left) > 0 && left[0] != nil && (l.running != nil || left[0].renamed && l.Result.Wait == nil) {
		l.Result.Command = left[0]
	}
	if l.running != nil {
		l.Result.Detached, l.Result.DetachedBytes = true, l.running.bytes()
	}
}

// rejoinAfter gives a detached lane back to the scheduler once its call has a result.
func (r *replica) rejoinAfter(c *call, lane scheduler.Detached[*session, command]) {
	r.dispatcher.tasks.Go(func() {
		c.await()
		r.dispatcher.input(func(s *schedule, _ scheduler.Time) { s.Rejoin(lane) })
	})
}

// all returns the span's commands.
func (s span) all() []*command { return s.commands[s.from:s.to] }

func countCommands(spans []span) (n int) {
	for _, s := range spans {
		n += s.to - s.from
	}
	return n
}
