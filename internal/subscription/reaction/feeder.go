package reaction

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// pageEvents is how many positions of the log a feed gets in one turn.
	pageEvents = 1000

	// window is about how many deliveries one subscriber may have in the command
	// stream, so that a long history or a slow reaction cannot crowd commands out.
	// Those on one subject count for at most perSubject, so that an aggregate
	// which is stuck does not stop the others.
	window     = 4000
	perSubject = 100

	minPollGap      = 5 * time.Millisecond // however many wake-ups arrive
	maxPollWait     = 500 * time.Millisecond
	maxFailureDelay = 5 * time.Second
	stepTimeout     = 30 * time.Second
	logEvery        = 30 * time.Second
)

// A feeder publishes each event as a command to the subscribers that handle it,
// and then commits their positions.
//
// It keeps each aggregate's order however it fails: a delivery is published only
// once the one before is stored, and whatever a restarted or deposed feeder
// repeats has an id that the journal already knows.
type feeder struct {
	host   *server.Host
	store  Store
	client *client.Client
	js     jetstream.JetStream

	pending map[string]int // by feed: no less than its share of the window
}

func newFeeder(h *server.Host, store Store) (*feeder, error) {
	js, err := jetstream.New(h.NATS)
	if err != nil {
		return nil, err
	}
	c, err := client.New(h.NATS, client.Options{Namespace: string(h.Namespace)})
	return &feeder{host: h, store: store, client: c, js: js}, err
}

// run feeds for as long as this replica has the lease.
func (f *feeder) run(ctx context.Context, l lease.Lease) {
	woken := make(chan struct{}, 1)
	wakeUps, err := f.host.NATS.Subscribe(outgoing.WakeSubject(f.host.Namespace), func(*nats.Msg) {
		select {
		case woken <- struct{}{}:
		default:
		}
	})
	if err == nil { // without them, polling finds the events a little later
		defer func() { _ = wakeUps.Unsubscribe() }()
	}
	f.pending = map[string]int{}
	polls, failures := wait.Backoff(minPollGap, maxPollWait), wait.Backoff(100*time.Millisecond, maxFailureDelay)
	sometimes := rate.Sometimes{Interval: logEvery}
	for ctx.Err() == nil {
		moved, err := f.round(ctx, l)
		switch {
		case ctx.Err() != nil, errors.CodeOf(err) == errors.CodeLockExpired:
			return
		case err != nil:
			sometimes.Do(func() { f.host.Logger.Warn("cannot pass events on to a reaction", "error", err) })
		default:
			failures.Reset()
		}
		wait.Sleep(ctx, minPollGap, nil)
		if err != nil && !moved {
			wait.Sleep(ctx, failures.NextBackOff(), nil)
		} else if moved || wait.Sleep(ctx, polls.NextBackOff(), woken) {
			polls.Reset()
		}
	}
}

// round gives each feed that is behind one turn, and reports whether any moved.
func (f *feeder) round(ctx context.Context, l lease.Lease) (moved bool, err error) {
	asking, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	feeds, err := f.store.Behind(asking)
	for _, feed := range feeds {
		advanced, failure := f.turn(ctx, l, feed)
		moved, err = moved || advanced, cmp.Or(err, failure)
	}
	return moved, err
}

func (f *feeder) turn(ctx context.Context, l lease.Lease, feed Feed) (moved bool, err error) {
	working, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if room, err := f.hasRoom(working, feed); !room {
		return false, err
	}
	through := min(feed.Position+pageEvents, feed.LogEnd)
	events, err := f.store.Next(working, feed, through)
	if err != nil {
		return false, err
	}
	stored, failure := f.publish(working, feed, events)
	if stored < len(events) {
		through = events[stored].Position - 1
	}
	if through == feed.Position {
		return false, failure
	}

	working, cancel = context.WithTimeout(ctx, stepTimeout) // what was stored counts, however long it took
	defer cancel()
	b := &pgx.Batch{}
	lease.Fence(b, f.store.Schema, l)
	f.store.QueueAdvance(b, feed, through)
	err = postgres.Classify("record the position of "+feed.Name, f.host.Pool.SendBatch(working, b).Close())
	return err == nil, cmp.Or(err, failure)
}

// publish returns how many of the events, from the first on, NATS has stored.
func (f *feeder) publish(ctx context.Context, feed Feed, events []eventlog.Entry) (stored int, err error) {
	commands := postgres.Column(events, func(e *eventlog.Entry) client.Command {
		command := client.Command{
			Aggregate: engine.InboxName(feed.Name, e.Stream.Aggregate), Name: e.Type, AggregateID: e.Stream.ID,
			ID: feed.CommandID(&e.Record), CorrelationID: e.CorrelationID,
		}
		if command.CorrelationID != "" && f.client.Check(command) != nil {
			command.CorrelationID = "" // it is only for the readers of a dead letter
		}
		return command
	})
	f.pending[feed.Name] += len(events)
	confirmed := make([]bool, len(events)+1)
	for result := range f.client.PublishAll(ctx, slices.Values(commands)) {
		confirmed[result.Index], err = result.Err == nil, cmp.Or(err, result.Err)
	}
	return slices.Index(confirmed, false), err
}

// hasRoom asks NATS only if the feed may have filled its window.
func (f *feeder) hasRoom(ctx context.Context, feed Feed) (bool, error) {
	if pending, known := f.pending[feed.Name]; known && pending < window {
		return true, nil
	}
	stream, err := f.js.Stream(ctx, f.host.Namespace.CommandStream())
	if err != nil {
		return false, broker.Classify("look up the command stream", err)
	}
	pending, asked := 0, map[string]bool{}
	for _, e := range feed.Events {
		if asked[e.Aggregate] {
			continue
		}
		asked[e.Aggregate] = true
		stored := string(f.host.Namespace) + ".part.*." + engine.InboxName(feed.Name, e.Aggregate) + ".>"
		info, err := stream.Info(ctx, jetstream.WithSubjectFilter(stored))
		if err != nil {
			return false, broker.Classify("count the deliveries to "+feed.Name, err)
		}
		for _, count := range info.State.Subjects {
			pending += int(min(count, perSubject))
		}
	}
	f.pending[feed.Name] = pending
	return pending < window, nil
}
