// Package peer is the usual Go stack, for deposits: a Watermill Router on
// watermill-nats, one pgx transaction for each command with an inbox, and the
// watermill-sql Forwarder as the outbox.
package peer

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// Durable names the peer's consumer and its queue group.
const Durable = "peer"

const (
	// inFlightEach keeps every subscriber busy, though NATS deals out messages at random.
	inFlightEach = 8
	forwardBatch = 1000
	ackWait      = time.Minute
	subjectKey   = "subject"
)

// Tuning holds the settings that decide the peer's speed.
type Tuning struct {
	Subscribers int           `json:"subscribers"` // 1 has one command in flight, which keeps order
	Forwarders  int           `json:"forwarders"`  // each has an outbox table, for its share of the accounts
	Poll        time.Duration `json:"poll"`        // of an empty outbox
}

// Conns returns the size of a pool in which nobody waits.
func (t Tuning) Conns() int { return t.Subscribers + t.Forwarders }

// Consumer returns the consumer that [Run] binds to. It starts paused, or the
// first subscriber to arrive would be sent every command in flight.
func (t Tuning) Consumer() jetstream.ConsumerConfig {
	inFlight := t.Subscribers * inFlightEach
	if t.Subscribers == 1 {
		inFlight = 1
	}
	return jetstream.ConsumerConfig{
		Durable: Durable, DeliverGroup: Durable, DeliverSubject: nats.NewInbox(), PauseUntil: new(time.Now().Add(time.Hour)),
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: ackWait, MaxAckPending: inFlight,
	}
}

type service struct {
	Tuning
	namespace wire.Namespace
	pool      *pgxpool.Pool
	logger    watermill.LoggerAdapter
	outbox    wmsql.DefaultPostgreSQLSchema

	insertInbox, selectAccount, updateAccount, insertEvent string
}

// Run serves a namespace that has [Schema] until ctx ends. It calls ready once
// every subscriber is listening.
func Run(ctx context.Context, namespace wire.Namespace, pool *pgxpool.Pool, conn *nats.Conn, tuning Tuning, ready func()) error {
	schema := postgres.Schema(namespace)
	s := &service{
		Tuning: tuning, namespace: namespace, pool: pool, logger: watermill.NewStdLogger(false, false),
		outbox: wmsql.DefaultPostgreSQLSchema{
			GenerateMessagesTableName: func(topic string) string { return schema.SQL("settle." + topic) },
			SubscribeBatchSize:        forwardBatch,
		},
		insertInbox: schema.SQL(insertInbox), selectAccount: schema.SQL(selectAccount),
		updateAccount: schema.SQL(updateAccount), insertEvent: schema.SQL(insertEvent),
	}
	router, err := message.NewRouter(message.RouterConfig{}, s.logger)
	if err != nil {
		return err
	}
	commands, err := wmnats.NewSubscriberWithNatsConn(conn, wmnats.SubscriberSubscriptionConfig{
		QueueGroupPrefix: Durable, SubscribersCount: s.Subscribers, AckWaitTimeout: ackWait, Unmarshaler: &withSubject{},
		JetStream: wmnats.JetStreamConfig{
			DurablePrefix: Durable, AckAsync: true,
			SubscribeOptions: []nats.SubOpt{nats.Bind(namespace.CommandStream(), Durable), nats.ManualAck()},
		},
	}, s.logger)
	if err != nil {
		return err
	}
	router.AddConsumerHandler("deposit", string(namespace)+".cmd.>", commands, s.deposit)

	group, ctx := errgroup.WithContext(ctx)
	for n := range s.Forwarders {
		f, err := s.newForwarder(outboxTopic(n), conn)
		if err != nil {
			return err
		}
		group.Go(func() error { return f.Run(ctx) })
		select {
		case <-f.Running():
		case <-ctx.Done():
		}
	}
	group.Go(func() error { return router.Run(ctx) })
	select {
	case <-router.Running():
		ready()
	case <-ctx.Done():
	}
	return group.Wait()
}

func (s *service) newForwarder(topic string, conn *nats.Conn) (*forwarder.Forwarder, error) {
	events, err := wmnats.NewPublisherWithNatsConn(conn, wmnats.PublisherPublishConfig{
		Marshaler: &wmnats.NATSMarshaler{}, SubjectCalculator: wmnats.DefaultSubjectCalculator,
		JetStream: wmnats.JetStreamConfig{TrackMsgId: true},
	}, s.logger)
	if err != nil {
		return nil, err
	}
	rows, err := wmsql.NewSubscriber(wmsql.BeginnerFromPgx(s.pool), wmsql.SubscriberConfig{
		SchemaAdapter: s.outbox, InitializeSchema: true, PollInterval: s.Poll,
		OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{
			GenerateMessagesOffsetsTableName: func(topic string) string { return s.outbox.MessagesTable(topic) + "_offsets" },
		},
	}, s.logger)
	if err != nil {
		return nil, err
	}
	return forwarder.NewForwarder(rows, events, s.logger, forwarder.Config{ForwarderTopic: topic})
}

func outboxTopic(n int) string { return fmt.Sprintf("outbox%d", n) }

// withSubject passes on the subject, which names the account.
type withSubject struct{ wmnats.NATSMarshaler }

func (u *withSubject) Unmarshal(raw *nats.Msg) (*message.Message, error) {
	m, err := u.NATSMarshaler.Unmarshal(raw)
	if err == nil {
		m.Metadata.Set(subjectKey, raw.Subject)
	}
	return m, err
}
