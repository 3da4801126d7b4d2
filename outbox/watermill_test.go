package outbox_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/eventsql"
	"github.com/settle/settle/internal/testenv"
)

func TestStockSubscriberReadsEvents(t *testing.T) {
	s := newService(t)
	record := event.Record{
		Stream: event.StreamID{Aggregate: "account", ID: "alice"}, Version: 1, ID: uuid.New(),
		Type: "opened", SchemaVersion: 1, Data: json.RawMessage(`{"owner":"Alice"}`), Time: time.Now(),
	}
	b := &pgx.Batch{}
	eventsql.QueueEvents(b, s.Schema, []event.Record{record})
	must(t, s.Pool.SendBatch(t.Context(), b).Close())

	subscriber, err := wmnats.NewSubscriber(wmnats.SubscriberConfig{URL: s.NATSURL}, nil)
	must(t, err)
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(t.Context(), string(s.Namespace)+".evt.account.>")
	must(t, err)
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
	must(t, err)
	must(t, s.NATS.Flush())
	pubSub := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
		t.Helper()
		subscriber, err := wmnats.NewSubscriber(wmnats.SubscriberConfig{
			URL: s.NATSURL, QueueGroupPrefix: group,
			SubjectCalculator: func(group, topic string) *wmnats.SubjectDetail {
				return &wmnats.SubjectDetail{Primary: topic, QueueGroup: group}
			},
			JetStream: wmnats.JetStreamConfig{
				SubscribeOptions: []nats.SubOpt{nats.ManualAck()}, DurablePrefix: group, DurableCalculator: durableName,
			},
		}, nil)
		must(t, err)
		return committingPublisher{s}, provisionedSubscriber{subscriber, s, group}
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

// A provisionedSubscriber creates the stock subscriber's consumer beforehand, as
// an operator would. One that the subscriber creates, it deletes when it closes.
type provisionedSubscriber struct {
	message.Subscriber
	service *service
	group   string
}

func durableName(group, topic string) string { return strings.ReplaceAll(group+"_"+topic, ".", "_") }

func (s *service) deliverSubject(consumer string) string {
	return "deliver." + string(s.Namespace) + "." + consumer
}

func (s provisionedSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	name := durableName(s.group, topic)
	_, err := s.service.stream.CreateOrUpdatePushConsumer(ctx, jetstream.ConsumerConfig{
		Durable: name, FilterSubject: topic, DeliverSubject: s.service.deliverSubject(name), DeliverGroup: s.group,
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: 500 * time.Millisecond, MaxAckPending: 1,
	})
	if err != nil {
		return nil, err
	}
	return s.Subscriber.Subscribe(ctx, topic)
}
