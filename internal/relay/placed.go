package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
)

// permitFor is how long commits may place their own events after a claim. The first one
// after that goes through the outbox, and so gets the permit renewed if the relay is still at work.
const permitFor = 5 * time.Second

// permit lets commits place their own events. Only the sequencer calls it.
func (t *term) permit(ctx context.Context) error {
	if time.Since(t.permitted) < permitFor/2 {
		return nil
	}
	t.permitted = time.Now()
	return t.write(ctx, "let commits place their events", func(b *pgx.Batch) {
		b.Queue(t.schema.SQL(deletePermits))
		b.Queue(t.schema.SQL(`INSERT INTO settle.placing_permits VALUES (now() + $1::interval, $2::bigint)`), permitFor, t.eventWatermark.get())
	})
}

const deletePermits = `DELETE FROM settle.placing_permits`

// withdrawPermit keeps the log from growing once the term has ended. If it fails, the permit soon expires.
func (t *term) withdrawPermit(ctx context.Context) {
	if !t.permitted.IsZero() {
		_ = t.write(ctx, "stop commits placing their events", func(b *pgx.Batch) { b.Queue(t.schema.SQL(deletePermits)) })
	}
}

// hear passes a wake-up on to the workers that it concerns.
func (t *term) hear(m *nats.Msg) {
	wakeUp := outgoing.ParseWakeUp(m.Data)
	if wakeUp.Placed == 0 {
		t.sequencer.notify()
	} else {
		t.announced.Store(max(wakeUp.Placed, t.announced.Load()))
		t.placed.notify()
	}
	if wakeUp.Reason != outgoing.WakeForEvents {
		t.poller.wake()
	}
	if wakeUp.Reason == outgoing.WakeForLoss {
		t.doubt.Store(true)
		t.sender.notify()
	}
}

// followPlaced takes up the positions that consumers have announced, with no commit of its own. It goes
// no further than the log does, whatever it was told. What is not announced is left to the sequencer.
func (t *term) followPlaced(ctx context.Context) (progress, error) {
	if !t.reconciled.Load() {
		return idle, nil
	}
	announced, known := t.announced.Swap(0), t.logEnd.Load()
	if announced <= known {
		return idle, nil
	}
	var (
		end int64
		few []event.Record
		b   = &pgx.Batch{}
	)
	lease.SameServer(&postgres.Calls{}, t.lease).Queue(b, t.schema) // after a failover the log may be another
	eventlog.QueueReadFew(b, t.schema, known, &few)
	if announced > known+eventlog.Few {
		b.Queue(t.schema.SQL(eventlog.SelectEnd)).QueryRow(scanInto(&end))
	}
	if err := send(ctx, t.pool, "read the event log", b); err != nil {
		return idle, err
	}
	t.handOver(known, few)
	t.logReached(min(announced, max(end, known+int64(len(few)))))
	return caughtUp, nil
}
