package scheduler

import (
	"slices"
	"time"
)

// overdueAfter is how long a session with a backlog waits for its turn before it
// may pull a little anyway. Slow work in other sessions then cannot shut it out.
const overdueAfter = time.Second

// A PullSize limits one request for messages.
type PullSize struct{ Commands, Bytes int }

// A Pull lets a session ask the server for messages.
type Pull[S comparable] struct {
	Session S
	PullSize

	// Deep means that the messages are known to be there, and that the pull
	// holds a share of the budget until it ends. It must not be left waiting.
	Deep bool
}

// readAhead counts the commands in lanes that are not lagging.
type readAhead struct {
	commands, bytes int
	expected        int // further commands that deep pulls are about to bring
}

func (s *Scheduler[S, C]) countReadAhead(from *session[S, C], change readAhead) {
	for _, r := range [...]*readAhead{&s.readAhead, &from.readAhead} {
		r.commands += change.commands
		r.bytes += change.bytes
		r.expected += change.expected
	}
}

// SetStandingPull changes [Limits.StandingPull], which depends on how many sessions there may be.
func (s *Scheduler[S, C]) SetStandingPull(size PullSize) { s.limits.StandingPull = size }

// WantPull says that a session has no pull in flight, and that backlog commands
// wait for it in the server.
func (s *Scheduler[S, C]) WantPull(now Time, name S, backlog int) {
	if from := s.sessions[name]; from != nil {
		s.endPull(from)
		from.backlog, from.wantsSince = backlog, now
		s.pullQueue = append(s.pullQueue, from)
	}
}

// endPull gives back what a session's pull held, and its place in the queue.
func (s *Scheduler[S, C]) endPull(from *session[S, C]) {
	s.countReadAhead(from, readAhead{expected: -from.expected})
	s.usage.DeepPullBytes -= from.deepPullBytes
	from.deepPullBytes = 0
	s.pullQueue = slices.DeleteFunc(s.pullQueue, func(queued *session[S, C]) bool { return queued == from })
	s.pullsDue = 0
}

// grantPulls lets sessions pull, oldest first. Those with a backlog take turns
// at deep pulls, so that a batch comes from few partitions and updates few heads.
func (s *Scheduler[S, C]) grantPulls(now Time) (pulls []Pull[S]) {
	if now < s.pullsDue {
		return nil
	}
	s.pullQueue = slices.DeleteFunc(s.pullQueue, func(from *session[S, C]) bool {
		pull, granted := s.nextPull(now, from)
		if !granted {
			return false
		}
		if pull.Deep {
			from.deepPullBytes = pull.Bytes
			s.usage.DeepPullBytes += pull.Bytes
			s.countReadAhead(from, readAhead{expected: pull.Commands})
		}
		pulls = append(pulls, pull)
		return true
	})
	s.pullsDue = Never
	if len(s.pullQueue) > 0 {
		s.pullsDue = now + overdueAfter
	}
	return pulls
}

func (s *Scheduler[S, C]) nextPull(now Time, from *session[S, C]) (_ Pull[S], granted bool) {
	limits := &s.limits
	hasRoom := s.commands+s.expected < limits.ReadAheadCommands && s.bytes < limits.ReadAheadBytes
	holdsLittle := from.commands < limits.StandingPull.Commands && from.bytes < limits.StandingPull.Bytes
	if from.backlog == 0 {
		return Pull[S]{Session: from.name, PullSize: limits.StandingPull}, hasRoom || holdsLittle
	}
	pull := Pull[S]{Session: from.name, PullSize: limits.DeepPull, Deep: true}
	pull.Commands = min(pull.Commands, from.backlog)
	switch {
	case s.usage.DeepPullBytes > 0 && s.usage.DeepPullBytes+pull.Bytes > limits.DeepPullsBytes:
		return pull, false
	case hasRoom:
		return pull, true
	default:
		pull.Commands = min(pull.Commands, limits.StandingPull.Commands)
		return pull, holdsLittle && now-from.wantsSince >= overdueAfter && s.bytes < 2*limits.ReadAheadBytes
	}
}
