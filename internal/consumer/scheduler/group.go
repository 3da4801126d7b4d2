package scheduler

import (
	"math"
	"slices"
	"time"
)

const (
	batchesPerGroup = 2

	// A group's bucket holds the calls of burstTime, so that they can share a batch.
	burstTime = 50 * time.Millisecond

	// Each call that finds its service unavailable adds one to a group's score,
	// and each that gets through halves it. From probingScore on, the group
	// makes one call every probeEvery, and at most probesAtOnce together.
	probingScore = 32
	probeEvery   = 100 * time.Millisecond
	probesAtOnce = 4
)

// GroupLimits bound the calls of a group: the lanes of one reaction.
type GroupLimits struct {
	Concurrency int // calls at once in this replica

	// The whole service makes at most Rate calls in Per, and a replica makes
	// the share of them that it has of the partitions. A Rate of 0 is no limit.
	Rate int
	Per  time.Duration
}

// A group's lanes have batches of their own, so that commands never wait for
// the outside world. Each batch is lent some of the group's slots and tokens.
type group[S comparable, C any] struct {
	GroupLimits
	name string

	finished laneList[S, C] // lanes whose call has ended, and only needs committing
	untried  laneList[S, C]
	retries  laneList[S, C] // lanes whose latest call found the service unavailable
	turn     int            // of the choice between untried and retries

	batches   int
	slotsUsed int // by batches and detached calls
	takeLimit int // how many lanes a batch may take, so that few are loaded in vain
	tokens    bucket
	probes    bucket
	score     int

	paused bool
	slow   bool // its lanes are lagging
}

// AddGroup declares a group. It must come before any delivery to the group.
func (s *Scheduler[S, C]) AddGroup(name string, limits GroupLimits) {
	s.groups = append(s.groups, &group[S, C]{GroupLimits: limits, name: name, takeLimit: limits.Concurrency, slow: limits.Rate > 0})
}

// SetGroupPaused follows an operator's pause and resume of one group.
func (s *Scheduler[S, C]) SetGroupPaused(name string, paused bool) {
	g := s.group(name)
	if g.paused != paused {
		g.paused = paused
		s.setSlow(g, paused || g.Rate > 0)
	}
}

func (s *Scheduler[S, C]) group(name string) *group[S, C] {
	for _, g := range s.groups {
		if g.name == name {
			return g
		}
	}
	return nil
}

func (g *group[S, C]) probing() bool { return g.score >= probingScore }

func (s *Scheduler[S, C]) enqueueInGroup(l *lane[S, C]) {
	g, finished := l.group, l.state == laneDetached
	l.state = laneReady
	switch {
	case finished:
		g.finished = append(g.finished, l)
		return
	case l.freeWaits > 0:
		g.retries = append(g.retries, l)
	default:
		g.untried = append(g.untried, l)
	}
	if g.slow {
		s.sideline(l)
	}
}

// keepPlaces puts the lanes that a batch did not get to back at the front of their group.
func (s *Scheduler[S, C]) keepPlaces(g *group[S, C], lanes []*lane[S, C]) {
	for _, l := range lanes {
		l.state = laneReady
		if g.slow {
			s.sideline(l)
		}
	}
	g.untried = slices.Insert(g.untried, 0, lanes...)
}

// setSlow keeps the lanes of a group that is held back from filling the read-ahead.
func (s *Scheduler[S, C]) setSlow(g *group[S, C], slow bool) {
	if slow && !g.slow {
		for _, l := range g.untried {
			if !l.session.closed {
				s.sideline(l)
			}
		}
	}
	g.slow = slow
}

// formGroupBatches gives the groups their turns, and says when to come back for tokens.
func (s *Scheduler[S, C]) formGroupBatches(now Time, batches []*Batch[S, C]) (_ []*Batch[S, C], wakeAt Time) {
	wakeAt = Never
	first := s.nextGroup
	for i := range s.groups {
		g := s.groups[(first+i)%len(s.groups)]
		for g.batches < batchesPerGroup && s.mayStart(Grouped) {
			b, dueAt := s.formGroupBatch(now, g)
			if b == nil {
				wakeAt = min(wakeAt, dueAt)
				break
			}
			batches, s.nextGroup = append(batches, b), (first+i+1)%len(s.groups)
		}
	}
	return batches, wakeAt
}

