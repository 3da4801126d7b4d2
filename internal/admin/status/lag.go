package status

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// natsTimeout bounds the requests to NATS, so that a report is made during its outage.
const natsTimeout = 3 * time.Second

// Lag is the commands that are stored and have no verdict yet. The growth of
// Settled between two reports is the service's throughput.
type Lag struct {
	Waiting       int64   `json:"waiting"`
	OldestSeconds float64 `json:"oldest_seconds"`
	Received      int64   `json:"received"` // since the stream was created
	Settled       int64   `json:"settled"`  // Received less Waiting
}

func (r *Report) readLag(ctx context.Context, js jetstream.JetStream) error {
	if js == nil || !js.Conn().IsConnected() {
		return errors.New("not connected to NATS")
	}
	ctx, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	stream, err := js.Stream(ctx, r.Namespace.CommandStream())
	if err != nil {
		return broker.Classify("read the command stream", err)
	}
	info := stream.CachedInfo()
	lag := Lag{Waiting: int64(info.State.Msgs), Received: int64(info.State.LastSeq)}
	lag.Settled = lag.Received - lag.Waiting
	if lag.Waiting > 0 {
		lag.OldestSeconds = max(info.TimeStamp.Sub(info.State.FirstTime).Seconds(), 0)
	}

	waiting := map[string]*int64{}
	consumers := stream.ListConsumers(ctx)
	for c := range consumers.Info() {
		for _, filter := range append(c.Config.FilterSubjects, c.Config.FilterSubject) {
			waiting[filter] = new(int64(c.NumPending) + int64(c.NumAckPending))
		}
	}
	if err := consumers.Err(); err != nil {
		return broker.Classify("list the consumers", err)
	}

	// The stream knows the count. Leases exist only once a consumer has run.
	count := broker.PartitionCount(info.Config)
	partitions := make([]Partition, count+1)
	copy(partitions, r.Partitions)
	for i := range partitions {
		partitions[i].Partition, partitions[i].Waiting = i, waiting[r.Namespace.PartitionFilter(i, count)]
	}
	r.Lag, r.Partitions = &lag, partitions
	return nil
}
