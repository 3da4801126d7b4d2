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

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// subjectKey is the metadata that gives a chained message its subject.
const subjectKey = "_subject"

// maxChain is the most messages that one Publish takes.
const maxChain = maxEventsPerBatch

// codeDuplicateInProcess is a cluster's answer to a Nats-Msg-Id that it has seen and not yet stored.
const codeDuplicateInProcess jetstream.ErrorCode = 10158

var errDuplicate = errors.New("the stream has seen this Nats-Msg-Id")

// A chain is a [message.Publisher] that appends to one JetStream stream. It
// sends a batch without waiting, each message on the condition that it takes
// the next sequence, so nothing is stored twice, out of order or after a gap.
// One goroutine uses it.
type chain struct {
	conn *nats.Conn
	last int64 // the sequence that the stream is believed to end at

	sub  *nats.Subscription
	acks chan *nats.Msg

	// Reused from message to message.
	header nats.Header
	values []string
}

var _ message.Publisher = (*chain)(nil)

// Publish appends the messages to the named stream, under the context of the
// first. It moves c.last past those that are known to be stored. After an
// error, any of the others may be stored too.
func (c *chain) Publish(stream string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	stored := make([]bool, len(messages))
	sent, sendErr := c.send(messages)
	err := cmp.Or(c.await(messages[0].Context(), stored, sent), sendErr)
	confirmed := slices.Index(stored, false)
	if confirmed < 0 {
		c.last += int64(len(messages))
		return nil
	}
	c.last += int64(confirmed)
	_ = c.Close() // so that late answers are not taken for the next batch's
	return broker.Classify(fmt.Sprintf("publish sequence %d of %s", c.last+1, stream),
		cmp.Or(err, errors.New("it was stored at another sequence")))
}

// Close stops listening for answers, until the next Publish.
func (c *chain) Close() error {
	sub := c.sub
	if sub == nil {
		return nil
	}
	c.sub = nil
	return sub.Unsubscribe()
}

func (c *chain) send(messages []*message.Message) (sent int, err error) {
	if c.sub == nil {
		// All answers come to one subject, which spares the server a look-up for
		// each. They are told apart by their sequences.
		c.header, c.acks = nats.Header{}, make(chan *nats.Msg, maxChain)
		if c.sub, err = c.conn.ChanSubscribe(c.conn.NewInbox(), c.acks); err != nil {
			return 0, err
		}
	}
	out := nats.Msg{Reply: c.sub.Subject, Header: c.header}
	for i, m := range messages {
		clear(c.header)
		c.values = c.values[:0]
		for name, value := range m.Metadata {
			if name != subjectKey {
				c.set(name, value)
			}
		}
		c.set(wire.HeaderWatermillUUID, m.UUID)
		c.set(jetstream.ExpectedLastSeqHeader, strconv.FormatInt(c.last+int64(i), 10))
		out.Subject, out.Data = m.Metadata[subjectKey], m.Payload
		if err := c.conn.PublishMsg(&out); err != nil {
			return i, err
		}
	}
	return len(messages), nil
}

func (c *chain) set(name, value string) {
	c.values = append(c.values, value)
	c.header[name] = c.values[len(c.values)-1:]
}

// await takes count answers, marks the messages that were stored in their
// places, and returns the first refusal.
func (c *chain) await(ctx context.Context, stored []bool, count int) (refusal error) {
	silence := time.NewTicker(requestTimeout / 2)
	defer silence.Stop()
	for heard := true; count > 0; {
		select {
		case answer := <-c.acks:
			count, heard = count-1, true
			sequence, err := parseAck(answer)
			if i := sequence - c.last - 1; err == nil && 0 <= i && i < int64(len(stored)) {
				stored[i] = true
			}
			refusal = cmp.Or(refusal, err)
		case <-silence.C:
			if !heard {
				return cmp.Or(refusal, unanswered(c.conn))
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

// unanswered explains a time-out. The server answers a publish that is not
// permitted only on the connection.
func unanswered(conn *nats.Conn) error {
	if last := conn.LastError(); errors.Is(last, nats.ErrPermissionViolation) {
		return fmt.Errorf("%w (the connection's last error: %w)", nats.ErrTimeout, last)
	}
	return nats.ErrTimeout
}
