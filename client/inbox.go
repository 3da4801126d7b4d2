package client

import (
	"encoding/json"
	"strconv"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// An inbox is the one subscription on which all of a client's verdicts arrive.
// It subscribes when first needed, so a client that only publishes needs no
// permission for it.
type inbox struct {
	conn   *nats.Conn
	prefix string
	closed chan struct{}

	mu      sync.Mutex
	sub     *nats.Subscription
	serial  uint64
	waiting map[string]*reply // by subject; one entry for each call that waits
}

// A reply is where one call gets its verdict.
type reply struct {
	subject string
	verdict chan Verdict
}

func newInbox(conn *nats.Conn) *inbox {
	return &inbox{conn: conn, prefix: conn.NewInbox() + ".", closed: make(chan struct{}), waiting: map[string]*reply{}}
}

func (in *inbox) expect() (*reply, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.isClosed() {
		return nil, errors.Transport(errors.Permanent, "", ErrClosed)
	}
	if in.sub == nil {
		sub, err := in.conn.Subscribe(in.prefix+"*", in.deliver)
		if err != nil {
			return nil, broker.Classify("subscribe to verdicts", err)
		}
		in.sub = sub
	}
	in.serial++
	r := &reply{subject: in.prefix + strconv.FormatUint(in.serial, 36), verdict: make(chan Verdict, 1)}
	in.waiting[r.subject] = r
	return r, nil
}

func (in *inbox) forget(r *reply) {
	in.mu.Lock()
	defer in.mu.Unlock()
	delete(in.waiting, r.subject)
}

// deliver drops whatever is not the first verdict for a call that still waits.
func (in *inbox) deliver(msg *nats.Msg) {
	in.mu.Lock()
	r := in.waiting[msg.Subject]
	in.mu.Unlock()
	var verdict Verdict
	if r == nil || json.Unmarshal(msg.Data, &verdict) != nil || verdict.Outcome == "" {
		return
	}
	select {
	case r.verdict <- verdict:
	default:
	}
}

func (in *inbox) isClosed() bool {
	select {
	case <-in.closed:
		return true
	default:
		return false
	}
}

func (in *inbox) close() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.isClosed() {
		return
	}
	close(in.closed)
	if in.sub != nil {
		_ = in.sub.Unsubscribe() // fails only if the connection, and the subscription with it, is gone
	}
}
