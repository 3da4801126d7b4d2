package relay

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
)

const (
	minPollGap   = 5 * time.Millisecond // however many wake-ups arrive
	busyPollWait = 10 * time.Millisecond
	idlePollWait = 400 * time.Millisecond
)

// A poller looks at every queue in one statement, so that an idle relay costs
// one query now and then, and a lost wake-up costs only time.
type poller struct {
	*term
	waits *backoff.ExponentialBackOff
}

func newPoller(t *term) *poller { return &poller{t, newBackOff(busyPollWait, idlePollWait)} }

func (p *poller) step(ctx context.Context) (pace, error) {
	pause(ctx, minPollGap, nil)
	if pause(ctx, p.waits.NextBackOff(), p.poller.woken) {
		p.waits.Reset()
	}
	lanes := [...]*lane{p.sequencer, p.deadLetters, p.messages, p.schedule, p.holds}
	var has [len(lanes)]bool
	// min() takes one step into an index. EXISTS may get a bitmap of all of it.
	err := p.read(ctx, "poll the outbox", func(b *pgx.Batch) {
		b.Queue(p.schema.SQL(`
			SELECT (SELECT min(id) FROM settle.event_outbox WHERE id >= $1::bigint) IS NOT NULL,
			       (SELECT min(id) FROM settle.dead_letter_outbox WHERE id >= $2::bigint) IS NOT NULL,
			       (SELECT min(id) FROM settle.outbox WHERE NOT held AND id >= $3::bigint) IS NOT NULL,
			       (SELECT min(due_at) FROM settle.outbox_schedule WHERE due_at BETWEEN to_timestamp($4::bigint) AND now()) IS NOT NULL,
			       (SELECT min(retry_at) FROM settle.outbox_holds WHERE retry_at <= now()) IS NOT NULL`),
			p.eventFloor.get(), p.letterFloor.get(), p.messageFloor.get(), p.scheduleFloor.get(),
		).QueryRow(scanInto(&has[0], &has[1], &has[2], &has[3], &has[4]))
	})
	for i, l := range lanes {
		if has[i] {
			l.wake()
		}
	}
	return behind, err // it does its own waiting
}
