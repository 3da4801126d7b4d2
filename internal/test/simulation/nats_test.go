package simulation

import (
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/consumer/scheduler"
)

// A partition is its lease in PostgreSQL, and its messages in the stream.
type partition struct {
	world    *world
	number   int
	epoch    int
	commands []*command
	session  *session // the one whose consumer exists

	loseDelivery, loseAck bool // the next one
}

// A session is a consumer in the server, and its reader in a replica.
type session struct {
	*partition
	replica *replica
	epoch   int
	closed  bool // by the reader

	// In the server.
	next     int        // index in the partition's commands
	repeats  []*command // nak'ed, and due again
	counts   map[*command]uint64
	sent     uint64
	pull     *scheduler.Pull[*session] // what is left of it
	lastSent time.Duration             // when the latest message will arrive

	// In the reader.
	sequence  pull.Sequence
	pullBytes int // that its pull in flight asked for
	held      int // commands that it has given to the scheduler and not seen acked
	taken     map[*aggregate]bool
	notBefore map[*aggregate]time.Duration
	hurried   map[*aggregate]bool // by an operator, since a batch last took it
}

func (w *world) store(c *command) {
	w.stream = append(w.stream, c)
	c.seq, c.storedAt = uint64(len(w.stream)), w.now
	c.aggregate.commands = append(c.aggregate.commands, c)
	p := w.partitions[c.aggregate.partition]
	p.commands = append(p.commands, c)
	w.log("store %d for %s", c.seq, c.aggregate.name)
	if p.session != nil {
		p.session.serve()
	}
}

// moveTo gives the lease to a replica. The old owner finds out a little later.
func (p *partition) moveTo(r *replica) {
	p.epoch++
	if old := p.session; old != nil {
		p.world.after(p.world.upTo(500*ms), old.close)
	}
	p.world.disturb(2 * time.Second)
	p.open(r)
}

func (p *partition) open(r *replica) {
	s := &session{
		partition: p, replica: r, epoch: p.epoch,
		counts: map[*command]uint64{}, taken: map[*aggregate]bool{}, notBefore: map[*aggregate]time.Duration{}, hurried: map[*aggregate]bool{},
	}
	p.session, r.sessions = s, append(r.sessions, s)
	var suspectsThrough uint64
	if p.world.chance(0.1) {
		suspectsThrough = min(uint64(len(p.world.stream)), 4)
	}
	r.input(func() {
		r.scheduler.Open(s, 1/float64(len(p.world.partitions)), suspectsThrough)
		r.scheduler.WantPull(p.world.now, s, s.backlog())
	})
}

func (s *session) close() {
	s.closed, s.pullBytes = true, 0
	s.replica.input(func() { s.replica.scheduler.Close(s) })
}

// restart is what a reader does when it is in doubt.
func (s *session) restart(reason error) {
	if s.closed {
		return
	}
	s.world.log("partition %d restarts: %v", s.number, reason)
	s.close()
	s.world.disturb(time.Second)
	s.world.after(50*ms, func() {
		if s.session == s {
			s.open(s.replica)
		}
	})
}

func (s *session) backlog() (n int) {
	for _, c := range s.commands[s.next:] {
		if !c.acked {
			n++
		}
	}
	return n
}

// send gets something from the server to the reader, in order.
func (s *session) send(arrive func()) {
	w := s.world
	s.lastSent = max(s.lastSent, w.now+w.upTo(ms))
	w.after(s.lastSent-w.now, func() {
		if !s.closed {
			arrive()
		}
	})
}

func (s *session) startPull(p scheduler.Pull[*session]) {
	s.pull, s.pullBytes = &p, p.Bytes
	s.serve()
}

// serve fills the pull that is waiting, if there is one.
func (s *session) serve() {
	for s.pull != nil && s.session == s {
		s.repeats = slices.DeleteFunc(s.repeats, func(c *command) bool { return c.acked })
		for s.next < len(s.commands) && s.commands[s.next].acked {
			s.next++
		}
		source := s.repeats
		if len(source) == 0 {
			source = s.commands[s.next:]
		}
		switch {
		case len(source) == 0 && s.pull.Deep:
			s.endPull(0)
		case len(source) == 0:
			return
		case source[0].bytes > s.pull.Bytes:
			s.endPull(max(s.backlog(), 1))
		default:
			s.deliver(source[0])
		}
	}
}

func (s *session) deliver(c *command) {
	if len(s.repeats) > 0 {
		s.repeats = s.repeats[1:]
	} else {
		s.next++
	}
	s.sent++
	s.counts[c]++
	d := pull.Delivery{Count: s.counts[c], Seq: c.seq, Number: s.sent}
	if s.loseDelivery {
		s.loseDelivery = false
		s.world.log("fault: the delivery of %d is lost", c.seq)
		s.world.disturb(3 * time.Second)
		s.world.after(2*time.Second, s.heartbeat)
	} else {
		s.send(func() { s.receive(c, d) })
	}
	s.pull.Commands--
	s.pull.Bytes -= c.bytes
	if s.pull.Commands == 0 {
		s.endPull(s.backlog())
	}
}

func (s *session) endPull(backlog int) {
	s.pull = nil
	s.send(func() {
		s.pullBytes = 0
		s.replica.input(func() { s.replica.scheduler.WantPull(s.world.now, s, backlog) })
	})
}

func (s *session) heartbeat() {
	sent := s.sent
	s.send(func() {
		if err := s.sequence.Confirm(sent); err != nil {
			s.restart(err)
		}
	})
}

func (s *session) receive(c *command, d pull.Delivery) {
	isNew, err := s.sequence.Accept(d)
	if err != nil {
		s.restart(err)
	}
	if !isNew {
		return
	}
	s.held++
	if c.creates {
		delete(s.notBefore, c.aggregate) // it may end the wait
	}
	s.replica.input(func() {
		s.replica.scheduler.Deliver(s, c.aggregate.name, c.aggregate.group,
			scheduler.Queued[copyOf]{Seq: c.seq, Arrived: s.world.now, Bytes: int32(c.bytes), Creates: c.creates, Command: &copyOf{command: c}})
	})
}

func (s *session) ack(c *command) {
	w := s.world
	w.checkAck(c)
	switch {
	case s.session != s || c.acked: // the consumer is gone
	case s.loseAck:
		s.loseAck = false
		w.log("fault: the ack of %d is lost", c.seq)
		w.after(4*time.Second, func() { s.restart(errors.New("the counts differ")) })
	default:
		c.acked = true
		w.acked++
	}
}

func (s *session) nak(c *command, delay time.Duration) {
	s.world.after(delay, func() {
		s.repeats = append(s.repeats, c)
		s.serve()
	})
}
