package consumer

import (
	"fmt"
	"strconv"
	"strings"
)

// A delivery is what a message's reply subject says about it.
type delivery struct {
	ackPrefix                     string
	count, seq, delivery, pending uint64
	stored                        int64
}

// parseDelivery reads either form of reply subject:
//
//	$JS.ACK.<stream>.<consumer>.<count>.<seq>.<delivery>.<time>.<pending>
//	$JS.ACK.<domain>.<account>.<stream>.<consumer>.<count>.<seq>.<delivery>.<time>.<pending>…
func parseDelivery(reply string) (delivery, error) {
	skip := 4
	if strings.Count(reply, ".") > 8 {
		skip = 6
	}
	rest := reply
	for range skip {
		_, rest, _ = strings.Cut(rest, ".")
	}
	d := delivery{ackPrefix: reply[:len(reply)-len(rest)]}
	var numbers [5]uint64
	for i := range numbers {
		var (
			token string
			err   error
		)
		token, rest, _ = strings.Cut(rest, ".")
		if numbers[i], err = strconv.ParseUint(token, 10, 63); err != nil {
			return d, fmt.Errorf("a message came with the reply subject %q", reply)
		}
	}
	d.count, d.seq, d.delivery, d.stored, d.pending = numbers[0], numbers[1], numbers[2], int64(numbers[3]), numbers[4]
	return d, nil
}

// ackSubject rebuilds the reply subject of a ticket's message, which a parked
// command no longer has. The server reads only its two sequences.
func (s *session) ackSubject(t ticket) string {
	var room [128]byte
	b := append(append(room[:0], *s.ackPrefix.Load()...), "1."...)
	b = append(strconv.AppendUint(b, t.seq, 10), '.')
	b = append(strconv.AppendUint(b, t.delivery, 10), ".0.0"...)
	return string(b)
}
