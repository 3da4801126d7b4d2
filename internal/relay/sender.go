package relay

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	maxCommandsPerBatch = 1000

	// batchAckTimeout leaves time for a server that syncs each write to store a whole batch.
	batchAckTimeout = 10 * time.Second

	// maxRefusedLanes stops a pass in which the stream refuses nearly everything.
	maxRefusedLanes = 10_000

	// refusalPrefix tells the sender's reasons from those of a consumer, which may fail
	// a command before the sender has recorded that it was sent.
	refusalPrefix = "not sent: "
)

// A sender publishes the obligations that are not in the command stream, in the order
// of their ids and without waiting between them. It needs no care to keep their order:
// the consumer drops one that has overtaken another, and the sweep has it sent again.
//
// The messages have no Nats-Msg-Id, since the duplicate window would swallow a resend.
type sender struct {
	*term
	async jetstream.JetStream
	sweep sweep

	// cursor is the id up to which each obligation has been sent, or is in a refused lane.
	cursor int64

	// refused has the first refused id of each lane that this pass leaves alone.
	refused  map[string]int64
	warnings rate.Sometimes

	checked    time.Time // when the stream was last looked at; zero after a failure
	reconnects uint64
}

func newSender(t *term) *sender {
	async := t.config.API.Open(t.conn, jetstream.WithPublishAsyncTimeout(batchAckTimeout))
	t.doubt.Store(true) // NATS may have lost anything since the last term
	return &sender{
		term: t, async: async, sweep: sweep{term: t}, refused: map[string]int64{},
		warnings: rate.Sometimes{Interval: reminderInterval},
	}
}

func (s *sender) close(context.Context) { s.async.CleanupPublisher() }

func (s *sender) step(ctx context.Context) (next progress, err error) {
	if reconnects := s.conn.Stats().Reconnects; reconnects != s.reconnects {
		s.reconnects, s.checked = reconnects, time.Time{}
		s.doubt.Store(true)
	}
	due := time.Since(s.checked) >= s.config.CheckInterval
	if due {
		for _, id := range s.refused {
			s.cursor = min(s.cursor, id-1)
		}
		clear(s.refused)
		err = s.sweep.lookAtStream(ctx)
		s.checked = time.Now()
	}
	if err == nil && (due || s.sweep.urgent || s.doubt.Load()) {
		s.cursor, err = s.sweep.nextPage(ctx, s.cursor)
	}
	if err == nil && len(s.refused) < maxRefusedLanes {
		next, err = s.sendNext(ctx)
	}
	switch {
	case err != nil:
		s.checked = time.Time{}
		return idle, err
	case s.sweep.urgent:
		return behind, nil
	}
	return next, nil
}

// An unsent is an obligation that is being published.
type unsent struct {
	obligation.Ref
	lane    string
	message nats.Msg
	answer  jetstream.PubAckFuture
	refusal error
}

