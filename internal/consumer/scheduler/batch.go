package scheduler

import "slices"

// A Kind says how a batch is run.
type Kind int

// The kinds of batch. All but the first two have one command.
const (
	Shared    Kind = iota // many lanes, for a slice of time
	Grouped               // many lanes of one group, for a slice of time
	Contended             // the command met a locked head, and no other should wait with it
	Exclusive             // the command is slow and keeps losing races, so it decides holding its heads
	Suspect               // the command may kill the process
	kinds
)

// batchesAtOnce limits the running batches of each kind. There are two shared
// ones so that one decides while the other commits: see [Scheduler.overlapAt].
var batchesAtOnce = [kinds]int{Shared: 2, Grouped: 4, Contended: 4, Exclusive: 4, Suspect: 1}

// A Batch is lanes that are decided together and committed together.
type Batch[S comparable, C any] struct {
	Kind Kind
	Work []Work[S, C]

	// The batch of a group may have Slots calls running at once. Calls is how
	// many more it may start, and whoever runs the batch counts it down.
	Slots, Calls int

	group *group[S, C]
	lent  int // Calls, at first
	began Time
}

// Limited reports whether Slots and Calls apply.
func (b *Batch[S, C]) Limited() bool { return b.group != nil }

// Work is one lane's part in a batch. Whoever runs the batch fills in Result.
type Work[S comparable, C any] struct {
	Session  S
	Commands []Queued[C] // the first in the lane; not to be changed

	Reserved  bool // the lane may load large states
	FreeWaits int  // how often in a row the lane has waited without spending an attempt
	NotFound  NotFoundPeriod
	Waiver    Waiver // may name a command that has gone

	Result Result[C]

	lane *lane[S, C]
}

// Key returns the name of the lane.
func (w *Work[S, C]) Key() string { return w.lane.key }

// A Result is what a batch made of a lane. It starts as the result that leaves the lane as it was.
type Result[C any] struct {
	Acked int // commands, from the first

	// Needs is the memory that the lane's states take, if they are large. A
	// later batch gets the lane only with a reservation of that size.
	Needs int

	// The other fields are about the first command that was not acked.

	Command  *C    // the command, if it must not be parked now, since it carries a call or a new identity
	Wait     *Wait // it must back off
	FreeWait bool  // that spent no attempt
	Kind     Kind  // of batch that it needs

	// Detached means that its call is still running, and holds DetachedBytes.
	// The lane stays out until [Scheduler.Rejoin].
	Detached      bool
	DetachedBytes int
}

// formBatches starts as many batches as the limits allow, and says when to come back.
func (s *Scheduler[S, C]) formBatches(now Time) (batches []*Batch[S, C], wakeAt Time) {
	if s.outage && now < s.probeAt {
		return nil, s.probeAt
	}
	if s.paused || s.usage.DetachedCalls >= s.limits.DetachedCalls || s.usage.DetachedBytes >= s.limits.DetachedBytes {
		return nil, Never
	}
	heldUntil := Never
	for kind := range kinds {
		for ; s.mayStart(kind) && s.ready[kind].next() != nil; s.running[kind]++ {
			if kind == Shared && now < s.overlapAt() {
				heldUntil = s.overlapAt()
				break
			}
			batches = append(batches, s.formBatch(now, kind))
		}
	}
	batches, wakeAt = s.formGroupBatches(now, batches)
	return batches, min(wakeAt, heldUntil)
}

func (s *Scheduler[S, C]) formBatch(now Time, kind Kind) *Batch[S, C] {
	ready, room := &s.ready[kind], s.newRoom()
	if kind != Shared {
		room.commands = 1
	}
	b := &Batch[S, C]{Kind: kind, began: now, Work: make([]Work[S, C], 0, min(len(ready.finished)+len(ready.others), room.commands))}
	for list := ready.next(); list != nil && room.left(); list = ready.next() {
		b.Work = append(b.Work, s.take(list.first(), &room))
		list.dropFirst()
	}
	if kind == Shared {
		s.shared = append(s.shared, b)
	}
	return b
}

// overlapAt returns when a shared batch may start. Most of a small batch's cost is fixed, so two that
// compete for the cores are slower than one after the other. A second is for a backlog, or for passing a slow one.
func (s *Scheduler[S, C]) overlapAt() Time {
	if len(s.shared) == 0 || s.commands >= s.limits.BatchCommands {
		return 0
	}
	return s.shared[0].began + s.limits.OverlapAfter
}

// mayStart reports whether another batch of a kind may run. During an outage,
// one batch at a time is the probe.
func (s *Scheduler[S, C]) mayStart(kind Kind) bool {
	return s.running[kind] < batchesAtOnce[kind] && (!s.outage || s.idle())
}

// room is what a batch that is being formed may still take.
type room struct{ commands, bytes, fetches int }

func (s *Scheduler[S, C]) newRoom() room {
	return room{commands: s.limits.BatchCommands, bytes: s.limits.BatchBytes, fetches: s.limits.BatchFetches}
}

func (r room) left() bool { return r.commands > 0 && r.bytes > 0 && r.fetches > 0 }

