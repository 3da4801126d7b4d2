package scheduler

import (
	"slices"
	"time"
)

// A Queued is a command's place in its lane. It is small, because a parked
// command is nothing else.
type Queued[C any] struct {
	Seq      uint64 // in the stream
	Delivery uint64 // the consumer's sequence, which an ack must quote
	Arrived  Time
	Bytes    int32
	Creates  bool // the command is declared as creating its aggregate
	Passed   bool // it has been moved ahead of commands that wait for their aggregate
	Pinned   bool // the command must not be parked
	Command  *C   // nil while parked: the batch fetches it from the stream again
}

// A Wait is why, and for how long, the first command of a lane must wait.
type Wait struct {
	Delay    time.Duration
	NotFound bool // the command needs an aggregate that does not exist
	Missing  bool // that aggregate is the lane's own
}

// A queue is the order in which one aggregate's commands are decided: the order
// of the stream, except that a command which creates the aggregate passes those
// that wait for the aggregate to exist.
type queue[C any] struct {
	commands []Queued[C]
	missing  bool // the first command waits for the aggregate to exist
	notFound NotFoundPeriod
}

// push adds a command, and reports whether that ends the queue's wait.
func (q *queue[C]) push(c Queued[C]) (woken bool) {
	q.commands = append(q.commands, c)
	return q.missing && c.Creates && q.moveToFront(len(q.commands)-1)
}

// drop removes the first n commands.
func (q *queue[C]) drop(n int) {
	clear(q.commands[:n])
	q.commands = q.commands[n:]
}

// wait records a Wait, and reports whether a creating command ends it at once.
func (q *queue[C]) wait(now Time, w Wait) (woken bool) {
	first := q.commands[0]
	if w.NotFound {
		if first.Seq != q.notFound.first && first.Arrived >= q.notFound.until {
			q.notFound.first, q.notFound.since = first.Seq, now
		}
		q.notFound.until = now + w.Delay
	}
	q.missing = w.Missing && !first.Creates
	return q.missing && q.moveToFront(slices.IndexFunc(q.commands, func(c Queued[C]) bool { return c.Creates }))
}

// moveToFront moves the command at index i, and reports whether there is one.
func (q *queue[C]) moveToFront(i int) bool {
	if i < 0 {
		return false
	}
	creator := q.commands[i]
	creator.Passed = true
	copy(q.commands[1:], q.commands[:i])
	q.commands[0], q.missing = creator, false
	return true
}

// A NotFoundPeriod is an unbroken time in which the commands at the front of a
// lane waited for an aggregate that was not found. The commands behind them count
// that time against their own retries, so that 1,000 commands for a missing
// aggregate fail together, and not one after another.
type NotFoundPeriod struct {
	first        uint64 // the sequence of the command that began the period
	since, until Time
}

// Behind returns how long a command has been queued behind others in the period.
func (p NotFoundPeriod) Behind(now Time, seq uint64, arrived Time) time.Duration {
	if seq == p.first || arrived >= p.until {
		return 0
	}
	return now - max(arrived, p.since)
}

// after returns the part of the period that follows a time.
func (p NotFoundPeriod) after(t Time) NotFoundPeriod {
	p.since = max(p.since, t)
	return p
}
