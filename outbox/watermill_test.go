package outbox_test

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/test/testenv"
)

func TestStockSubscriberReadsEvents(t *testing.T) {
	s := newService(t)
	record := event.Record{
		Stream: event.StreamID{Aggregate: "account", ID: "alice"}, Version: 1, ID: uuid.New(),
		Type: "opened", SchemaVersion: 1, Data: json.RawMessage(`{"owner":"Alice"}`), Time: time.Now(),
	}
	b := &pgx.Batch{}
	eventsql.QueueEvents(b, s.Schema, []event.Record{record})
	require.NoError(t, s.Pool.SendBatch(t.Context(), b).Close())

	subscriber, err := wmnats.NewSubscriber(wmnats.SubscriberConfig{URL: s.NATSURL}, nil)
	require.NoError(t, err)
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(t.Context(), string(s.Namespace)+".evt.account.>")
	require.NoError(t, err)
	m := testenv.Receive(t, "the event", messages)
	m.Ack()
	if m.UUID != record.ID.String() || string(m.Payload) != string(record.Data) || m.Metadata.Get("ce-type") != "account.opened" {
		t.Errorf("got %s, %s, %v", m.UUID, m.Payload, m.Metadata)
	}
}

// docs/outbox.md says why the other features are off.
func TestWatermillSuite(t *testing.T) {
	s := newService(t)
	// Older servers drop a message that they push to nobody, as when a subscriber
	// leaves at that instant. With a bystander they deliver it again.
	_, err := s.NATS.Subscribe(s.deliverSubject("*"), func(*nats.Msg) {})
	require.NoError(t, err)
	require.NoError(t, s.NATS.Flush())
	pubSub := func(_ *testing.T, group string) (message.Publisher, message.Subscriber) {
		return committingPublisher{s}, newSuiteSubscriber(s, group)
	}
	tests.TestPubSub(t, tests.Features{
		ConsumerGroups: true, GuaranteedOrder: true, Persistent: true, ForceShort: true,
		GenerateTopicFunc: func(c tests.TestContext) string { return s.topic + "." + string(c.TestID) },
	}, func(t *testing.T) (message.Publisher, message.Subscriber) { return pubSub(t, "shared") }, pubSub)
}

// A committingPublisher gives each Publish a transaction of its own.
type committingPublisher struct{ *service }

func (committingPublisher) Close() error { return nil }

func (p committingPublisher) Publish(topic string, messages ...*message.Message) error {
	ctx := context.Background()
	return pgx.BeginFunc(ctx, p.Pool, func(tx pgx.Tx) error { return p.box.Publisher(ctx, tx).Publish(topic, messages...) })
}
