package consumer

import (
	"context"
	"sync/atomic"
)

// A batch is lanes that are decided together and committed together.
type batch struct {
	kind       batchKind
	runs       []*run
	progressed atomic.Int64 // the instant at which its latest try began
}

// A run is a lane's part in a batch, and what became of it.
type run struct {
	lane     *lane
	tickets  []ticket
	commands []*command // one for each ticket, once fetched
	spell    spell
	waits    int

	settled int       // how many have been committed and acked
	stopped bool      // the next one is not for this batch
	hold    *hold     // because it must wait
	waited  bool      // without having spent an attempt
	pending *call     // because its handler is still running
	next    batchKind // because it needs another kind of batch
}

// A span is some consecutive commands of a run.
type span struct {
	*run
	from, to int
}

// process runs a batch. It returns an error if there is an outage.
func (r *Runner) process(ctx context.Context, b *batch) error {
	r.fetchParked(ctx, b.runs)
	spans := make([]span, len(b.runs))
	for i, run := range b.runs {
		spans[i] = span{run: run, to: len(run.commands)}
	}
	err := r.work(ctx, b, spans)
	// A result is kept for a later batch only if it took long to get.
	for _, run := range b.runs {
		for _, c := range run.commands[run.settled:] {
			if c.call != run.pending || err != nil {
				c.call = nil
			}
		}
	}
	return err
}

// try reads, decides, commits and settles. If it returns an error it has
// settled nothing, though the commit may have happened.
func (r *Runner) try(ctx context.Context, b *batch, spans []span) error {
	b.progressed.Store(int64(now()))
	v, err := r.prepare(ctx, b.kind, spans)
	if err != nil {
		return err
	}
	decided, err := r.commit(ctx, v, spans)
	if err != nil {
		return err
	}
	r.settle(ctx, decided)
	return nil
}

// due returns the spans whose first command is next in its lane.
func due(spans []span) []span {
	var next []span
	for _, s := range spans {
		if s.from < s.to && s.from == s.settled && !s.stopped && s.lane.session.ctx.Err() == nil {
			next = append(next, s)
		}
	}
	return next
}

// halve cuts two or more commands into two parts, keeping their order.
func halve(spans []span) (first, second []span) {
	if len(spans) > 1 {
		return spans[:len(spans)/2], spans[len(spans)/2:]
	}
	s := spans[0]
	middle := (s.from + s.to) / 2
	return []span{{s.run, s.from, middle}}, []span{{s.run, middle, s.to}}
}
