package outbox_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"
)

// A suiteSubscriber gives each subscription a stock subscriber, and closes that
// only between two messages. The stock one closes its channel without waiting
// for a send that is under way, which is a data race and can panic.
type suiteSubscriber struct {
	service *service
	group   string

	open    context.Context
	close   context.CancelFunc
	running errgroup.Group
}

func newSuiteSubscriber(service *service, group string) *suiteSubscriber {
	s := &suiteSubscriber{service: service, group: group}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

func (s *suiteSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	gate := &handover{}
	stock, err := s.newStock(ctx, topic, gate)
	if err != nil {
		return nil, err
	}
	in, err := stock.Subscribe(context.WithoutCancel(ctx), topic)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx)
	context.AfterFunc(s.open, stop)
	s.running.Go(func() error {
		<-ctx.Done()
		gate.Lock() // for good
		return stock.Close()
	})
	out := make(chan *message.Message)
	s.running.Go(func() error {
		defer close(out)
		for m := range in {
			gate.Unlock()
			select {
			case out <- m:
			case <-ctx.Done():
			}
		}
		return nil
	})
	return out, nil
}

func (s *suiteSubscriber) Close() error {
	s.close()
	return s.running.Wait()
}

// newStock creates the subscriber's consumer beforehand, as an operator would.
// One that the subscriber creates, it deletes when it closes.
func (s *suiteSubscriber) newStock(ctx context.Context, topic string, unmarshaler wmnats.Unmarshaler) (*wmnats.Subscriber, error) {
	name := durableName(s.group, topic)
	_, err := s.service.stream.CreateOrUpdatePushConsumer(ctx, jetstream.ConsumerConfig{
		Durable: name, FilterSubject: topic, DeliverSubject: s.service.deliverSubject(name), DeliverGroup: s.group,
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: 500 * time.Millisecond, MaxAckPending: 1,
	})
	if err != nil {
		return nil, err
	}
	return wmnats.NewSubscriber(wmnats.SubscriberConfig{
		URL: s.service.NATSURL, QueueGroupPrefix: s.group, Unmarshaler: unmarshaler,
		SubjectCalculator: func(group, topic string) *wmnats.SubjectDetail {
			return &wmnats.SubjectDetail{Primary: topic, QueueGroup: group}
		},
		JetStream: wmnats.JetStreamConfig{
			SubscribeOptions: []nats.SubOpt{nats.ManualAck()}, DurablePrefix: s.group, DurableCalculator: durableName,
		},
	}, nil)
}

func durableName(group, topic string) string { return strings.ReplaceAll(group+"_"+topic, ".", "_") }

func (s *service) deliverSubject(consumer string) string {
	return "deliver." + string(s.Namespace) + "." + consumer
}

// A handover is the stock unmarshaler, and a lock that is held from when a
// message is decoded until it has been taken from the stock subscriber's channel.
type handover struct{ sync.Mutex }

func (h *handover) Unmarshal(raw *nats.Msg) (*message.Message, error) {
	m, err := new(wmnats.NATSMarshaler).Unmarshal(raw)
	if err == nil && !h.TryLock() {
		return nil, errors.New("the subscriber is closing")
	}
	return m, err
}
