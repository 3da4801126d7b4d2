package broker

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Stored is a message as a stream holds it.
type Stored struct {
	Subject   string    `json:"subject"`
	RawHeader []byte    `json:"hdrs"`
	Data      []byte    `json:"data"`
	Time      time.Time `json:"time"`
}

// Header decodes the message's headers. It is nil if there are none.
func (s Stored) Header() (nats.Header, error) {
	if len(s.RawHeader) == 0 {
		return nil, nil
	}
	return nats.DecodeHeadersMsg(s.RawHeader)
}

// GetStored reads one message from the leader of a stream. The client library's
// GetMsg may ask a replica that lags, and fails on headers that it cannot decode.
// The error matches jetstream.ErrMsgNotFound if the stream has no such message.
func GetStored(ctx context.Context, conn *nats.Conn, stream string, seq uint64) (Stored, error) {
	return get(ctx, conn, stream, fmt.Appendf(nil, `{"seq":%d}`, seq))
}

// GetFirst is [GetStored] for the oldest message that matches a filter of printable ASCII.
func GetFirst(ctx context.Context, conn *nats.Conn, stream, filter string) (Stored, error) {
	return get(ctx, conn, stream, fmt.Appendf(nil, `{"seq":1,"next_by_subj":%q}`, filter))
}

func get(ctx context.Context, conn *nats.Conn, stream string, request []byte) (Stored, error) {
	reply, err := conn.RequestWithContext(ctx, "$JS.API.STREAM.MSG.GET."+stream, request)
	if err != nil {
		return Stored{}, err
	}
	var answer struct {
		Error   *jetstream.APIError `json:"error"`
		Message Stored              `json:"message"`
	}
	if err := json.Unmarshal(reply.Data, &answer); err != nil {
		return Stored{}, err
	}
	if answer.Error != nil {
		return Stored{}, answer.Error
	}
	return answer.Message, nil
}
