package scheduler

import (
	"container/heap"
	"slices"
)

// A Front is the first command of a lane. The zero Front is that of a lane with no commands.
type Front struct {
	Seq    uint64
	Behind int // commands
}

// Fronts returns the Front of each of a session's lanes that keys name, or nil if the session is closed.
func (s *Scheduler[S, C]) Fronts(name S, keys []string) []Front {
	from := s.sessions[name]
	if from == nil {
		return nil
	}
	fronts := make([]Front, len(keys))
	for i, key := range keys {
		if l := from.lanes[key]; l != nil {
			fronts[i] = Front{Seq: l.commands[0].Seq, Behind: len(l.commands) - 1}
		}
	}
	return fronts
}

// A Waiver lets a command run before the time that one of its journal entries has set. It names
// that entry, so it is good for one attempt, however often it is given or a commit is repeated.
type Waiver struct {
	Seq uint64
	N   int
}

// A TryRequest is an operator's wish that the first command of a lane be tried now.
type TryRequest struct {
	Lane string
	Waiver
}

// TryNow ends the backoffs of a session's lanes, and puts them first in their groups, whose
// limits and pauses still hold. It returns the sequences of the commands that it found first in their lanes.
func (s *Scheduler[S, C]) TryNow(name S, requests []TryRequest) (found []uint64) {
	from := s.sessions[name]
	if from == nil {
		return nil
	}
	for _, r := range requests {
		l := from.lanes[r.Lane]
		if l == nil || l.commands[0].Seq != r.Seq {
			continue
		}
		found, l.waiver, l.hurried = append(found, r.Seq), r.Waiver, true
		if l.state == laneBackedOff {
			heap.Remove(&s.backedOff, l.timerIndex)
			s.enqueue(l)
		}
	}
	if len(found) > 0 {
		for _, g := range s.groups {
			g.putHurriedFirst()
		}
	}
	return found
}

func (g *group[S, C]) putHurriedFirst() {
	var hurried []*lane[S, C]
	take := func(l *lane[S, C]) bool {
		if l.hurried {
			hurried = append(hurried, l)
		}
		return l.hurried
	}
	g.untried, g.retries = slices.DeleteFunc(g.untried, take), slices.DeleteFunc(g.retries, take)
	g.untried = slices.Insert(g.untried, 0, hurried...)
}
