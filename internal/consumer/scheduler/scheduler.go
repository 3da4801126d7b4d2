// Package scheduler decides which commands a replica works on, and when. It keeps
// each aggregate's commands in order, forms batches, times backoffs, and holds
// pulls, commands and states within their memory budgets.
//
// A [Scheduler] is a state machine with no locks, timers, callbacks or I/O. Its
// owner gives it an input by calling a method, then calls [Scheduler.Poll] and
// carries out the [Effects]. The same inputs at the same times give the same effects.
package scheduler

import (
	"container/heap"
	"time"
)

// A Time is a reading of a monotonic clock. It is a third the size of a
// time.Time, which matters because every queued command has one.
type Time = time.Duration

// Limits are a replica's budgets.
type Limits struct {
	BatchCommands int
	BatchBytes    int
	BatchFetches  int // parked commands in a batch, each of which costs a request

	// OverlapAfter is how long a shared batch runs alone, unless there is a backlog.
	OverlapAfter time.Duration

	// ReadAheadCommands and ReadAheadBytes are about how much is pulled before
	// it is needed, over all sessions. Lagging lanes do not count.
	ReadAheadCommands int
	ReadAheadBytes    int

	// A session with a backlog makes deep pulls, in its turn, which together ask
	// for at most DeepPullsBytes. Any other session keeps a standing pull open.
	DeepPull       PullSize
	DeepPullsBytes int
	StandingPull   PullSize

	// ParkAboveBytes is how much the commands in memory may weigh before those
	// in lagging lanes are parked.
	ParkAboveBytes int

	// No batch starts while DetachedCalls calls, or calls that hold
	// DetachedBytes, are still running after their batch has ended.
	DetachedCalls int
	DetachedBytes int

	// ReservedBytes is what the lanes with large states may use together. A lane
	// that needs more than this runs when no other has a reservation.
	ReservedBytes int
}

// During an outage, the delay between probes doubles from firstProbe to slowestProbe.
const (
	firstProbe   = 50 * time.Millisecond
	slowestProbe = time.Second
)

// A Scheduler holds the commands of one replica. S names a session, which is one
// reader of one partition, and C is a command. The scheduler looks into neither.
type Scheduler[S comparable, C any] struct {
	limits   Limits
	sessions map[S]*session[S, C]

	// Each lane is in one of these or in its group, or is with a batch or a detached call.
	ready     [kinds]readyLanes[S, C]
	unfunded  laneList[S, C] // lanes that wait for a reservation
	backedOff timers[S, C]

	groups    []*group[S, C]
	nextGroup int     // whose turn it is
	share     float64 // of the service's partitions that the sessions read

	running [kinds]int     // batches
	shared  []*Batch[S, C] // those of that kind, oldest first
	usage   Usage

	readAhead                  // of all sessions
	pullQueue []*session[S, C] // sessions that want to pull, oldest first
	pullsDue  Time             // when pullQueue must be looked at again

	paused     bool // by an operator
	outage     bool // the latest batch could not be run
	probeDelay time.Duration
	probeAt    Time // during an outage, no batch starts before this
	resumedAt  Time // when the latest outage or pause ended

	drained []S // for the next Effects
}

// Usage is how much of each budget is in use.
type Usage struct {
	CommandBytes  int // of the commands that are not parked
	DeepPullBytes int // that the deep pulls in flight may bring
	DetachedCalls int
	DetachedBytes int
	ReservedBytes int
}

// Effects are what the scheduler asks its owner to do.
type Effects[S comparable, C any] struct {
	Batches []*Batch[S, C] // to run, and then give to Finish
	Pulls   []Pull[S]      // to send, and then follow with WantPull
	Drained []S            // closed sessions whose last batch has finished

	// WakeAt is when Poll must be called again if no input comes first, or Never.
	WakeAt Time
}

// Never is later than any time.
const Never Time = 1<<63 - 1

// New returns a Scheduler with no sessions.
func New[S comparable, C any](limits Limits) *Scheduler[S, C] {
	return &Scheduler[S, C]{limits: limits, sessions: map[S]*session[S, C]{}, pullsDue: Never}
}

// Poll ends the waits that are over, and returns the work that may start now.
func (s *Scheduler[S, C]) Poll(now Time) Effects[S, C] {
	for len(s.backedOff) > 0 && s.backedOff[0].dueAt <= now {
		s.enqueue(heap.Pop(&s.backedOff).(*lane[S, C]))
	}
	s.fundLanes()
	batches, wakeAt := s.formBatches(now)
	pulls := s.grantPulls(now)
	effects := Effects[S, C]{Batches: batches, Pulls: pulls, Drained: s.drained, WakeAt: min(wakeAt, s.pullsDue)}
	s.drained = nil
	if s.outage && now >= s.probeAt && s.idle() {
		s.endOutage(now) // no work is left to fail
	}
	if len(s.backedOff) > 0 {
		effects.WakeAt = min(effects.WakeAt, s.backedOff[0].dueAt)
	}
	return effects
}

// SetPaused follows an operator's pause and resume.
func (s *Scheduler[S, C]) SetPaused(now Time, paused bool) {
	if s.paused && !paused {
		s.resumedAt = now
	}
	s.paused = paused
}

// Status is the scheduler as health checks and metrics see it.
type Status struct {
	Usage
	Sessions       int
	Paused, Outage bool
}

// Status reports on the whole replica.
func (s *Scheduler[S, C]) Status() Status {
	return Status{Usage: s.usage, Sessions: len(s.sessions), Paused: s.paused, Outage: s.outage}
}

func (s *Scheduler[S, C]) idle() bool { return s.running == [kinds]int{} }

// noteOutage records how a batch went. After a failure the scheduler backs off,
// and then lets one batch through as a probe. A batch that ends during the
// backoff began before it, and so says nothing new.
func (s *Scheduler[S, C]) noteOutage(now Time, failed bool) {
	switch {
	case s.outage && now < s.probeAt:
	case failed:
		s.probeDelay = min(max(2*s.probeDelay, firstProbe), slowestProbe)
		s.outage, s.probeAt = true, now+s.probeDelay
	case s.outage:
		s.endOutage(now)
	}
}

func (s *Scheduler[S, C]) endOutage(now Time) {
	s.outage, s.probeDelay, s.resumedAt = false, 0, now
}
