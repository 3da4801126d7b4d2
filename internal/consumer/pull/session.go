// Package pull reads commands from a JetStream consumer, and notices when a
// delivery or an ack is lost. It pulls with plain requests, because the client
// library hides lost deliveries, and mistakes some commands for statuses.
package pull

import (
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire/broker"
)

const (
	// A standing pull waits for messages, and hears from the server meanwhile.
	standingExpiry = 30 * time.Second
	heartbeat      = 2 * time.Second

	// A deep pull asks for messages that are there, so it expires only if they have gone.
	deepExpiry = time.Second
)

// A Listener hears from a Session. Its methods are called one at a time.
type Listener interface {
	// Delivered gets each message once, in the order of the stream.
	Delivered(m *nats.Msg, d Delivery)
	// PullEnded says that the session may pull again, and how many messages wait for it.
	PullEnded(backlog int)
	// Failed says that the session cannot be trusted, and must be replaced.
	Failed(err error)
}

// A Session reads one consumer, with at most one pull in flight.
type Session struct {
	conn       *nats.Conn
	consumer   jetstream.Consumer
	listener   Listener
	reconnects uint64 // of the connection, before the consumer was made
	inbox      string
	sub        *nats.Subscription

	next     string // the subject of a pull
	maxBatch int    // the consumer's limit on a pull, which it inherits from the server; 0 for none

	pulls     atomic.Int64
	request   atomic.Pointer[request] // in flight, or nil
	heardAt   atomic.Int64            // since opened
	opened    time.Time
	delivered atomic.Uint64 // the highest stream sequence that the listener has been given
	caughtUp  atomic.Bool
	ackPrefix atomic.Pointer[string]

	// Only the subscription's goroutine uses these.
	sequence Sequence
	backlog  int

	audit audit // only Check uses this
}

// A request is a pull, with what is left of its allowance.
type request struct {
	inbox           string
	messages, bytes int
}

// Open starts listening for a consumer's messages. Reconnects is the
// connection's count from before the consumer was made.
func Open(js jetstream.JetStream, reconnects uint64, consumer jetstream.Consumer, listener Listener) (*Session, error) {
	conn, info := js.Conn(), consumer.CachedInfo()
	s := &Session{
		conn: conn, consumer: consumer, listener: listener, reconnects: reconnects, inbox: conn.NewInbox(), opened: time.Now(),
		next:     broker.APIOf(js).Subject("CONSUMER.MSG.NEXT." + info.Stream + "." + info.Name),
		maxBatch: info.Config.MaxRequestBatch, backlog: int(info.NumPending),
	}
	s.caughtUp.Store(info.NumPending == 0)
	sub, err := conn.Subscribe(s.inbox+".*", s.receive)
	if err != nil {
		return nil, broker.Classify("subscribe", err)
	}
	_ = sub.SetPendingLimits(-1, -1) // pulls set the bound; this fails only once the connection is closed
	s.sub = sub
	return s, nil
}

// Close stops listening. Acks may still be sent.
func (s *Session) Close() { _ = s.sub.Unsubscribe() } // it fails only if the connection is gone

// Reached reports whether every message up to a stream sequence has been delivered.
func (s *Session) Reached(seq uint64) bool { return s.caughtUp.Load() || s.delivered.Load() >= seq }

// Pull asks for messages. A message that is larger than bytes ends the pull, and
// counts as backlog.
func (s *Session) Pull(messages, bytes int, deep bool) error {
	if s.maxBatch > 0 {
		messages = min(messages, s.maxBatch)
	}
	expiry, beat := standingExpiry, heartbeat
	if deep {
		expiry, beat = deepExpiry, 0
	}
	inbox := s.inbox + "." + strconv.FormatInt(s.pulls.Add(1), 10)
	s.heardAt.Store(int64(time.Since(s.opened)))
	s.request.Store(&request{inbox: inbox, messages: messages, bytes: bytes})
	return broker.Classify("pull", s.conn.PublishRequest(s.next, inbox,
		fmt.Appendf(nil, `{"batch":%d,"max_bytes":%d,"expires":%d,"idle_heartbeat":%d}`, messages, bytes, expiry, beat)))
}

// receive runs on the subscription's goroutine, for each message in turn.
func (s *Session) receive(m *nats.Msg) {
	s.heardAt.Store(int64(time.Since(s.opened)))
	var (
		r     = s.request.Load()
		ended bool
		err   error
	)
	if m.Reply == "" { // only a stored message has something to ack
		ended, err = s.readStatus(m, r != nil && m.Subject == r.inbox)
	} else {
		err = s.deliver(m)
		if r != nil {
			r.messages, r.bytes = r.messages-1, r.bytes-m.Size()
			ended = r.messages <= 0 || r.bytes <= 0
		}
	}
	switch {
	case err != nil:
		s.listener.Failed(err)
	case ended:
		s.request.Store(nil)
		s.listener.PullEnded(s.backlog)
	}
}

// readStatus reads what the server says of a pull, and reports whether that ends the current one.
func (s *Session) readStatus(m *nats.Msg, current bool) (ended bool, err error) {
	code, description := m.Header.Get("Status"), m.Header.Get("Description")
	backlog := s.backlog
	switch {
	case code == "100":
		s.backlog = 0
		s.caughtUp.Store(true)
		sent, _ := strconv.ParseUint(m.Header.Get("Nats-Last-Consumer"), 10, 64)
		return false, s.sequence.Confirm(sent)
	case code == "408":
		backlog = 0
	case code == "409" && description == "Message Size Exceeds MaxBytes":
		backlog = max(backlog, 1)
	case code == "409" && description == "Batch Completed":
	default:
		return false, fmt.Errorf("the server answered a pull with %s %s", code, description)
	}
	if current {
		s.backlog = backlog
	}
	return current, nil
}

func (s *Session) deliver(m *nats.Msg) error {
	d, ackPrefix, err := parseDelivery(m.Reply)
	if err != nil {
		return err
	}
	isNew, err := s.sequence.Accept(d)
	s.backlog = int(d.Pending)
	if !isNew { // a repeat is in its lane already, or has just been acked
		return err
	}
	if s.ackPrefix.Load() == nil {
		s.ackPrefix.Store(new(ackPrefix))
	}
	s.listener.Delivered(m, d)
	s.delivered.Store(d.Seq)
	if d.Pending == 0 {
		s.caughtUp.Store(true)
	}
	return nil
}

// Ack removes a message from the stream. If the ack is lost, the message is delivered again.
func (s *Session) Ack(seq, number uint64) { s.answer(seq, number, nil) }

// Nak tells the server that a message will be tried again after a delay.
func (s *Session) Nak(seq, number uint64, delay time.Duration) {
	s.answer(seq, number, fmt.Appendf(nil, `-NAK {"delay":%d}`, max(delay, time.Millisecond)))
}

// answer rebuilds a message's reply subject, which a parked command no longer
// has. The server reads only its two sequences.
func (s *Session) answer(seq, number uint64, body []byte) {
	var room [128]byte
	subject := append(append(room[:0], *s.ackPrefix.Load()...), "1."...)
	subject = append(strconv.AppendUint(subject, seq, 10), '.')
	subject = append(strconv.AppendUint(subject, number, 10), ".0.0"...)
	_ = s.conn.Publish(string(subject), body) // Check finds out about a loss
}
