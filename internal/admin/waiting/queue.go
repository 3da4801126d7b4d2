package waiting

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// maxQueued is how many of the commands behind a wait are read, each with a request of its own.
const maxQueued = 20

// A Queued is a command behind a wait. It has not been tried, so only NATS knows it.
type Queued struct {
	Command   string    `json:"command"`
	CommandID string    `json:"command_id,omitempty"` // empty if its producer gave none
	Since     time.Time `json:"since"`
}

// AddQueues reads the first commands behind each wait from the command stream. It is meant for the waits of one aggregate.
func (s Service) AddQueues(ctx context.Context, js jetstream.JetStream, list []Wait) error {
	if len(list) == 0 {
		return nil
	}
	stream, err := js.Stream(ctx, s.Namespace.CommandStream())
	for i := 0; i < len(list) && err == nil; i++ {
		if w := &list[i]; w.Kind != waits.ReadModel {
			w.Queue, err = s.queueOf(ctx, js, stream.CachedInfo(), w)
		}
	}
	return broker.Classify("read the queued commands", err)
}

func (s Service) queueOf(ctx context.Context, js jetstream.JetStream, stream *jetstream.StreamInfo, w *Wait) (queue []Queued, err error) {
	to := event.ParseStreamID(w.Stream)
	filter := s.Namespace.StoredFilter(to.Aggregate + ".*." + wire.EscapeID(to.ID))
	for from := uint64(1); len(queue) < maxQueued; {
		m, err := broker.GetNext(ctx, js, stream, from, filter)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			break
		}
		if err != nil {
			return nil, err
		}
		from = m.Sequence + 1
		if m.Sequence != uint64(w.place.Number) {
			header, _ := m.Header() // unreadable headers give no id
			queue = append(queue, Queued{
				Command:   wire.Printable(s.Namespace.ParseAddress(m.Subject).Command, wire.MaxNameBytes),
				CommandID: wire.Printable(wire.ReadEnvelope(header, nil).CommandID, wire.MaxIDBytes), Since: m.Time.UTC(),
			})
		}
	}
	return queue, nil
}
