package consumer

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire/broker"
)

const (
	pullExpiry    = 30 * time.Second
	pullHeartbeat = 2 * time.Second
	maxSilence    = 2*pullHeartbeat + pullHeartbeat/2

	// A session that has been idle for idleChecks of its checks compares its
	// ledger with the server's.
	checkEvery = time.Second
	idleChecks = 3
)

// A session reads one consumer. It pulls with plain requests, because the
// client library hides lost deliveries, and mistakes some commands for statuses.
type session struct {
	ledger // guarded by the scheduler

	runner     *Runner
	partition  *partition
	consumer   jetstream.Consumer
	reconnects uint64 // of the connection, when the consumer was made
	inbox      string
	sub        *nats.Subscription

	ctx    context.Context
	cancel context.CancelCauseFunc
	pokes  chan struct{}

	pull         atomic.Pointer[pull] // the one in progress, or nil
	heard        atomic.Int64         // an instant
	lastDelivery atomic.Uint64
	lastSeq      atomic.Uint64
	backlog      atomic.Uint64 // in the server, at the latest word from it
	caughtUp     atomic.Bool   // at some point, the server had nothing more to deliver
	ackPrefix    atomic.Pointer[string]
}

// A pull is a request for messages, with what is left of its allowance.
type pull struct {
	inbox           string
	messages, bytes int
}

func (r *Runner) newSession(ctx context.Context, p *partition, c jetstream.Consumer, reconnects uint64) (*session, error) {
	s := &session{
		runner: r, partition: p, consumer: c, reconnects: reconnects,
		inbox: r.config.NATS.NewInbox(), pokes: make(chan struct{}, 1),
	}
	s.backlog.Store(c.CachedInfo().NumPending)
	s.caughtUp.Store(c.CachedInfo().NumPending == 0)
	var err error
	if s.sub, err = r.config.NATS.Subscribe(s.inbox+".*", s.receive); err != nil {
		return nil, broker.Classify("subscribe", err)
	}
	_ = s.sub.SetPendingLimits(-1, -1) // pulls set the bound; this fails only once the connection is closed
	s.ctx, s.cancel = context.WithCancelCause(ctx)

	var suspectsThrough uint64
	if p.unclean && p.lease.Unclean >= suspectAfter && p.inherited > 0 && !s.caughtUp.Load() {
		suspectsThrough = p.inherited
		r.log.Warn("earlier owners died on this partition; running their commands one at a time",
			"partition", p.lease.Slot, "deaths", p.lease.Unclean)
	}
	r.scheduler.open(s, suspectsThrough)
	return s, nil
}

// feed keeps the scheduler supplied. It returns why the session cannot go on.
func (s *session) feed(ctx context.Context) error {
	checks := time.NewTimer(untilCheck())
	defer checks.Stop()
	var audit audit
	for pulls, overdue := 0, false; ; {
		if s.pull.Load() == nil {
			if messages := s.runner.scheduler.room(s, int(s.backlog.Load()), overdue); messages > 0 {
				pulls++
				s.request(pulls, messages)
			}
		}
		overdue = false
		select {
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-s.pokes:
		case <-checks.C:
			if err := s.check(ctx, &audit); err != nil {
				return err
			}
			s.watchSuspects(ctx)
			overdue = true
			checks.Reset(untilCheck())
		}
	}
}

// untilCheck makes all sessions check at the same instants, so that an idle
// process wakes once for all of them. Two checks are never in quick succession.
func untilCheck() time.Duration {
	return checkEvery*3/2 - (time.Duration(now())+checkEvery/2)%checkEvery
}

// poke makes feed look again at whether to pull, and close at whether to wait.
func (s *session) poke() {
	select {
	case s.pokes <- struct{}{}:
	default:
	}
}

func (s *session) request(n, messages int) {
	// Any one message must fit, along with its subject and reply subject.
	p := pull{inbox: s.inbox + "." + strconv.Itoa(n), messages: messages, bytes: max(pullBytes, int(s.runner.config.NATS.MaxPayload())+(16<<10))}
	request := fmt.Appendf(nil, `{"batch":%d,"max_bytes":%d,"expires":%d,"idle_heartbeat":%d}`, p.messages, p.bytes, pullExpiry, pullHeartbeat)
	s.heard.Store(int64(now()))
	s.pull.Store(new(p))
	info := s.consumer.CachedInfo()
	if err := s.runner.config.NATS.PublishRequest("$JS.API.CONSUMER.MSG.NEXT."+info.Stream+"."+info.Name, p.inbox, request); err != nil {
		s.cancel(broker.Classify("pull", err))
	}
}