// formGroupBatch returns a batch or, if only a token is missing, when there will be one.
func (s *Scheduler[S, C]) formGroupBatch(now Time, g *group[S, C]) (_ *Batch[S, C], dueAt Time) {
	if g.finished.first() == nil && g.untried.first() == nil && g.retries.first() == nil {
		return nil, Never
	}
	slots, calls, dueAt := g.allowance(now, s.share)
	b := &Batch[S, C]{Kind: Grouped, group: g}
	room, lanes := s.newRoom(), 0
	lanesWait := g.untried.first() != nil || g.retries.first() != nil
	for room.left() {
		list := &g.finished
		if list.first() == nil {
			if slots == 0 || lanes >= min(g.takeLimit, calls) {
				break
			}
			list = g.nextList()
		}
		l := list.first()
		if l == nil {
			break
		}
		// A command that needs a batch of its own waits until it can have one.
		kind := l.neededKind()
		if kind != Shared && (len(b.Work) > 0 || !s.mayStart(kind)) {
			break
		}
		if kind != Shared {
			b.Kind, room.commands = kind, 1
		}
		if list != &g.finished {
			lanes++
		} else if lanesWait {
			l.takeLimit = 1 // or a lane that is always in a call would never give its slot up
		}
		list.dropFirst()
		b.Work = append(b.Work, s.take(l, &room))
	}
	if len(b.Work) == 0 {
		return nil, dueAt
	}
	b.Slots = min(slots, len(b.Work))
	if b.Slots > 0 {
		b.Calls = min(calls, s.limits.BatchCommands)
	}
	b.lent = b.Calls
	g.tokens.take(b.Calls)
	if g.probing() {
		g.probes.take(b.Calls)
	}
	g.slotsUsed += b.Slots
	g.batches++
	s.running[b.Kind]++
	return b, Never
}

// allowance returns how many calls the group's next batch may make at once, and
// in all. If it lacks a token, dueAt is when it will have one.
func (g *group[S, C]) allowance(now Time, share float64) (slots, calls int, dueAt Time) {
	if g.paused {
		return 0, 0, Never
	}
	// A batch gets half of the slots, so that one can call while the other commits.
	slots, calls = min(g.Concurrency-g.slotsUsed, (g.Concurrency+1)/2), math.MaxInt
	if g.Rate > 0 {
		// A full bucket is part of the rate, so that no period of Per sees more than Rate calls.
		rate := float64(g.Rate) * share
		burst := max(math.Floor(rate*min(float64(burstTime)/float64(g.Per), 0.5)), 1)
		calls, dueAt = g.tokens.fill(now, (rate-burst+1)/float64(g.Per), burst)
	}
	if g.probing() {
		probes, probeAt := g.probes.fill(now, 1/float64(probeEvery), 1)
		slots, calls, dueAt = min(slots, probesAtOnce-g.slotsUsed), min(calls, probes), max(dueAt, probeAt)
	}
	if calls > 0 || slots <= 0 {
		dueAt = Never
	}
	return max(slots, 0), calls, dueAt
}

// nextList takes turns between the lanes that are untried and those that are
// retried. While calls find their service unavailable, the newest untried lane gets turns
// too, so that no number of stuck aggregates keeps a healthy one waiting.
func (g *group[S, C]) nextList() *laneList[S, C] {
	g.turn++
	if g.untried.first() == nil || g.turn%3 == 0 && g.retries.first() != nil {
		return &g.retries
	}
	if list := g.untried; g.score > 0 && g.turn%3 == 1 {
		newest := list[len(list)-1]
		copy(list[1:], list)
		list[0] = newest
	}
	return &g.untried
}

// finishGroupBatch takes back what a batch was lent, and learns from how far it got.
func (s *Scheduler[S, C]) finishGroupBatch(b *Batch[S, C]) {
	g := b.group
	g.batches--
	g.slotsUsed -= b.Slots
	g.tokens.take(-b.Calls)
	if b.Calls == b.lent && b.lent > 0 { // it made no call, so it was no probe
		g.probes.take(-1)
	}
	acked, reached, complete := 0, 0, true
	for i := range b.Work {
		w := &b.Work[i]
		r := &w.Result
		acked += r.Acked
		complete = complete && (r.Acked == len(w.Commands) || r.Wait != nil)
		if r.Acked > 0 || r.Wait != nil || r.Detached {
			reached++
		}
		if r.Acked > 0 {
			g.score /= 2
		}
		if r.FreeWait {
			g.score = min(g.score+1, probingScore)
		}
		if r.Detached {
			g.slotsUsed++
		}
	}
	if complete {
		g.takeLimit = min(max(g.takeLimit, 4*len(b.Work)), s.limits.BatchCommands)
	} else {
		g.takeLimit = max(reached, 1, b.Slots)
	}
	s.setSlow(g, g.paused || g.Rate > 0 || g.probing() || !complete && !s.busy(acked))
}

// A bucket is a token bucket.
type bucket struct {
	tokens float64
	at     Time // of the latest fill
}

// fill adds the tokens that have accrued, and returns how many whole ones there
// are. If there is none, dueAt is when there will be.
func (b *bucket) fill(now Time, perNanosecond, capacity float64) (tokens int, dueAt Time) {
	b.tokens, b.at = min(max(b.tokens, 0)+float64(now-b.at)*perNanosecond, capacity), now
	switch {
	case b.tokens >= 1:
		return int(b.tokens), 0
	case perNanosecond <= 0:
		return 0, Never
	}
	return 0, now + Time(min((1-b.tokens)/perNanosecond, float64(time.Hour))) + 1
}

func (b *bucket) take(n int) { b.tokens -= float64(n) }
