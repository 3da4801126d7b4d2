package consumer

import (
	"context"
	"fmt"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// A session joins one JetStream consumer to the scheduler. It is the [pull.Listener].
type session struct {
	replica *replica
	lease   lease.Lease
	strays  bool // its partition is the one for stray subjects, which is the last
	source  *pull.Session
	stream  *jetstream.StreamInfo // as it was when the session began

	// ctx ends with the session, and is the parent of its handlers' contexts.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	drained chan struct{} // closed once the session has ended and none of its lanes is in a batch

	notes map[uint64]*waits.Row // failures that its reporter has not taken yet, under the dispatcher's lock
}

func openSession(
	ctx context.Context, r *replica, l lease.Lease, stream *jetstream.StreamInfo, c jetstream.Consumer, partitions int, reconnects, suspectsThrough uint64,
) (*session, error) {
	if err := r.caution.recallCrashes(ctx, r.db); err != nil {
		return nil, err
	}
	if l.Unclean > 0 { // the command that killed the last owner may be a resend whose letter has been pruned
		r.caution.raise()
	}
	s := &session{replica: r, lease: l, strays: l.Slot == partitions, stream: stream, drained: make(chan struct{})}
	source, err := pull.Open(r.js, reconnects, c, s)
	if err != nil {
		return nil, err
	}
	s.source = source
	share := 1 / float64(partitions)
	if s.strays {
		share = 0
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	r.dispatcher.input(func(sch *schedule, now scheduler.Time) {
		sch.SetStandingPull(standingPull(partitions+1, r.maxPayload))
		sch.Open(s, share, suspectsThrough)
		sch.WantPull(now, s, int(c.CachedInfo().NumPending))
	})
	return s, nil
}

func (s *session) pull(p scheduler.Pull[*session]) {
	if err := s.source.Pull(p.Commands, p.Bytes, p.Deep); err != nil {
		s.Failed(err)
	}
}

// Delivered implements [pull.Listener].
func (s *session) Delivered(m *nats.Msg, d pull.Delivery) {
	r := s.replica
	address := r.Namespace.ParseAddress(m.Subject)
	q := queued{
		Seq: d.Seq, Delivery: d.Number, Bytes: int32(m.Size() + commandOverhead),
		Creates: r.Registry.Creates(address.Aggregate, address.Command),
		Pinned:  !utf8.ValidString(m.Subject), // a fetch travels as JSON, and would not give this subject back
	}
	// The client drops headers that it cannot read. Parking the command gets
	// them back, since it is then fetched whole.
	headersDropped := m.Header == nil && m.Size() != len(m.Subject)+len(m.Reply)+len(m.Data)
	delivered := message{subject: m.Subject, headers: m.Header, data: m.Data, seq: d.Seq, stored: d.Stored}
	if headersDropped && broker.IsLarge(r.NATS, m.Size()+wire.HeaderRoom) && broker.IsRemote(r.NATS, s.stream) {
		q.Pinned, delivered.garbled = true, []byte(broker.UnreadableHeader) // a direct read would lose them too, and the subject with them
	}
	if !headersDropped || q.Pinned {
		q.Command = r.parser.parse(delivered, address)
	}
	var group string
	if reaction, _ := r.Registry.Inbox(address.Aggregate); reaction != nil {
		group = reaction.Name
	} else if source := r.Registry.Source(address.Aggregate); source != nil {
		group = source.Name
	}
	r.dispatcher.input(func(sch *schedule, now scheduler.Time) {
		q.Arrived = now
		sch.Deliver(s, address.Lane(), group, q)
	})
}

// PullEnded implements [pull.Listener].
func (s *session) PullEnded(backlog int) {
	s.replica.dispatcher.input(func(sch *schedule, now scheduler.Time) { sch.WantPull(now, s, backlog) })
}

// Failed implements [pull.Listener]. From here on the scheduler takes no delivery of the session.
func (s *session) Failed(err error) {
	s.replica.dispatcher.input(func(sch *schedule, _ scheduler.Time) { sch.Close(s) })
	s.cancel(err)
}

func (s *session) check() error {
	var status scheduler.SessionStatus
	s.replica.dispatcher.input(func(sch *schedule, _ scheduler.Time) { status = sch.Session(s) })
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	return s.source.Check(ctx, status)
}

// fetch reads a parked command from the stream. If that fails it returns nil and
// ends the session: only a new consumer can say that a message is really gone.
func (s *session) fetch(seq uint64) *command {
	r := s.replica
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	stored, err := broker.GetStored(ctx, r.js, s.stream, seq)
	if err != nil {
		s.Failed(fmt.Errorf("fetch a parked command: %w", err))
		return nil
	}
	m := message{subject: stored.Subject, data: stored.Data, seq: seq, stored: stored.Time.UnixNano()}
	m.headers, err = stored.Header()
	if err != nil {
		m.garbled = stored.RawHeader
	}
	c := r.parser.parse(m, r.Namespace.ParseAddress(m.subject))
	c.seen = true
	return c
}

// close ends the session. Commits that are under way get a moment to finish and
// be acked, so that the next reader has little to go over again.
func (s *session) close() {
	s.Failed(nil)
	s.source.Close()
	timeout := s.replica.DrainTimeout
	if wait.Sleep(context.Background(), timeout, s.drained) {
		_ = s.replica.NATS.FlushTimeout(timeout / 4) // an ack that is lost costs one duplicate
	}
}
