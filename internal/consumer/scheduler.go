package consumer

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

	readAhead            // of all sessions
	hungry    []*session // that wait for their turn to pull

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
	s.countAhead(from, 0, 0, -min(from.owed, 1))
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
		s.countAhead(l.session, sign, weight, 0)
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
