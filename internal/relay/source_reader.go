package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/source"
)

const (
	// sourcePage is the most messages of one pull. It is under NATS's default limit on unacked ones.
	sourcePage = 500

	// A source's window is about how much may wait for its function. The rest stays in its stream.
	sourceWindow      = 2000
	sourceWindowBytes = 16 << 20
)

// A sourceReader turns a stream's messages into obligations to a source. It moves the
// source's place in the same transaction, and acks afterwards. It lasts until its first doubt.
type sourceReader struct {
	*term
	source.Declared

	place   source.Place // as PostgreSQL has it
	stream  jetstream.Stream
	wrapper sourceWrapper

	consumer jetstream.Consumer
	session  *pull.Session
	inbox    *sourceInbox
	received uint64 // deliveries
	worked   bool   // it has done something since it opened

	// openMessages and openBytes are no less than what waits for the source's function.
	openMessages, openBytes int
}

// run returns why the reader cannot go on.
func (r *sourceReader) run(ctx context.Context) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	defer r.session.Close()
	r.openMessages = sourceWindow
	checks := time.NewTicker(r.config.CheckInterval)
	defer checks.Stop()
	for pulling := false; ; {
		if !pulling {
			if err := r.awaitRoom(ctx); err != nil {
				return err
			}
			if err := r.session.Pull(sourcePage, maxBatchBytes+int(r.conn.MaxPayload()), false); err != nil {
				return err
			}
			pulling = true
		}
		var err error
		select {
		case first := <-r.inbox.arrivals:
			page, ended := r.inbox.drain(first)
			pulling, err = !ended, r.take(ctx, page)
		case <-checks.C:
			err = r.check(ctx)
		case err = <-r.inbox.failed:
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return err
		}
		r.worked = true
	}
}

func (r *sourceReader) take(ctx context.Context, page []arrival) error {
	if len(page) == 0 {
		return nil
	}
	place, commands := r.place, make([]owed, 0, len(page))
	for _, a := range page {
		// A consumer that starts at a time begins with the last message taken, if the stream still has it.
		if a.Stored != r.place.Stored || a.Seq > r.place.Sequence {
			commands = append(commands, r.wrapper.wrap(a))
			place.Sequence, place.Stored = a.Seq, a.Stored
			r.openMessages, r.openBytes = r.openMessages+1, r.openBytes+a.message.Size()
		}
		place.Passed, place.Unread = a.Seq, a.Pending
	}
	if err := r.admit(ctx, "take messages for "+r.Name, commands, func(b *pgx.Batch) { source.QueueSave(b, r.schema, r.Name, place) }); err != nil {
		return err
	}
	r.place, r.received = place, r.received+uint64(len(page))
	for _, a := range page {
		r.session.Ack(a.Seq, a.Number)
	}
	return nil
}

// awaitRoom asks PostgreSQL only if the source may have filled its window.
func (r *sourceReader) awaitRoom(ctx context.Context) error {
	full := func() bool { return r.openMessages >= sourceWindow || r.openBytes >= sourceWindowBytes }
	for waits := wait.Backoff(minHoldBack, slowestPace); full(); {
		err := r.read(ctx, "count the messages for "+r.Name, func(b *pgx.Batch) { source.QueueTaken(b, r.schema, r.Name, &r.openMessages, &r.openBytes) })
		if err != nil || !full() {
			return err
		}
		wait.Sleep(ctx, waits.NextBackOff(), nil)
		if err := r.look(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *sourceReader) check(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := r.session.Check(asking, scheduler.SessionStatus{Changes: r.received, Taken: len(r.inbox.arrivals)}); err != nil {
		return err
	}
	return r.look(ctx)
}

// look compares the stream with the source's place, and records how far behind the source is.
func (r *sourceReader) look(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := r.stream.Info(asking)
	if err != nil {
		return r.explain(err)
	}
	if incarnation(stream) != r.place.Stream || stream.State.LastSeq < r.place.Passed {
		return errors.New("the stream has been recreated, or has lost its tail")
	}
	consumer, err := r.consumer.Info(asking)
	if err != nil {
		return r.explain(err)
	}
	place, missed := r.place, ""
	if consumer.Delivered.Consumer == r.received { // no message is on its way here
		if place.Unread > 0 {
			missed = passMissed(&place, stream)
		}
		if consumer.NumPending == 0 {
			place.Passed = stream.State.LastSeq
		}
	}
	place.Unread = consumer.NumPending + consumer.Delivered.Consumer - min(r.received, consumer.Delivered.Consumer)
	if place == r.place {
		return nil
	}
	return r.save(ctx, place, missed)
}

// passMissed moves a place past the messages that the stream's limits or a purge have
// removed, and names them. Other kinds of stream remove messages as they are acked.
func passMissed(place *source.Place, stream *jetstream.StreamInfo) string {
	from, through := place.Passed+1, max(stream.State.FirstSeq, 1)-1
	if place.Passed == 0 || through < from || stream.Config.Retention != jetstream.LimitsPolicy {
		return ""
	}
	place.Passed = through
	return fmt.Sprintf("messages %d to %d left %s before the source had reached them", from, through, stream.Config.Name)
}

func (r *sourceReader) save(ctx context.Context, place source.Place, missed string) error {
	err := r.write(ctx, "record the place of "+r.Name, func(b *pgx.Batch) {
		source.QueueSave(b, r.schema, r.Name, place)
		if missed != "" {
			source.QueueMissed(b, r.schema, r.Name, missed)
		}
	})
	if err != nil {
		return err
	}
	r.place = place
	if missed != "" {
		r.log.Error("a source may have missed messages", "source", r.Name, "reason", missed)
	}
	return nil
}

// An arrival is a message, or with none the end of a pull.
type arrival struct {
	message *nats.Msg
	pull.Delivery
}

// A sourceInbox is the [pull.Listener] of a reader. It has room for a whole pull.
type sourceInbox struct {
	arrivals chan arrival
	failed   chan error
	broken   bool // only the session's goroutine uses it
}

func newSourceInbox() *sourceInbox {
	return &sourceInbox{arrivals: make(chan arrival, sourcePage+1), failed: make(chan error, 1)}
}

func (in *sourceInbox) Delivered(m *nats.Msg, d pull.Delivery) { in.add(arrival{m, d}) }
func (in *sourceInbox) PullEnded(int)                          { in.add(arrival{}) }

func (in *sourceInbox) Failed(err error) {
	if !in.broken {
		in.broken = true
		in.failed <- err
	}
}

func (in *sourceInbox) add(a arrival) {
	if in.broken {
		return
	}
	select {
	case in.arrivals <- a:
	default:
		in.Failed(errors.New("the server sent more than was asked for"))
	}
}

// drain returns the messages that have arrived, and whether they end the pull.
func (in *sourceInbox) drain(first arrival) (page []arrival, ended bool) {
	for a := first; a.message != nil; a = <-in.arrivals {
		page = append(page, a)
		if len(in.arrivals) == 0 {
			return page, false
		}
	}
	return page, true
}
