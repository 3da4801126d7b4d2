package relay

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// maxAppend is the most messages that one publish takes.
const maxAppend = eventlog.MaxBatch

// codeDuplicateInProcess is a cluster's answer to a Nats-Msg-Id that it has seen and not yet stored.
const codeDuplicateInProcess jetstream.ErrorCode = 10158

var errDuplicate = errors.New("the stream has seen this Nats-Msg-Id")

// An appender appends to one JetStream stream. It sends a batch without waiting,
// each message on the condition that it takes the next sequence, so nothing is
// stored twice, out of order or after a gap. One goroutine uses it.
type appender struct {
	conn *nats.Conn
	last int64 // the sequence that the stream is believed to end at

	sub  *nats.Subscription
	acks chan *nats.Msg

	// Reused from message to message.
	header nats.Header
	values []string
}

// publish appends count messages to the named stream. The function
// that makes one may give it further headers with [appender.set]. It moves a.last past
// those that are known to be stored. After an error, any of the others may be stored too.
func (a *appender) publish(ctx context.Context, stream string, count int, message func(i int) Message) error {
	if count == 0 {
		return nil
	}
	stored := make([]bool, count)
	sent, sendErr := a.send(count, message)
	err := cmp.Or(a.await(ctx, stored, sent), sendErr)
	confirmed := slices.Index(stored, false)
	if confirmed < 0 {
		a.last += int64(count)
		return nil
	}
	a.last += int64(confirmed)
	a.close(ctx) // so that late answers are not taken for the next batch's
	return broker.Classify(fmt.Sprintf("publish sequence %d of %s", a.last+1, stream),
		cmp.Or(err, errors.New("it was stored at another sequence")))
}

// close stops listening for answers, until the next publish.
func (a *appender) close(context.Context) {
	if a.sub != nil {
		_ = a.sub.Unsubscribe() // it fails only if the connection has closed
		a.sub = nil
	}
}

func (a *appender) send(count int, message func(i int) Message) (sent int, err error) {
	if a.sub == nil {
		// All answers come to one subject, which spares the server a look-up for
		// each. They are notified apart by their sequences.
		a.header, a.acks = nats.Header{}, make(chan *nats.Msg, maxAppend)
		a.sub, err = a.conn.ChanSubscribe(a.conn.NewInbox(), a.acks)
		if err != nil {
			return 0, err
		}
	}
	out := nats.Msg{Reply: a.sub.Subject, Header: a.header}
	for i := range count {
		clear(a.header)
		a.values = a.values[:0]
		m := message(i)
		for name, value := range m.Headers {
			a.set(name, value)
		}
		a.set(wire.HeaderWatermillUUID, m.ID)
		a.set(jetstream.ExpectedLastSeqHeader, strconv.FormatInt(a.last+int64(i), 10))
		out.Subject, out.Data = m.Topic, m.Body
		if err := a.conn.PublishMsg(&out); err != nil {
			return i, err
		}
	}
	return count, nil
}

func (a *appender) set(name, value string) {
	a.values = append(a.values, value)
	a.header[name] = a.values[len(a.values)-1:]
}

// await takes count answers, marks the messages that were stored in their
// places, and returns the first refusal.
func (a *appender) await(ctx context.Context, stored []bool, count int) (refusal error) {
	silence := time.NewTicker(requestTimeout / 2)
	defer silence.Stop()
	for heard := true; count > 0; {
		select {
		case answer := <-a.acks:
			count, heard = count-1, true
			sequence, err := parseAck(answer)
			if i := sequence - a.last - 1; err == nil && 0 <= i && i < int64(len(stored)) {
				stored[i] = true
			}
			refusal = cmp.Or(refusal, err)
		case <-silence.C:
			if !heard && (refusal == nil || broker.IsOutOfSequence(refusal)) { // a message that is dropped unanswered gets all later ones refused
				return unanswered(a.conn)
			}
			if !heard {
				return refusal
			}
			heard = false
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return refusal
}

// parseAck returns the sequence at which a message has just been stored.
func parseAck(answer *nats.Msg) (int64, error) {
	// Nearly every answer is {"stream":"NAME","seq":N}.
	if bytes.HasPrefix(answer.Data, []byte(`{"stream":"`)) {
		_, rest, _ := bytes.Cut(answer.Data, []byte(`"seq":`))
		if digits, closed := bytes.CutSuffix(rest, []byte("}")); closed && bytes.IndexByte(digits, ',') < 0 {
			return strconv.ParseInt(string(bytes.TrimSpace(digits)), 10, 64)
		}
	}
	if len(answer.Data) == 0 {
		return 0, jetstream.ErrNoStreamResponse
	}
	var ack struct {
		Error     *jetstream.APIError `json:"error"`
		Sequence  int64               `json:"seq"`
		Duplicate bool                `json:"duplicate"`
	}
	switch err := json.Unmarshal(answer.Data, &ack); {
	case err != nil:
		return 0, jetstream.ErrInvalidJSAck
	case ack.Duplicate, ack.Error != nil && ack.Error.ErrorCode == codeDuplicateInProcess:
		return 0, errDuplicate
	case ack.Error != nil:
		return 0, ack.Error
	}
	return ack.Sequence, nil
}

// unanswered explains a time-out. The server reports a forbidden publish as an
// error of the connection, and never answers it.
func unanswered(conn *nats.Conn) error {
	if last := conn.LastError(); errors.Is(last, nats.ErrPermissionViolation) {
		return fmt.Errorf("%w (the connection's last error: %w)", nats.ErrTimeout, last)
	}
	return nats.ErrTimeout
}
