package broker

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
)

// UnreadableHeader stands for a header block that the client library has dropped, and that cannot be fetched.
const UnreadableHeader = "unreadable"

// Stored is a message as a stream holds it.
type Stored struct {
	Sequence  uint64    `json:"seq"`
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

// GetStored reads one message from the leader of a stream, unless the leader's answer could
// close a leaf link. The client library's GetMsg may ask a replica that lags, and fails on headers
// that it cannot decode. The error matches jetstream.ErrMsgNotFound if the stream has no such message.
func GetStored(ctx context.Context, js jetstream.JetStream, stream *jetstream.StreamInfo, seq uint64) (Stored, error) {
	return get(ctx, js, stream, getRequest{Seq: seq})
}

// GetNext is [GetStored] for the first message, at or after a sequence, that matches a filter.
func GetNext(ctx context.Context, js jetstream.JetStream, stream *jetstream.StreamInfo, from uint64, filter string) (Stored, error) {
	return get(ctx, js, stream, getRequest{Seq: from, Filter: filter})
}

type getRequest struct {
	Seq    uint64 `json:"seq"`
	Filter string `json:"next_by_subj,omitempty"`
}

func get(ctx context.Context, js jetstream.JetStream, stream *jetstream.StreamInfo, request getRequest) (Stored, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return Stored{}, err
	}
	ask := func(verb string) (*nats.Msg, error) {
		ctx, cancel := oneRequest(ctx, js)
		defer cancel()
		return js.Conn().RequestWithContext(ctx, APIOf(js).Subject(verb+stream.Config.Name), body)
	}
	if stream.Config.AllowDirect && IsRemote(js.Conn(), stream) {
		for range stream.Config.Replicas { // one that lags has not got the message yet
			reply, err := ask("DIRECT.GET.")
			if err != nil {
				return Stored{}, err
			}
			if IsLarge(js.Conn(), reply.Size()) {
				return fromDirectRead(reply, request)
			}
			if reply.Header.Get("Status") != "404" {
				break
			}
		}
	}
	reply, err := ask("STREAM.MSG.GET.")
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

// fromDirectRead takes the server's headers off a message. They follow any of the same name that it was stored with.
func fromDirectRead(reply *nats.Msg, request getRequest) (Stored, error) {
	header := reply.Header
	if header == nil && request.Filter == "" {
		return Stored{Sequence: request.Seq, RawHeader: []byte(UnreadableHeader), Data: reply.Data}, nil
	}
	take := func(name string) string {
		values := header[name]
		if len(values) == 0 {
			return ""
		}
		header[name] = values[:len(values)-1]
		return values[len(values)-1]
	}
	take(jetstream.StreamHeader)
	seq, badSeq := strconv.ParseUint(take(jetstream.SequenceHeader), 10, 64)
	at, badTime := time.Parse(time.RFC3339Nano, take(jetstream.TimeStampHeaer))
	if err := errors.Join(badSeq, badTime); err != nil {
		return Stored{}, fmt.Errorf("a large message at or after sequence %d has headers that cannot be read: %w", request.Seq, err)
	}
	stored := Stored{Sequence: seq, Subject: take(jetstream.SubjectHeader), Data: reply.Data, Time: at}
	var lines bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(header)) {
		for _, value := range header[name] {
			lines.WriteString(name + ": " + value + "\r\n")
		}
	}
	if lines.Len() > 0 {
		stored.RawHeader = fmt.Appendf(nil, "NATS/1.0\r\n%s\r\n", &lines)
	}
	return stored, nil
}

// StoredAt returns when a stream stored a message, or the error of [GetStored]. It is for a
// stream that is no work queue, and that may allow no direct reads since it is not Settle's.
func StoredAt(ctx context.Context, js jetstream.JetStream, stream jetstream.Stream, seq uint64) (time.Time, error) {
	if !IsRemote(js.Conn(), stream.CachedInfo()) {
		stored, err := GetStored(ctx, js, stream.CachedInfo(), seq)
		return stored.Time, err
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: seq, HeadersOnly: true, AckPolicy: jetstream.AckExplicitPolicy,
	})
	if err != nil {
		return time.Time{}, err
	}
	defer stream.DeleteConsumer(ctx, consumer.CachedInfo().Name) //nolint:errcheck // NATS removes an idle one by itself.
	if consumer.CachedInfo().NumPending == 0 {
		return time.Time{}, jetstream.ErrMsgNotFound
	}
	first, err := consumer.Next(jetstream.FetchContext(ctx))
	if err != nil {
		return time.Time{}, err
	}
	delivery, err := first.Metadata()
	if err != nil {
		return time.Time{}, err
	}
	if delivery.Sequence.Stream != seq {
		return time.Time{}, jetstream.ErrMsgNotFound
	}
	return delivery.Timestamp, nil
}
