package pull

import (
	"fmt"
	"strconv"
	"strings"
)

// A Delivery is what a message's reply subject says about it.
type Delivery struct {
	Count   uint64 // 1, unless the consumer has delivered the message before
	Seq     uint64 // in the stream
	Number  uint64 // the consumer's sequence, which counts every delivery
	Stored  int64  // Unix nanoseconds
	Pending uint64 // messages that the consumer has yet to deliver
}

// parseDelivery reads either form of reply subject, and returns what precedes the numbers too:
//
//	$JS.ACK.<stream>.<consumer>.<count>.<seq>.<number>.<time>.<pending>
//	$JS.ACK.<domain>.<account>.<stream>.<consumer>.<count>.<seq>.<number>.<time>.<pending>…
func parseDelivery(reply string) (d Delivery, ackPrefix string, err error) {
	skip := 4
	if strings.Count(reply, ".") > 8 {
		skip = 6
	}
	rest := reply
	for range skip {
		_, rest, _ = strings.Cut(rest, ".")
	}
	ackPrefix = reply[:len(reply)-len(rest)]
	var numbers [5]uint64
	for i := range numbers {
		var token string
		token, rest, _ = strings.Cut(rest, ".")
		numbers[i], err = strconv.ParseUint(token, 10, 63)
		if err != nil {
			return d, "", fmt.Errorf("a message came with the reply subject %q", reply)
		}
	}
	return Delivery{Count: numbers[0], Seq: numbers[1], Number: numbers[2], Stored: int64(numbers[3]), Pending: numbers[4]}, ackPrefix, nil
}

// A Sequence checks that a consumer's deliveries arrive whole and in order. It is pure.
type Sequence struct{ number, seq uint64 }

// Accept reports whether a delivery brings a new message. After an error, no
// further delivery of that consumer may be used.
func (s *Sequence) Accept(d Delivery) (isNew bool, err error) {
	if d.Number != s.number+1 {
		return false, fmt.Errorf("delivery %d came in place of %d", d.Number, s.number+1)
	}
	isNew = d.Seq > s.seq
	if isNew != (d.Count == 1) {
		return false, fmt.Errorf("message %d came out of order", d.Seq)
	}
	s.number, s.seq = d.Number, max(s.seq, d.Seq)
	return isNew, nil
}

// Confirm returns an error unless all the deliveries that the server says it has sent have arrived.
func (s *Sequence) Confirm(sent uint64) error {
	if sent > s.number {
		return fmt.Errorf("delivery %d was lost", s.number+1)
	}
	return nil
}
