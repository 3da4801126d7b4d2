package scheduler

import "container/heap"

// SessionStatus is the scheduler's account of one session.
type SessionStatus struct {
	Unacked int    // commands that have been delivered and not acked
	Changes uint64 // deliveries and acks so far
	Taken   int    // lanes that are in running batches
}

type session[S comparable, C any] struct {
	SessionStatus
	name   S
	lanes  map[string]*lane[S, C]
	share  float64
	closed bool

	// suspectsThrough is the last sequence of the commands that earlier owners
	// may have died on. It is 0 if there are none.
	suspectsThrough uint64

	readAhead
	backlog       int  // commands that wait in the server, as of WantPull
	wantsSince    Time // when the session joined Scheduler.pullQueue
	deepPullBytes int  // of the deep pull in flight
}

// Open adds a session, whose partition is a share of the service's. Its commands
// up to the sequence suspectsThrough run one at a time, until [Scheduler.ClearSuspects].
func (s *Scheduler[S, C]) Open(name S, share float64, suspectsThrough uint64) {
	s.sessions[name] = &session[S, C]{name: name, lanes: map[string]*lane[S, C]{}, share: share, suspectsThrough: suspectsThrough}
	s.share += share
}

// Deliver queues a command in the lane that key names, whose group may be "".
// A session must deliver its commands in the order of the stream, and each only once.
func (s *Scheduler[S, C]) Deliver(name S, key, group string, c Queued[C]) {
	from := s.sessions[name]
	if from == nil {
		return
	}
	l, known := from.lanes[key]
	if !known {
		l = &lane[S, C]{key: key, session: from, group: s.group(group)}
		from.lanes[key] = l
	}
	if l.lagging && !c.Pinned && s.usage.CommandBytes > s.limits.ParkAboveBytes {
		c.Command = nil
	}
	s.account(l, c, +1)
	s.countReadAhead(from, readAhead{expected: -min(from.expected, 1)})
	woken := l.push(c)
	if woken {
		heap.Remove(&s.backedOff, l.timerIndex)
	}
	if woken || !known {
		s.enqueue(l)
	}
}

// Close forgets a session's commands, which stay in the stream, unacked. The
// session appears in [Effects.Drained] once none of its lanes is in a batch.
func (s *Scheduler[S, C]) Close(name S) {
	from := s.sessions[name]
	if from == nil {
		return
	}
	for _, l := range from.lanes {
		for _, c := range l.commands {
			s.account(l, c, -1)
		}
		switch l.state {
		case laneBackedOff:
			heap.Remove(&s.backedOff, l.timerIndex)
		case laneReady, laneUnfunded:
			s.endReservation(l)
			l.commands = nil // the lane stays in its list for a while
		case laneTaken, laneDetached: // the reservation is in use until the lane comes back
		}
	}
	delete(s.sessions, name)
	s.share = max(s.share-from.share, 0)
	from.closed, from.lanes = true, nil
	s.endPull(from)
	if from.Taken == 0 {
		s.drained = append(s.drained, name)
	}
}

// Session reports on an open session.
func (s *Scheduler[S, C]) Session(name S) SessionStatus {
	if from := s.sessions[name]; from != nil {
		return from.SessionStatus
	}
	return SessionStatus{}
}

// ClearSuspects reports whether each of a session's commands up to seq has been
// acked, or has been tried and is backing off, or is queued behind one that is.
// If so, they are no longer suspects.
func (s *Scheduler[S, C]) ClearSuspects(name S, seq uint64) bool {
	from := s.sessions[name]
	if from == nil {
		return false
	}
	for _, l := range from.lanes {
		if l.state != laneBackedOff && l.commands[0].Seq <= seq {
			return false
		}
	}
	from.suspectsThrough = 0
	return true
}
