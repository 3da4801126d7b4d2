package relay

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	statementTimeout = 10 * time.Second // for each round trip to PostgreSQL
	requestTimeout   = 5 * time.Second  // for each request to JetStream
	graceTimeout     = time.Second      // for recording, as a term ends, what was published

	// maxBatchBytes bounds the bodies in a batch, not counting its last one.
	maxBatchBytes = 4 << 20
)

// A term is the relay's work under one epoch of the lease. Nothing in it
// outlives the epoch, so a new term starts from what the servers say.
type term struct {
	*Relay
	lease  lease.Lease
	health *health

	// Workers that the configuration has no use for are nil.
	sequencer, placed, events, forwarder, deadLetters, messages, holds, schedule, feeder, sender, poller *worker
	workers                                                                                              []*worker
	closers                                                                                              []func(context.Context)

	eventWatermark, deadLetterWatermark, messageWatermark, scheduleWatermark *watermark

	// reconciled is set once the event stream is known not to be ahead of the
	// log. Positions given out before then could hide a stream that is ahead.
	reconciled atomic.Bool
	logEnd     atomic.Int64 // the last position known to be given out, and to be safe from a failover
	announced  atomic.Int64 // the highest position that wake-ups have named since followPlaced last looked

	sequenced chan sequenced // to the event publisher, which need not get them all

	admitting      sync.Mutex   // held while obligations are being added
	lastObligation atomic.Int64 // the highest id that this term has added, in a commit that succeeded
	hasReactions   atomic.Bool  // the feeder wants to hear of each new position
	doubt          atomic.Bool  // there has been a sign of loss since the sweep's last urgent pass began

	seen map[string]*seenStream // by name; each belongs to the worker of its stream

	permitted time.Time // when the sequencer last let commits place their events
}

func newTerm(r *Relay, l lease.Lease) *term {
	t := &term{
		Relay: r, lease: l, health: newHealth(r.log), sequenced: make(chan sequenced, 2),
		eventWatermark:      newIDWatermark("event_outbox", "true"),
		deadLetterWatermark: newIDWatermark("dead_letter_outbox", "true"),
		messageWatermark:    newIDWatermark("outbox", "NOT held"),
		scheduleWatermark:   newScheduleWatermark(),
	}
	namespace := r.config.Namespace
	t.seen = map[string]*seenStream{namespace.CommandStream(): {}, namespace.EventStream(): {}, namespace.DeadLetterStream(): {}}
	t.sequencer = t.addWorker("sequencer", untilWoken, t.sequence)
	t.closers = append(t.closers, t.withdrawPermit)
	if r.conn == nil {
		t.reconciled.Store(true)
	} else {
		events, deadLetters, sender := newEventPublisher(t), newDeadLetterPublisher(t), newSender(t)
		t.placed = t.addWorker("placed", untilWoken, t.followPlaced)
		t.events = t.addWorker("events", r.config.CheckInterval, events.step)
		t.deadLetters = t.addWorker("dead letters", r.config.CheckInterval, deadLetters.step)
		t.feeder = t.addWorker("feeder", untilWoken, newFeeder(t).step)
		t.sender = t.addWorker("sender", r.config.CheckInterval, sender.step)
		sources := newSourceKeeper(t)
		t.addWorker("sources", 0, sources.step) // it sleeps at the start of its step
		t.closers = append(t.closers, events.appender.close, deadLetters.appender.close, sender.close, sources.close)
	}
	if r.config.EventTopic != nil {
		f := &forwarder{term: t}
		t.forwarder = t.addWorker("forwarder", saveInterval, f.step)
		t.closers = append(t.closers, f.close)
	}
	m := &outboxPublisher{term: t}
	t.messages = t.addWorker("messages", untilWoken, m.sendFresh)
	t.holds = t.addWorker("holds", untilWoken, m.sendHeld)
	t.schedule = t.addWorker("schedule", untilWoken, (&releaser{term: t}).step)
	t.poller = t.addWorker("poller", untilWoken, newPoller(t).step)
	t.addWorker("watermarks", watermarkInterval, t.raiseWatermarks)
	return t
}

// run runs the workers until the term ends, waits for them, and returns why it ended.
func (t *term) run(ctx context.Context) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if t.conn != nil {
		wakeUps, err := t.conn.Subscribe(outgoing.WakeSubject(t.config.Namespace), t.hear)
		if err != nil {
			return broker.Classify("listen for wake-ups", err)
		}
		defer wakeUps.Unsubscribe() //nolint:errcheck // It fails only if the connection has closed.
	}
	var wg sync.WaitGroup
	for _, w := range t.workers {
		wg.Go(func() { end(t.runWorker(ctx, w)) })
	}
	wg.Wait()

	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), graceTimeout)
	defer cancel()
	for _, closeWorker := range t.closers {
		closeWorker(closing)
	}
	return context.Cause(ctx)
}

// scanInOrder makes a statement that wants the start of a queue stop there. A plan that was made while
// the queue was empty would gather all of its rows and sort them, for each batch of a backlog.
const scanInOrder = `set_config('enable_bitmapscan', 'off', true)`

// read runs, in one round trip, the statements that queue adds.
func (t *term) read(ctx context.Context, op string, queue func(*pgx.Batch)) error {
	b, first := &pgx.Batch{}, &postgres.Calls{}
	first.Add(scanInOrder)
	first.Queue(b, t.schema)
	queue(b)
	return send(ctx, t.pool, op, b)
}

// write runs the statements that queue adds in one round trip, as a transaction
// that commits only under this term's epoch.
func (t *term) write(ctx context.Context, op string, queue func(*pgx.Batch)) error {
	return t.commit(ctx, op, lease.Fence(&postgres.Calls{}, t.lease), queue)
}

// confirm returns once a synchronous standby has all that has been read so far. Any commit
// that timed out is visible without it, so a worker confirms what it has read before it changes NATS.
func (t *term) confirm(ctx context.Context) error {
	return t.write(ctx, "confirm earlier commits", func(b *pgx.Batch) { lease.Confirm(b, t.schema, t.lease) })
}

// writeInTurn is write that starts with [term.takeTurn].
func (t *term) writeInTurn(ctx context.Context, op, table string, queue func(*pgx.Batch)) error {
	calls := lease.Fence(&postgres.Calls{}, t.lease)
	calls.Add(turnCall(table))
	return t.commit(ctx, op, calls, queue)
}

// takeTurn queues the statement after which no earlier write of this term to
// the table can still commit. The term must not take two turns at once.
func (t *term) takeTurn(b *pgx.Batch, table string) {
	b.Queue(t.schema.SQL("SELECT " + turnCall(table)))
}

func turnCall(table string) string { return `settle.take_turn('settle.` + table + `')` }

func (t *term) commit(ctx context.Context, op string, first *postgres.Calls, queue func(*pgx.Batch)) error {
	b := &pgx.Batch{}
	first.Add(scanInOrder)
	first.Begin(b, t.schema)
	queue(b)
	postgres.QueueCommit(b)
	return send(ctx, t.pool, op, b)
}

func send(ctx context.Context, db postgres.Querier, op string, b *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return postgres.Classify(op, db.SendBatch(ctx, b).Close())
}

// scanInto reads a statement's one row.
func scanInto(targets ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(targets...) }
}

// withGrace returns a context that ends graceTimeout after ctx does. What has
// been published is worth recording even if the term is ending.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	late, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(graceTimeout, cancel) })
	return late, func() { stop(); cancel() }
}
