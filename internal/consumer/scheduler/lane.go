package scheduler

import "container/heap"

// A laneState says where a lane is. A lane with no commands is deleted.
type laneState uint8

const (
	laneUnfunded  laneState = iota // in Scheduler.unfunded
	laneReady                      // in one of Scheduler.ready, or in a list of its group
	laneTaken                      // by a batch
	laneDetached                   // with a call that has outlasted its batch
	laneBackedOff                  // in Scheduler.backedOff
)

// A lane is an aggregate's queue, with what the scheduler knows about it.
type lane[S comparable, C any] struct {
	queue[C]
	key     string
	session *session[S, C]
	group   *group[S, C] // or nil
	state   laneState

	bytes  int // of all its commands, parked or not
	parked int // commands

	// lagging means that the lane is slower than its neighbours. Its commands
	// do not count as read-ahead, so the partition is read on past them.
	lagging bool

	keepFirst bool // the first command must not be parked
	kind      Kind // of batch that the first command needs
	takeLimit int  // how many commands a batch may take; 0 for any number
	freeWaits int  // in a row, that spent no attempt

	hurried bool   // an operator has asked for a try since a batch last took the lane
	waiver  Waiver // of the latest such request

	needs    int // bytes to reserve for large states; 0 if its states are small
	reserved int // bytes that the lane holds of Limits.ReservedBytes

	dueAt      Time // when the backoff ends
	timerIndex int  // in Scheduler.backedOff
}

// enqueue puts a lane in line: for a reservation if it needs one, and else for a batch.
func (s *Scheduler[S, C]) enqueue(l *lane[S, C]) {
	l.missing = false
	switch kind := l.neededKind(); {
	case l.needs > 0 && l.reserved == 0:
		l.state, s.unfunded = laneUnfunded, append(s.unfunded, l)
	case l.group != nil:
		s.enqueueInGroup(l)
	case l.state == laneDetached:
		l.state, s.ready[kind].finished = laneReady, append(s.ready[kind].finished, l)
	default:
		l.state, s.ready[kind].others = laneReady, append(s.ready[kind].others, l)
	}
}

func (l *lane[S, C]) neededKind() Kind {
	if l.commands[0].Seq <= l.session.suspectsThrough {
		return Suspect
	}
	return l.kind
}

// sideline makes a lane that may wait for long take little memory and no read-ahead.
func (s *Scheduler[S, C]) sideline(l *lane[S, C]) {
	s.setLagging(l, true)
	if !l.keepFirst {
		s.parkIfOverBudget(l, &l.commands[0])
	}
}

// fundLanes gives reservations to the lanes that have waited longest.
func (s *Scheduler[S, C]) fundLanes() {
	for l := s.unfunded.first(); l != nil; l = s.unfunded.first() {
		if s.usage.ReservedBytes > 0 && s.usage.ReservedBytes+l.needs > s.limits.ReservedBytes {
			return
		}
		s.unfunded.dropFirst()
		l.reserved = l.needs
		s.usage.ReservedBytes += l.reserved
		s.enqueue(l)
	}
}

func (s *Scheduler[S, C]) endReservation(l *lane[S, C]) {
	s.usage.ReservedBytes -= l.reserved
	l.reserved = 0
}

// backOff makes a lane wait. The scheduler's timer is what counts: NATS also
// delivers a nak'ed command again, but forgets the delay in a takeover.
func (s *Scheduler[S, C]) backOff(now Time, l *lane[S, C], w Wait) {
	if l.wait(now, w) || l.hurried && l.waiver.Seq == l.commands[0].Seq {
		s.enqueue(l)
		return
	}
	s.sideline(l)
	l.state, l.dueAt = laneBackedOff, now+w.Delay
	heap.Push(&s.backedOff, l)
}

// account books a command in (sign +1) or out (sign -1).
func (s *Scheduler[S, C]) account(l *lane[S, C], c Queued[C], sign int) {
	bytes := sign * int(c.Bytes)
	l.bytes += bytes
	l.session.Unacked += sign
	l.session.Changes++
	if !l.lagging {
		s.countReadAhead(l.session, readAhead{commands: sign, bytes: bytes})
	}
	if c.Command != nil {
		s.usage.CommandBytes += bytes
	} else {
		l.parked += sign
	}
}

func (s *Scheduler[S, C]) setLagging(l *lane[S, C], lagging bool) {
	if l.lagging == lagging {
		return
	}
	l.lagging = lagging
	sign := 1
	if lagging {
		sign = -1
		for i := len(l.commands) - 1; i > 0; i-- {
			s.parkIfOverBudget(l, &l.commands[i])
		}
	}
	s.countReadAhead(l.session, readAhead{commands: sign * len(l.commands), bytes: sign * l.bytes})
}

func (s *Scheduler[S, C]) parkIfOverBudget(l *lane[S, C], c *Queued[C]) {
	if c.Command != nil && !c.Pinned && s.usage.CommandBytes > s.limits.ParkAboveBytes {
		c.Command = nil
		s.usage.CommandBytes -= int(c.Bytes)
		l.parked++
	}
}

// A laneList holds lanes, oldest first. Those of closed sessions are removed
// only when they reach the front.
type laneList[S comparable, C any] []*lane[S, C]

func (list *laneList[S, C]) first() *lane[S, C] {
	for len(*list) > 0 {
		if l := (*list)[0]; !l.session.closed {
			return l
		}
		list.dropFirst()
	}
	return nil
}

func (list *laneList[S, C]) dropFirst() { (*list)[0], *list = nil, (*list)[1:] }

// readyLanes wait for a batch. Those whose detached calls have finished go
// first, since their decisions take memory until they are committed.
type readyLanes[S comparable, C any] struct{ finished, others laneList[S, C] }

// next returns the list to take a lane from, or nil if there is no lane.
func (r *readyLanes[S, C]) next() *laneList[S, C] {
	switch {
	case r.finished.first() != nil:
		return &r.finished
	case r.others.first() != nil:
		return &r.others
	}
	return nil
}

// timers is a [heap.Interface] of lanes, by the end of their backoff.
type timers[S comparable, C any] []*lane[S, C]

func (t timers[S, C]) Len() int { return len(t) }

func (t timers[S, C]) Less(i, j int) bool {
	return t[i].dueAt < t[j].dueAt || t[i].dueAt == t[j].dueAt && t[i].commands[0].Seq < t[j].commands[0].Seq
}

func (t timers[S, C]) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].timerIndex, t[j].timerIndex = i, j
}

func (t *timers[S, C]) Push(item any) {
	l := item.(*lane[S, C])
	l.timerIndex, *t = len(*t), append(*t, l)
}

func (t *timers[S, C]) Pop() any {
	last := len(*t) - 1
	l := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return l
}
