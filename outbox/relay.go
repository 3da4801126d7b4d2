package outbox

import (
	"context"
	"log/slog"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// RelayOptions configure a [Relay]. The zero value publishes the namespace
// "settle" to NATS. All relays of a namespace must have the same destinations.
type RelayOptions struct {
	Namespace string
	Build     string                // this program's version, for operators to read
	Logger    *slog.Logger          // nil: slog.Default()
	Metrics   prometheus.Registerer // nil: none

	// NATSDomain is the JetStream domain of the streams, as behind a leaf node.
	// NATSAPIPrefix is the prefix under which the account imports JetStream's API. Set one at most.
	NATSDomain    string
	NATSAPIPrefix string

	// Publisher, if set, gets the enqueued messages in place of NATS, each with
	// its key as [KeyMetadata]. Topics under "<namespace>." still go to NATS, if
	// the relay has a connection.
	//
	// Publish is called with one message at a time for each key, and for many
	// keys at once. It must return nil only once the message is safe, and within
	// ten seconds. After an error the message is tried again, unless the error is
	// of the permanent class, which sets it aside. The relay never closes the
	// Publisher.
	Publisher message.Publisher

	// EventTopic, if set, has events sent to Publisher as well, from the first
	// one on: at least once, and in order for each aggregate. It returns an
	// event's topic, or "" to leave the event out.
	EventTopic func(event.Record) string
}

// A Relay publishes a namespace's events, dead letters and enqueued messages.
// Run as many as you like: one works, and the others stand by.
type Relay struct{ relay *relay.Relay }

// NewRelay returns a relay that has not started. Conn may be nil if the options
// have a Publisher. It should reconnect without limit, as with
// nats.MaxReconnects(-1). The caller keeps pool and conn, and closes them after
// [Relay.Run] has returned.
//
// It creates nothing. With a NATS connection it needs the namespace's streams,
// which the service or `outbox-relay migrate` creates, and waits for them.
func NewRelay(pool *pgxpool.Pool, conn *nats.Conn, options RelayOptions) (*Relay, error) {
	namespace, err := wire.ParseNamespace(options.Namespace)
	if err != nil {
		return nil, err
	}
	api, err := broker.ParseAPI(options.NATSDomain, options.NATSAPIPrefix)
	if err != nil {
		return nil, err
	}
	config := relay.Config{Namespace: namespace, API: api, Build: options.Build, Logger: options.Logger, Metrics: options.Metrics, EventTopic: options.EventTopic}
	if publisher := options.Publisher; publisher != nil {
		config.Publisher = func(ctx context.Context, m relay.Message) error {
			return publisher.Publish(m.Topic, toWatermill(ctx, m))
		}
	}
	r, err := relay.New(pool, conn, config)
	if err != nil {
		return nil, err
	}
	return &Relay{r}, nil
}

// toWatermill copies the headers, since the user's publisher may keep or change them.
func toWatermill(ctx context.Context, m relay.Message) *message.Message {
	out := message.NewMessage(m.ID, m.Body)
	out.SetContext(ctx)
	maps.Copy(out.Metadata, m.Headers)
	out.Metadata[KeyMetadata] = m.Key
	return out
}

// Run works until ctx ends, hands over to a standby, and returns nil. It waits
// out any outage. If the event stream holds something that PostgreSQL does not,
// it returns a permanent error that says how to reconcile the two.
func (r *Relay) Run(ctx context.Context) error { return r.relay.Run(ctx) }

// Alive is for a liveness probe. It returns an error if only a restart can
// help: a loop is stuck, or the NATS connection is closed for good. During an
// outage it returns nil.
func (r *Relay) Alive() error { return r.relay.Alive() }

// Ready is for a readiness probe. It returns why the relay cannot publish at
// the moment, or nil. A standby that could take over is ready.
func (r *Relay) Ready() error { return r.relay.Ready() }