func (s *sender) sendNext(ctx context.Context) (progress, error) {
	batch, full, err := s.readUnsent(ctx)
	if err != nil || len(batch) == 0 {
		return idle, err
	}
	if batch[len(batch)-1].ID > s.lastObligation.Load() {
		if err := s.confirm(ctx); err != nil {
			return idle, err
		}
	}
	for _, u := range batch {
		if s.refused[u.lane] == 0 && u.refusal == nil {
			u.answer, u.refusal = s.async.PublishMsgAsync(&u.message, jetstream.WithRetryAttempts(0))
		}
	}
	var (
		ids, sequences []int64
		failures       []obligation.Failure
		outage         error
	)
	for _, u := range batch {
		sequence := u.await(ctx)
		switch {
		case s.refused[u.lane] != 0: // if it was stored, the consumer will drop it
		case u.refusal == nil:
			ids, sequences = append(ids, u.ID), append(sequences, sequence)
			s.sweep.sawSequence(sequence)
		default:
			s.refused[u.lane] = u.ID
			if errors.Is(u.refusal, jetstream.ErrNoStreamResponse) {
				outage = broker.Classify("publish to "+s.config.Namespace.CommandStream(), u.refusal)
			}
			outage = cmp.Or(outage, ctx.Err(), s.connected())
			if outage == nil {
				failures = append(failures, s.reportRefusal(u))
			}
		}
	}
	s.metrics.commands.Add(float64(len(ids)))
	ctx, cancel := withGrace(ctx)
	defer cancel()
	err = s.write(ctx, "record sent commands", func(b *pgx.Batch) {
		b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) // losing this commit costs a repeat
		b.Queue(s.schema.SQL(`
			UPDATE settle.obligations o SET sequence = f.sequence,
				reason = CASE WHEN NOT starts_with(reason, $3::text) THEN reason END,
				failed_at = CASE WHEN NOT starts_with(reason, $3::text) THEN failed_at END
			FROM `+obligation.Unlocked(`$2::bigint[]`, "sequence")), ids, sequences, refusalPrefix)
		obligation.QueueRefusals(b, s.schema, failures)
	})
	if err != nil {
		return idle, err
	}
	s.cursor = batch[len(batch)-1].ID
	return progressAfter(len(batch), full), outage
}

// await returns the sequence at which the message was stored, or sets u.refusal.
func (u *unsent) await(ctx context.Context) int64 {
	if u.answer == nil {
		return 0
	}
	select {
	case ack := <-u.answer.Ok():
		return int64(ack.Sequence)
	case u.refusal = <-u.answer.Err():
	case <-ctx.Done():
		u.refusal = ctx.Err()
	}
	return 0
}

func (s *sender) reportRefusal(u *unsent) obligation.Failure {
	err := u.refusal
	if errors.Is(err, jetstream.ErrAsyncPublishTimeout) {
		err = unanswered(s.conn)
	}
	err = broker.Classify("publish", err)
	s.metrics.refusals.WithLabelValues(string(errors.Describe(err).Class)).Inc()
	s.warnings.Do(func() {
		s.log.Warn("the command stream refused a command; its aggregate's later ones wait, and it will be tried again",
			"obligation", u.ID, "topic", wire.Printable(u.message.Subject, maxHeaderValue), "error", err)
	})
	return obligation.NewFailure(u.ID, refusalPrefix+err.Error())
}

func (s *sender) readUnsent(ctx context.Context) (batch []*unsent, full bool, err error) {
	err = s.read(ctx, "read the obligations", func(b *pgx.Batch) {
		b.Queue(s.schema.SQL(`
			SELECT id, nonce, lane, message_id, topic, headers, body, through >= $3::bigint
			FROM (
				SELECT *, sum(size) OVER (ORDER BY id) AS through
				FROM (SELECT *, octet_length(body) + octet_length(headers::text) AS size FROM settle.obligations
				      WHERE id > $1::bigint AND sequence IS NULL ORDER BY id LIMIT $2::integer) sized
			) counted WHERE through - size < $3::bigint ORDER BY id`), s.cursor, maxCommandsPerBatch, maxBatchBytes,
		).Query(func(rows pgx.Rows) (err error) {
			batch, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (*unsent, error) {
				var (
					u       unsent
					id      string
					headers []byte
				)
				err := row.Scan(&u.ID, &u.Nonce, &u.lane, &id, &u.message.Subject, &headers, &u.message.Data, &full)
				u.refusal = u.setHeaders(id, headers)
				return &u, err
			})
			return err
		})
	})
	return batch, full || len(batch) == maxCommandsPerBatch, err
}

func (u *unsent) setHeaders(messageID string, stored []byte) error {
	var headers map[string]string
	if err := json.Unmarshal(stored, &headers); err != nil {
		return fmt.Errorf("read headers: %w", err)
	}
	u.message.Header = natsHeader(messageID, headers)
	u.message.Header.Set(wire.HeaderObligation, u.String())
	return nil
}
