package status

import (
	"cmp"
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// natsTimeout bounds the requests to NATS, so that a report is made during its outage.
const natsTimeout = 3 * time.Second

// deliveriesTimeout bounds the look at PostgreSQL, so that the lag is known during its outage.
const deliveriesTimeout = 5 * time.Second

// Lag is the commands that are stored and have no verdict yet. Deliveries to reactions
// count apart, since more consumers would not hurry what a reaction calls. The growth of
// Settled between two reports is the service's throughput.
type Lag struct {
	Waiting       int64   `json:"waiting"`
	OldestSeconds float64 `json:"oldest_seconds"`
	Deliveries    int64   `json:"deliveries"`
	Received      int64   `json:"received"` // since the stream was created
	Settled       int64   `json:"settled"`  // Received less Waiting and Deliveries
}

// MeasureLag returns the lag of a command stream that has just been looked up.
// If PostgreSQL does not answer, deliveries count as commands.
func MeasureLag(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace, info *jetstream.StreamInfo) (Lag, error) {
	state := info.State
	lag := Lag{Waiting: int64(state.Msgs), Received: int64(state.LastSeq), Settled: int64(state.LastSeq - state.Msgs)}
	if lag.Waiting == 0 {
		return lag, nil
	}
	deliveries, aggregates := findDeliveries(ctx, db, postgres.Schema(namespace))
	lag.Deliveries = min(deliveries, lag.Waiting)
	lag.Waiting -= lag.Deliveries
	if lag.Waiting == 0 {
		return lag, nil
	}
	oldest := state.FirstTime
	if lag.Deliveries > 0 && len(aggregates) > 0 { // the stream's first message may be a delivery
		ctx, cancel := context.WithTimeout(ctx, natsTimeout)
		defer cancel()
		oldest = info.TimeStamp
		for _, aggregate := range aggregates {
			first, err := broker.GetNext(ctx, js, info, 1, namespace.StoredFilter(aggregate+".>"))
			if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
				return Lag{}, broker.Classify("read the command stream", err)
			}
			if err == nil && first.Time.Before(oldest) {
				oldest = first.Time
			}
		}
	}
	lag.OldestSeconds = max(info.TimeStamp.Sub(oldest).Seconds(), 0)
	return lag, nil
}

// findDeliveries counts the deliveries in the command stream and, if there are any,
// names the aggregates that consumers have declared. It finds none if PostgreSQL does not answer.
func findDeliveries(ctx context.Context, db postgres.Querier, schema postgres.Schema) (count int64, aggregates []string) {
	ctx, cancel := context.WithTimeout(ctx, deliveriesTimeout)
	defer cancel()
	count, _ = obligation.CountSentDeliveries(ctx, db, schema)
	if count > 0 {
		aggregates, _ = postgres.SelectValue[[]string](ctx, db, "", schema.SQL(`
			SELECT ARRAY(
				SELECT DISTINCT split_part(entry, ' ', 2) FROM settle.members, jsonb_object_keys(nullif(catalog, 'null')) entry
				WHERE starts_with(entry, 'aggregate '))`))
	}
	return count, aggregates
}

func (r *Report) readLag(ctx context.Context, db postgres.Querier, js jetstream.JetStream, known layout.Record) error {
	if js == nil || !js.Conn().IsConnected() {
		return errors.New("not connected to NATS")
	}
	asking, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	stream, err := js.Stream(asking, r.Namespace.CommandStream())
	if err != nil {
		return broker.Classify("read the command stream", err)
	}
	info := stream.CachedInfo()
	filed := broker.PartitioningOf(info.Config)
	r.Repartition = known.Change(filed)

	waiting := map[int]*int64{}
	consumers := stream.ListConsumers(asking)
	for c := range consumers.Info() {
		if name, ours := broker.ParseConsumerName(c.Name); ours && name.Epoch > known.Epoch {
			waiting[name.Partition] = new(int64(c.NumPending) + int64(c.NumAckPending))
		}
	}
	if err := consumers.Err(); err != nil {
		return broker.Classify("list the consumers", err)
	}
	lag, err := MeasureLag(ctx, db, js, r.Namespace, info)
	if err != nil {
		return err
	}

	// The layout and the leases exist only once a consumer has run.
	count := cmp.Or(known.Partitions(), filed.Count)
	partitions := make([]Partition, count+1)
	copy(partitions, r.Partitions)
	for i := range partitions {
		partitions[i].Partition, partitions[i].Waiting = i, waiting[i]
	}
	r.Lag, r.Partitions = &lag, partitions
	return nil
}
