package runner

import (
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// A scheduler keeps the lanes, and hands those that are ready to batches. It
// has no goroutine: whoever changes its state starts the batches that are due.
// One mutex guards it, every lane, and each session's ledger.
type scheduler struct {
	start    func(*batch)       // runs a batch in the background, then calls finish
	detached func(*lane, *call) // waits in the background for a call, then calls rejoin

	mu               sync.Mutex
	sessions         int
	memory           int // the weight of the commands that are not parked
	calls, callBytes int // detached calls, and their bodies
	running          map[*batch]bool

	readAhead // of all sessions

	// Lanes that are ready, oldest first, and the batches running, by kind.
	ready [batchKinds][]*lane
	busy  [batchKinds]int

	held    bool  // by an operator
	outage  error // why the latest batch could not be run; nil once one has been
	resting bool  // until the next probe of the outage
	probes  *backoff.ExponentialBackOff
	resumed instant // when the latest outage or hold ended
}

type batchKind int

const (
	shared  batchKind = iota // many lanes, for a slice of time
	blocked                  // one command whose head was locked, so that no other waits with it
	solo                     // one slow command that contention would starve, for as long as it takes
	suspect                  // one command that may kill the process, for as long as it takes
	batchKinds
)

// batchesAtOnce limits the batches of each kind. There are two shared ones so
// that one decides while the other commits.
var batchesAtOnce = [batchKinds]int{shared: 2, blocked: 4, solo: 4, suspect: 1}

// add queues a command that has just been delivered.
func (s *scheduler) add(from *session, key string, t ticket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from.closed {
		return
	}
	l, known := from.lanes[key]
	if !known {
		l = &lane{key: key, session: from}
		from.lanes[key] = l
	}
	if l.lagging && !t.pinned && s.memory > parkAboveBytes {
		t.command = nil
	}
	s.account(l, t, +1)
	woken := l.push(t)
	if woken {
		l.timer.Stop()
	}
	if woken || !known {
		s.makeReady(l)
		s.dispatch()
	}
}

// account books a ticket in (+1) or out (-1).
func (s *scheduler) account(l *lane, t ticket, sign int) {
	weight := sign * int(t.weight)
	l.bytes += weight
	l.session.unacked += sign
	l.session.changes++
	if !l.lagging {
		s.countAhead(l.session, sign, weight)
	}
	if t.command != nil {
		s.memory += weight
	} else {
		l.parked += sign
	}
}

func (s *scheduler) makeReady(l *lane) {
	kind := l.kind
	if l.tickets[0].seq <= l.session.suspectsThrough {
		kind = suspect
	}
	l.state, l.missing = laneReady, false
	s.ready[kind] = append(s.ready[kind], l)
}

// dispatch starts as many batches as the limits allow.
func (s *scheduler) dispatch() {
	if s.held || s.resting || s.calls >= maxDetached || s.callBytes >= maxDetachedBytes {
		return
	}
	for kind := range batchKinds {
		// During an outage, one batch at a time is the probe.
		for len(s.ready[kind]) > 0 && s.busy[kind] < batchesAtOnce[kind] && (s.outage == nil || len(s.running) == 0) {
			if b := s.form(kind); len(b.runs) > 0 {
				s.busy[kind]++
				s.running[b] = true
				b.progressed.Store(int64(now()))
				s.start(b)
			}
		}
	}
}

// form takes the oldest ready lanes of a kind, up to the limits of a batch.
func (s *scheduler) form(kind batchKind) *batch {
	b := &batch{kind: kind}
	room, bytes, fetches := maxBatchCommands, maxBatchBytes, maxBatchFetches
	if kind != shared {
		room = 1
	}
	for len(s.ready[kind]) > 0 && room > 0 && bytes > 0 && fetches > 0 {
		l := s.ready[kind][0]
		s.ready[kind][0], s.ready[kind] = nil, s.ready[kind][1:]
		if l.session.closed {
			continue
		}
		n := 0
		for ; n < len(l.tickets) && (l.stride == 0 || n < l.stride) && room > 0 && bytes > 0 && fetches > 0; n++ {
			room--
			bytes -= int(l.tickets[n].weight)
			if l.tickets[n].command == nil {
				fetches--
			}
		}
		l.state = laneTaken
		l.session.batches++
		// Arrivals only append to a taken lane, so the batch may read these
		// tickets without the lock.
		b.runs = append(b.runs, &run{lane: l, tickets: l.tickets[:n:n], spell: l.spell.from(s.resumed), waits: l.waits})
	}
	return b
}

// finish takes back a batch's lanes. Outage is why the batch had to stop, if it had to.
func (s *scheduler) finish(b *batch, outage error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy[b.kind]--
	delete(s.running, b)
	var last *session
	for _, r := range b.runs {
		from := r.lane.session
		from.batches--
		if !from.closed {
			s.takeBack(r)
		}
		if from != last || from.batches == 0 {
			from.poke()
		}
		last = from
	}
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
	s.countAhead(l.session, sign*len(l.tickets), sign*l.bytes)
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

// setOutage records how the latest batch went. During an outage the scheduler
// rests, with backoff, and then lets one batch through as a probe.
func (s *scheduler) setOutage(err error) {
	if err == nil && s.outage != nil && !s.resting {
		s.outage, s.resumed = nil, now()
		s.probes.Reset()
	}
	if err == nil || s.resting {
		return
	}
	s.outage, s.resting = err, true
	time.AfterFunc(s.probes.NextBackOff(), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.resting = false
		if s.dispatch(); len(s.running) == 0 {
			s.setOutage(nil) // no work is left to fail
		}
	})
}

// setHeld follows an operator's pause and resume.
func (s *scheduler) setHeld(held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held && !held {
		s.resumed = now()
	}
	s.held = held
	s.dispatch()
}
