package consumer

import (
	"slices"
	"time"
)

// A ticket is a command's place in its lane. It is small, because a parked
// command is nothing else.
type ticket struct {
	seq      uint64 // in the stream
	delivery uint64 // the consumer's sequence, which an ack must quote
	arrived  instant
	weight   int32
	creates  bool     // it is declared as creating its aggregate
	pinned   bool     // a fetch, which travels as JSON, would not give its subject back
	command  *command // nil while parked
}

// An instant is a reading of the monotonic clock, a third the size of a time.Time.
type instant time.Duration

var clockStart = time.Now()

func now() instant { return instant(time.Since(clockStart)) }

// A queue is the order in which one aggregate's commands are decided: the order
// of the stream, except that a command which creates the aggregate passes those
// that wait for it to exist. It does no I/O and has no clock.
type queue struct {
	tickets []ticket

	// missing means that the first command waits for the aggregate to exist.
	missing bool

	spell spell // the latest
}

// push adds a command. It reports whether that ends the queue's wait.
func (q *queue) push(t ticket) (woken bool) {
	q.tickets = append(q.tickets, t)
	return q.missing && t.creates && q.pass(len(q.tickets)-1)
}

// drop removes the first n commands, which are settled.
func (q *queue) drop(n int) {
	clear(q.tickets[:n])
	q.tickets = q.tickets[n:]
}

// A hold is why, and for how long, the first command of a queue must wait.
type hold struct {
	delay    time.Duration
	notFound bool // something that it needs does not exist
	missing  bool // and that is its own aggregate
}

// wait records a hold. It reports whether a creating command ends it at once.
func (q *queue) wait(h hold, at instant) (woken bool) {
	first := q.tickets[0]
	if h.notFound {
		if first.seq != q.spell.leader && first.arrived >= q.spell.until {
			q.spell.leader, q.spell.since = first.seq, at
		}
		q.spell.until = at + instant(h.delay)
	}
	q.missing = h.missing && !first.creates
	return q.missing && q.pass(slices.IndexFunc(q.tickets, func(t ticket) bool { return t.creates }))
}

// pass moves the command at i, if there is one, to the front.
func (q *queue) pass(i int) bool {
	if i < 0 {
		return false
	}
	creator := q.tickets[i]
	copy(q.tickets[1:], q.tickets[:i])
	q.tickets[0], q.missing = creator, false
	return true
}

// A spell is an unbroken time in which a queue's first commands, starting with
// leader, waited for something that was not found.
type spell struct {
	leader       uint64
	since, until instant
}

// from returns the part of the spell that lies after an instant.
func (s spell) from(at instant) spell {
	s.since = max(s.since, at)
	return s
}

// queued returns how long a command has waited behind others that were not found.
func (s spell) queued(t ticket, at instant) time.Duration {
	if t.seq == s.leader || t.arrived >= s.until {
		return 0
	}
	return time.Duration(at - max(t.arrived, s.since))
}

// A laneState says who has a lane. Each lane has commands, or it is deleted.
type laneState uint8

const (
	laneReady    laneState = iota // in one of the scheduler's lists
	laneTaken                     // by a batch
	laneDetached                  // by a handler that outlasted its batch
	laneWaiting                   // on its timer
)

// A lane is an aggregate's queue, with what the scheduler knows about it.
type lane struct {
	queue
	key     string
	session *session
	state   laneState
	timer   *time.Timer
	waits   int // in a row, without spending an attempt

	// lagging means that the lane is slower than its neighbours. Its commands
	// do not count as read ahead, so the partition reads on past them.
	lagging bool
	bytes   int // the weight of all its tickets
	parked  int // how many of them have no command

	stride int       // how many commands a batch may take; 0 for any number
	kind   batchKind // that its first command needs
}