// take gives a batch the first commands of a lane.
func (s *Scheduler[S, C]) take(l *lane[S, C], r *room) Work[S, C] {
	n := 0
	for ; n < len(l.commands) && (l.takeLimit == 0 || n < l.takeLimit) && r.left(); n++ {
		r.commands--
		r.bytes -= int(l.commands[n].Bytes)
		if l.commands[n].Command == nil {
			r.fetches--
		}
	}
	l.state, l.hurried = laneTaken, false
	l.session.Taken++
	// Deliveries only append to a taken lane, so the batch can share its commands.
	return Work[S, C]{
		Session: l.session.name, Commands: l.commands[:n:n], lane: l,
		Reserved: l.reserved > 0, FreeWaits: l.freeWaits, NotFound: l.notFound.after(s.resumedAt), Waiver: l.waiver,
		Result: Result[C]{Needs: l.needs},
	}
}

// A Detached is a lane whose call has outlasted its batch.
type Detached[S comparable, C any] struct {
	lane  *lane[S, C]
	bytes int
}

// Detached returns what [Scheduler.Rejoin] needs, if the result says Detached.
func (w *Work[S, C]) Detached() Detached[S, C] {
	return Detached[S, C]{lane: w.lane, bytes: w.Result.DetachedBytes}
}

// Finish takes back a batch's lanes. Outage means that the batch had to stop
// through no fault of its commands.
func (s *Scheduler[S, C]) Finish(now Time, b *Batch[S, C], outage bool) {
	s.running[b.Kind]--
	s.shared = slices.DeleteFunc(s.shared, func(running *Batch[S, C]) bool { return running == b })
	if b.group != nil {
		s.finishGroupBatch(b)
	}
	var passedOver []*lane[S, C]
	for i := range b.Work {
		w := &b.Work[i]
		if w.Result.Detached {
			s.usage.DetachedCalls++
			s.usage.DetachedBytes += w.Result.DetachedBytes
		} else {
			s.endReservation(w.lane)
		}
		from := w.lane.session
		from.Taken--
		switch {
		case !from.closed:
			if s.takeBack(now, w.lane, &w.Result) {
				passedOver = append(passedOver, w.lane)
			}
		case from.Taken == 0:
			s.drained = append(s.drained, from.name)
		}
	}
	if len(passedOver) > 0 {
		s.keepPlaces(b.group, passedOver)
	}
	s.pullsDue = 0
	s.noteOutage(now, outage)
}

// takeBack applies a result to its lane. It reports true, and leaves the lane in no
// list, if the lane is of a group and has not had its turn.
func (s *Scheduler[S, C]) takeBack(now Time, l *lane[S, C], r *Result[C]) (passedOver bool) {
	for _, c := range l.commands[:r.Acked] {
		s.account(l, c, -1)
	}
	l.drop(r.Acked)
	if len(l.commands) == 0 {
		delete(l.session.lanes, l.key)
		return false
	}
	if r.Acked > 0 {
		l.freeWaits = 0
	}
	if r.FreeWait {
		l.freeWaits++
	}
	l.kind, l.needs = r.Kind, r.Needs
	l.keepFirst = r.Command != nil
	if first := &l.commands[0]; first.Command == nil && r.Command != nil {
		first.Command = r.Command
		s.usage.CommandBytes += int(first.Bytes)
		l.parked--
	}
	s.adjustPace(l, r)

	switch {
	case r.Detached:
		l.state = laneDetached
	case r.Wait != nil:
		s.backOff(now, l, *r.Wait)
	case l.group != nil && r.Acked == 0 && l.needs == 0:
		return true
	default:
		if l.needs > 0 { // the wait for a reservation may be long
			s.sideline(l)
		}
		s.enqueue(l)
	}
	return false
}

// adjustPace sets how many commands the next batch takes of a lane, and whether
// the lane is lagging, by how far this batch got.
func (s *Scheduler[S, C]) adjustPace(l *lane[S, C], r *Result[C]) {
	stopped := r.Wait != nil || r.Detached || r.Kind != Shared || r.Needs > 0
	switch {
	case stopped:
		l.takeLimit = 2*r.Acked + 1
	case l.takeLimit > 0 && r.Acked >= l.takeLimit:
		l.takeLimit = min(l.takeLimit*4, s.limits.BatchCommands)
	}
	busy := s.busy(r.Acked)
	switch {
	case r.Wait != nil, stopped && !busy:
		s.setLagging(l, true)
	case busy && l.parked == 0:
		s.setLagging(l, false)
	}
}

// busy reports whether getting through this many commands before being stopped
// shows a lane or a group to be busy, and not slow.
func (s *Scheduler[S, C]) busy(acked int) bool { return 16*acked >= s.limits.BatchCommands }

// Rejoin takes back a lane whose detached call has ended. The lane keeps its
// reservation, since the call's decision holds states until it is committed.
func (s *Scheduler[S, C]) Rejoin(d Detached[S, C]) {
	s.usage.DetachedCalls--
	s.usage.DetachedBytes -= d.bytes
	if d.lane.group != nil {
		d.lane.group.slotsUsed--
	}
	if d.lane.session.closed {
		s.endReservation(d.lane)
		return
	}
	s.enqueue(d.lane)
}