// receive runs on the subscription's goroutine, for each message in turn.
func (s *session) receive(m *nats.Msg) {
	at := now()
	s.heard.Store(int64(at))
	p := s.pull.Load()
	var (
		over bool
		err  error
	)
	if m.Reply == "" { // only a stored message has something to ack
		over, err = s.status(m)
		over = over && p != nil && m.Subject == p.inbox
	} else if err = s.deliver(m, at); p != nil {
		p.messages, p.bytes = p.messages-1, p.bytes-m.Size()
		over = p.messages <= 0 || p.bytes <= 0
	}
	switch {
	case err != nil:
		s.runner.scheduler.close(s) // at once: nothing after a gap may be taken
		s.cancel(err)
	case over:
		s.pull.Store(nil)
		s.poke()
	}
}

// status reads the server's word on a pull, and reports whether the pull is over.
func (s *session) status(m *nats.Msg) (over bool, err error) {
	code, description := m.Header.Get("Status"), m.Header.Get("Description")
	switch {
	case code == "100":
		s.backlog.Store(0)
		s.caughtUp.Store(true)
		if sent, _ := strconv.ParseUint(m.Header.Get("Nats-Last-Consumer"), 10, 64); sent > s.lastDelivery.Load() {
			return false, fmt.Errorf("delivery %d was lost", s.lastDelivery.Load()+1)
		}
		return false, nil
	case code == "408", code == "409" && (description == "Batch Completed" || description == "Message Size Exceeds MaxBytes"):
		return true, nil
	default:
		return true, fmt.Errorf("the server answered a pull with %s %s", code, description)
	}
}

func (s *session) deliver(m *nats.Msg, at instant) error {
	d, err := parseDelivery(m.Reply)
	if err != nil {
		return err
	}
	if want := s.lastDelivery.Load() + 1; d.delivery != want {
		return fmt.Errorf("delivery %d came in place of %d", d.delivery, want)
	}
	s.lastDelivery.Store(d.delivery)
	s.backlog.Store(d.pending)
	if seen := d.seq <= s.lastSeq.Load(); seen != (d.count > 1) {
		return fmt.Errorf("message %d came out of order", d.seq)
	} else if seen {
		return nil // it is in its lane already, or has just been acked
	}
	if s.ackPrefix.Load() == nil {
		s.ackPrefix.Store(new(d.ackPrefix))
	}

	r := s.runner
	address := r.config.Namespace.ParseAddress(m.Subject)
	t := ticket{
		seq: d.seq, delivery: d.delivery, arrived: at,
		weight: int32(m.Size() + commandOverhead), creates: r.registry.Creates(address.Aggregate, address.Command),
		pinned: !utf8.ValidString(m.Subject),
	}
	// The client drops headers that it cannot read. Parking the command gets
	// them back, since it is then fetched whole.
	if m.Header != nil || t.pinned || m.Size() == len(m.Subject)+len(m.Reply)+len(m.Data) {
		t.command = r.read(message{subject: m.Subject, headers: m.Header, data: m.Data, seq: d.seq, stored: d.stored}, address)
	}
	r.scheduler.add(s, address.Aggregate+"."+address.Spelling, t)
	s.lastSeq.Store(d.seq)
	if d.pending == 0 {
		s.caughtUp.Store(true)
	}
	return nil
}

// close ends the session. Commits that are under way get a moment to finish and
// be acked, so that the next reader has little to go over again.
func (s *session) close() {
	s.runner.scheduler.close(s)
	s.cancel(nil)
	_ = s.sub.Unsubscribe() // it fails only if the connection is gone
	patience := time.NewTimer(s.runner.config.DrainTimeout)
	defer patience.Stop()
	for s.runner.scheduler.ledgerOf(s).batches > 0 {
		select {
		case <-s.pokes:
		case <-patience.C:
			return
		}
	}
	_ = s.runner.config.NATS.FlushTimeout(s.runner.config.DrainTimeout / 4) // an ack that is lost costs one duplicate
}
