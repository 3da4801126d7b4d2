package consumer

import (
	"context"
	"fmt"
	"maps"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
)

// maxRounds bounds how often one try decides again. A further round is needed
// only when the last one read a stream that none had read before.
const maxRounds = 8

// commit decides the spans and stores the result in one transaction.
//
// It decides on the state that it has, then locks the head of every stream that
// was read. If any had moved, it decides again while holding those locks, so
// contention cannot starve it. Calls that read nothing stale are not repeated.
// A command that now reads further streams is left for a batch of its own, since
// locking them out of order beside hundreds of others would end in deadlocks.
func (r *Runner) commit(ctx context.Context, v *view, spans []span) (*round, error) {
	var (
		tx     *transaction
		heads  = map[event.StreamID]head{}
		locked map[event.StreamID]head
	)
	for range maxRounds {
		d := v.decide(spans, locked)
		if d.aborted != nil {
			return nil, d.aborted
		}
		changes := d.changes()
		w := r.collect(d, changes)
		if tx == nil && w.empty() {
			return d, nil
		}
		if tx == nil {
			var err error
			if tx, err = r.begin(ctx, leasesOf(spans), len(d.steps)); err != nil {
				return nil, err
			}
			defer tx.end(ctx)
		}
		current, err := tx.moveHeads(ctx, v, heads, changes)
		if err != nil {
			return nil, err
		}
		if current {
			return d, r.store(ctx, tx, w, changes)
		}
		v.adopt()
		if spans = d.reached(); !d.patient() {
			locked = maps.Clone(heads)
		}
		r.metrics.recoveries.WithLabelValues(string(reload)).Inc()
	}
	return nil, newerr.Repository(errors.CodeConcurrentWrite, "commit", fmt.Errorf("streams kept changing for %d rounds", maxRounds))
}

func (r *Runner) store(ctx context.Context, tx *transaction, w *writes, changes []engine.Read) error {
	if err := r.writeModels(ctx, tx, w); err != nil {
		return err
	}
	b := tx.batch()
	if err := w.queue(b, r.schema); err != nil {
		return err
	}
	if w.repeats && len(w.entries) == 0 {
		lease.Confirm(b, r.schema, tx.leases[0])
	}
	b.Queue("COMMIT")
	if err := tx.send(ctx, "commit", b); err != nil {
		return err
	}
	r.wakeRelay(w)
	for _, snapshot := range w.snapshots {
		r.states.costly.Invalidate(snapshot.Stream)
	}
	for _, change := range changes {
		if change.After != change.Before {
			change.After.MarkCommitted()
			r.states.remember(change.After)
		}
	}
	return nil
}

// wakeRelay tells the relay, and the feeder of event handlers, about a commit.
func (r *Runner) wakeRelay(w *writes) {
	subject := outgoing.WakeSubject(r.config.Namespace)
	switch {
	case len(w.messages)+len(w.letters)+len(w.reopened)+len(w.resolved) > 0:
		r.publish(subject, nil)
	case len(w.entries) > 0:
		r.publish(subject, []byte(outgoing.WakeForEvents))
	}
}

// reached returns the commands that the round got to.
func (d *round) reached() []span {
	spans := make([]span, 0, len(d.turns))
	for i := range d.turns {
		if t := &d.turns[i]; t.begun > 0 {
			spans = append(spans, span{run: t.run, from: t.from, to: t.from + t.begun})
		}
	}
	return spans
}

// changes returns each stream that the round's decisions depend on, as it was
// before them and as they leave it.
func (d *round) changes() []engine.Read {
	changes := make([]engine.Read, 0, len(d.turns))
	index := make(map[event.StreamID]int, len(d.turns))
	for _, s := range d.steps {
		if !s.recorded() {
			continue
		}
		for _, read := range s.call.reads() {
			i, seen := index[read.Before.Stream]
			switch {
			case !seen:
				index[read.Before.Stream] = len(changes)
				changes = append(changes, read)
			case read.After != read.Before:
				changes[i].After = read.After
			}
		}
	}
	return changes
}

// A head is a stream's head row that a transaction has locked.
type head struct {
	committed int64 // its version before the transaction
	written   int64 // and now
}

// moveHeads makes the heads say what changes says, locking the new ones. It
// reports whether they were all as the view believed. If not, it corrects the view.
func (tx *transaction) moveHeads(ctx context.Context, v *view, heads map[event.StreamID]head, changes []engine.Read) (current bool, err error) {
	moves := make([]eventsql.Move, 0, len(changes))
	var unused map[event.StreamID]bool // locked for an earlier round's decisions only
	if len(heads) > 0 {
		unused = make(map[event.StreamID]bool, len(heads))
		for id := range heads {
			unused[id] = true
		}
	}
	move := func(id event.StreamID, h head, to int64) {
		moves = append(moves, eventsql.Move{Stream: id, From: h.written, By: to - h.written})
		heads[id] = head{committed: h.committed, written: to}
	}
	for _, c := range changes {
		id := c.Before.Stream
		delete(unused, id)
		if h, locked := heads[id]; !locked {
			move(id, head{committed: c.Before.Version, written: c.Before.Version}, c.After.Version)
		} else if h.written != c.After.Version {
			move(id, h, c.After.Version)
		}
	}
	for id := range unused {
		if h := heads[id]; h.written != h.committed {
			move(id, h, h.committed)
		}
	}
	if len(moves) == 0 {
		return true, nil
	}

	current = true
	b := tx.batch()
	eventsql.QueueMoves(b, v.runner.schema, moves, func(id event.StreamID, version int64) {
		h := heads[id]
		heads[id], current = head{committed: version, written: h.written - h.committed + version}, false
		v.correct(id, version)
	})
	if err := tx.send(ctx, "lock streams", b); err != nil || len(v.unread) == 0 {
		return current, err
	}
	b = tx.batch()
	v.queueReads(b)
	return false, tx.send(ctx, "load events", b)
}

func leasesOf(spans []span) []lease.Lease {
	var leases []lease.Lease
	seen := map[*partition]bool{}
	for _, s := range spans {
		if p := s.lane.session.partition; !seen[p] {
			seen[p], leases = true, append(leases, p.lease)
		}
	}
	return leases
}
