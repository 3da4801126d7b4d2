package consumer

import "time"

// A ledger is the scheduler's account of one session.
type ledger struct {
	lanes   map[string]*lane
	unacked int
	changes uint64 // deliveries and settlements so far
	batches int    // lanes that running batches have taken
	closed  bool

	readAhead

	// suspectsThrough is the last sequence of the commands that earlier owners
	// may have died on. It is 0 if there are none.
	suspectsThrough uint64
}

func (s *scheduler) open(from *session, suspectsThrough uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions++
	from.ledger = ledger{lanes: map[string]*lane{}, suspectsThrough: suspectsThrough}
}

// close forgets a session's commands. They stay in the stream, unacked.
func (s *scheduler) close(from *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from.closed {
		return
	}
	s.sessions--
	for _, l := range from.lanes {
		if l.state == laneWaiting {
			l.timer.Stop()
		}
		for _, t := range l.tickets {
			s.account(l, t, -1)
		}
	}
	from.closed, from.lanes = true, nil
	s.grant(from, 0)
}

// ledgerOf returns a copy of a session's ledger, without its lanes.
func (s *scheduler) ledgerOf(from *session) ledger {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := from.ledger
	l.lanes = nil
	return l
}

// outlived reports whether each of a session's commands up to seq has been
// settled, or has been tried and is waiting, or waits behind one that is. If so
// they are no longer suspects.
func (s *scheduler) outlived(from *session, seq uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range from.lanes {
		if l.state != laneWaiting && l.tickets[0].seq <= seq {
			return false
		}
	}
	from.suspectsThrough = 0
	return true
}

// A status is the scheduler as health checks and metrics see it.
type status struct {
	sessions, memory, detached int
	held                       bool
	outage                     error
	oldestBatch                time.Duration
}

func (s *scheduler) status() status {
	s.mu.Lock()
	defer s.mu.Unlock()
	st := status{sessions: s.sessions, memory: s.memory, detached: s.calls, held: s.held, outage: s.outage}
	for b := range s.running {
		st.oldestBatch = max(st.oldestBatch, time.Duration(now()-instant(b.progressed.Load())))
	}
	return st
}
