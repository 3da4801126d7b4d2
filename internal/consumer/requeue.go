package consumer

import "time"

// finish takes back a batch's lanes. Outage is why the batch had to stop, if it had to.
func (s *scheduler) finish(b *batch, outage error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy[b.kind]--
	delete(s.running, b)
	for _, r := range b.runs {
		from := r.lane.session
		from.batches--
		if !from.closed {
			s.takeBack(r)
		}
		if from.batches == 0 {
			from.poke()
		}
	}
	s.pokeHungry()
	s.setOutage(outage)
	s.dispatch()
}

func (s *scheduler) takeBack(r *run) {
	l := r.lane
	for _, t := range l.tickets[:r.settled] {
		s.account(l, t, -1)
	}
	l.drop(r.settled)
	if len(l.tickets) == 0 {
		delete(l.session.lanes, l.key)
		return
	}
	if r.settled > 0 {
		l.waits = 0
	}
	l.kind = r.next
	s.keepFirst(l, r)

	cut := r.hold != nil || r.pending != nil || r.next != shared
	switch {
	case cut:
		l.stride = 2*r.settled + 1
	case l.stride > 0 && r.settled >= l.stride:
		l.stride = min(l.stride*4, maxBatchCommands)
	}
	switch brisk := r.settled >= briskCommands; {
	case r.hold != nil, cut && !brisk:
		s.setLagging(l, true)
	case brisk && l.parked == 0:
		s.setLagging(l, false)
	}

	switch {
	case r.pending != nil:
		l.state = laneDetached
		s.calls++
		s.callBytes += len(r.pending.input.Body)
		s.detached(l, r.pending)
	case r.hold != nil:
		s.hold(l, *r.hold, r.waited)
	default:
		s.makeReady(l)
	}
}

// keepFirst puts back the first command that the batch left, if it was parked:
// the command may now hold a call or a new identity.
func (s *scheduler) keepFirst(l *lane, r *run) {
	if first := &l.tickets[0]; first.command == nil && r.settled < len(r.commands) && r.commands[r.settled] != nil {
		first.command = r.commands[r.settled]
		s.memory += int(first.weight)
		l.parked--
	}
}

func (s *scheduler) setLagging(l *lane, lagging bool) {
	if l.lagging == lagging {
		return
	}
	sign := 1
	if l.lagging = lagging; lagging {
		sign = -1
		for i := len(l.tickets) - 1; i > 0; i-- {
			s.parkIfShort(l, &l.tickets[i])
		}
	}
	s.countAhead(l.session, sign*len(l.tickets), sign*l.bytes, 0)
}

func (s *scheduler) parkIfShort(l *lane, t *ticket) {
	if t.command != nil && !t.pinned && s.memory > parkAboveBytes {
		t.command = nil
		s.memory -= int(t.weight)
		l.parked++
	}
}

// hold makes a lane wait. The timer is what counts: NATS also delivers the
// nak'ed command again, but after a takeover it has forgotten the delay.
func (s *scheduler) hold(l *lane, h hold, unspent bool) {
	if unspent {
		l.waits++
	}
	if l.wait(h, now()) {
		s.makeReady(l)
		return
	}
	s.parkIfShort(l, &l.tickets[0])
	l.state = laneWaiting
	var timer *time.Timer
	timer = time.AfterFunc(h.delay, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.state == laneWaiting && l.timer == timer {
			s.makeReady(l)
			s.dispatch()
		}
	})
	l.timer = timer
}

// rejoin takes back a lane whose detached call has ended.
func (s *scheduler) rejoin(l *lane, k *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls--
	s.callBytes -= len(k.input.Body)
	if !l.session.closed {
		s.makeReady(l)
	}
	s.dispatch()
}
