package relay

import (
	"context"
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// sourceAckWait can be long because nothing relies on it: a new consumer delivers from the source's place.
	sourceAckWait = time.Hour

	// sourceConsumerLife is how long NATS keeps a consumer that nobody pulls from, where it may remove it at all.
	sourceConsumerLife = time.Hour
)

// open makes a consumer that delivers from the source's place.
func (r *sourceReader) open(ctx context.Context) (err error) {
	if err := r.connected(); err != nil {
		return err
	}
	var (
		place source.Place
		age   time.Duration
	)
	asked, reconnects := time.Now(), r.conn.Stats().Reconnects
	// After the turn, no earlier reader's write can still commit.
	r.admitting.Lock()
	err = r.writeInTurn(ctx, "read the place of "+r.Name, "obligations", func(b *pgx.Batch) {
		asked = time.Now()
		source.QueueFind(b, r.schema, r.Name, &place, &age)
		lease.Confirm(b, r.schema, r.lease) // the stream may drop the messages before the place
	})
	r.admitting.Unlock()
	if err != nil {
		return err
	}

	asking, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	r.wrapper, err = r.newWrapper(asking)
	if err != nil {
		return err
	}
	r.stream, err = r.js.Stream(asking, r.Stream)
	if err != nil {
		return r.explain(err)
	}
	info := r.stream.CachedInfo()
	if err := r.checkStream(&info.Config); err != nil {
		return err
	}
	// The servers' clocks may differ, so only the time that has passed is taken from PostgreSQL.
	config, err := r.consumerConfig(asking, place, info, info.TimeStamp.Add(-age-time.Since(asked)))
	if err != nil {
		return r.explain(err)
	}
	if err := r.replaceConsumer(asking, config, info.Config.Retention); err != nil {
		return r.explain(err)
	}

	if place.Stream != incarnation(info) || info.State.LastSeq < place.Passed {
		place.Stream, place.Passed = incarnation(info), 0
	}
	missed := passMissed(&place, info)
	place.Unread = r.consumer.CachedInfo().NumPending
	if err := r.save(ctx, place, missed); err != nil {
		return err
	}
	r.inbox = newSourceInbox()
	r.session, err = pull.Open(r.js, reconnects, r.consumer, r.inbox)
	return err
}

func incarnation(info *jetstream.StreamInfo) string {
	return info.Config.Name + " " + info.Created.UTC().Format(time.RFC3339Nano)
}

// checkStream refuses what NATS would accept, and then deliver nothing or the wrong thing for.
func (r *sourceReader) checkStream(config *jetstream.StreamConfig) error {
	if config.Name == r.config.Namespace.CommandStream() {
		return errors.New("a source cannot read the service's own commands")
	}
	rewrites := config.SubjectTransform != nil || config.Mirror != nil || len(config.Sources) > 0
	if r.Filter == "" || rewrites {
		return nil
	}
	for _, subject := range config.Subjects {
		if overlap(r.Filter, subject) {
			return nil
		}
	}
	return fmt.Errorf("the filter %s matches none of the subjects of %s, which are %s", r.Filter, r.Stream, strings.Join(config.Subjects, ", "))
}

// overlap reports whether some subject matches both filters.
func overlap(a, b string) bool {
	x, y := strings.Split(a, "."), strings.Split(b, ".")
	for i := range min(len(x), len(y)) {
		switch {
		case x[i] == ">" || y[i] == ">":
			return true
		case x[i] != y[i] && x[i] != "*" && y[i] != "*":
			return false
		}
	}
	return len(x) == len(y)
}

// consumerConfig trusts the place's sequence only if the stream bears it out. A stream that was
// recreated, restored or cut short is read from the time of the last message taken.
func (r *sourceReader) consumerConfig(ctx context.Context, place source.Place, info *jetstream.StreamInfo, declared time.Time) (jetstream.ConsumerConfig, error) {
	config := jetstream.ConsumerConfig{
		Durable:     fmt.Sprintf("%s%d~%s", r.consumerPrefix(), r.lease.Epoch, rand.Text()[:4]),
		Description: fmt.Sprintf("The source %s of the service %s", r.Name, r.config.Namespace),
		AckPolicy:   jetstream.AckExplicitPolicy, AckWait: sourceAckWait, FilterSubject: r.Filter,
	}
	// An interest stream keeps a message only for the consumers that it has.
	if info.Config.Retention != jetstream.InterestPolicy && info.Config.ConsumerLimits.InactiveThreshold == 0 {
		config.InactiveThreshold = sourceConsumerLife
	}
	switch {
	case info.Config.Retention == jetstream.WorkQueuePolicy, place.Sequence == 0 && r.FromBeginning:
		return config, nil
	case place.Sequence == 0:
		config.DeliverPolicy, config.OptStartTime = jetstream.DeliverByStartTimePolicy, &declared
		return config, nil
	}
	storedAt, err := broker.StoredAt(ctx, r.js, r.stream, place.Sequence)
	switch {
	case err != nil && !errors.Is(err, jetstream.ErrMsgNotFound):
		return config, err
	case err == nil && storedAt.UnixNano() == place.Stored:
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, place.Sequence+1
	default:
		config.DeliverPolicy, config.OptStartTime = jetstream.DeliverByStartTimePolicy, new(time.Unix(0, place.Stored))
	}
	return config, nil
}

// consumerPrefix starts the name of each of the source's consumers. No name can hold its tilde.
func (r *sourceReader) consumerPrefix() string {
	return string(r.config.Namespace) + "~" + r.Name + "~"
}

// replaceConsumer deletes the source's earlier consumers. A work queue allows only one
// at a time, and an interest stream drops its messages if it is left with none.
func (r *sourceReader) replaceConsumer(ctx context.Context, config jetstream.ConsumerConfig, retention jetstream.RetentionPolicy) (err error) {
	var earlier []string
	names := r.stream.ConsumerNames(ctx)
	for name := range names.Name() {
		rest, ours := strings.CutPrefix(name, r.consumerPrefix())
		rest, _, _ = strings.Cut(rest, "~")
		epoch, _ := strconv.ParseInt(rest, 10, 64)
		if ours && (epoch <= r.lease.Epoch || retention != jetstream.InterestPolicy) {
			earlier = append(earlier, name)
		}
	}
	if err := names.Err(); err != nil {
		return err
	}
	remove := func() error {
		for _, name := range earlier {
			if err := r.stream.DeleteConsumer(ctx, name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
				return err
			}
		}
		earlier = nil
		return nil
	}
	if retention != jetstream.InterestPolicy {
		if err := remove(); err != nil {
			return err
		}
	}
	r.consumer, err = r.stream.CreateConsumer(ctx, config)
	if err != nil {
		return err
	}
	return remove()
}

// explain words a failed request for an operator.
func (r *sourceReader) explain(err error) error {
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return fmt.Errorf("there is no stream %s", r.Stream)
	case errors.Is(err, context.DeadlineExceeded):
		err = unanswered(r.conn)
	}
	return broker.Classify("read stream "+r.Stream, broker.ExplainConsumerLimit(err))
}
