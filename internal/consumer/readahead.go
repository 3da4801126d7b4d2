package consumer

import "slices"

const (
	// A replica reads ahead about this much, over all its partitions.
	readAheadCommands = 4 * maxBatchCommands
	readAheadBytes    = 32 << 20

	// A partition with a backlog pulls deep, in its turn: its commands are for
	// few aggregates, so a batch made of them updates few heads. Any other keeps
	// a shallow pull waiting.
	deepPull    = 2 * maxBatchCommands
	shallowPull = 128
	pullBytes   = 2 << 20
)

// readAhead counts the commands in lanes that are not lagging, their weight, and
// the commands that deep pulls are about to bring.
type readAhead struct{ ahead, aheadBytes, owed int }

func (s *scheduler) countAhead(from *session, commands, bytes, owed int) {
	for _, r := range [...]*readAhead{&s.readAhead, &from.readAhead} {
		r.ahead += commands
		r.aheadBytes += bytes
		r.owed += owed
	}
}

// room returns how many commands a session should pull now, given its backlog in
// the server. If none, it is poked when its turn may have come. A session that
// is overdue gets a little even if slow work fills the read-ahead.
func (s *scheduler) room(from *session, backlog int, overdue bool) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from.closed {
		return 0
	}
	s.countAhead(from, 0, 0, -from.owed) // its last pull is over
	if !slices.Contains(s.hungry, from) {
		s.hungry = append(s.hungry, from)
	}
	switch {
	case s.hungry[0] == from && s.ahead+s.owed < readAheadCommands && s.aheadBytes < readAheadBytes:
		s.grant(from, min(backlog, deepPull))
		return max(min(backlog, deepPull), shallowPull)
	case (backlog == 0 || overdue) && from.ahead < shallowPull && from.aheadBytes < pullBytes:
		s.grant(from, 0)
		return shallowPull
	default:
		return 0
	}
}

// grant ends a session's wait, and books what it is about to bring.
func (s *scheduler) grant(from *session, owed int) {
	s.countAhead(from, 0, 0, owed-from.owed)
	s.hungry = slices.DeleteFunc(s.hungry, func(waiting *session) bool { return waiting == from })
	s.pokeHungry()
}

func (s *scheduler) pokeHungry() {
	if len(s.hungry) > 0 {
		s.hungry[0].poke()
	}
}
