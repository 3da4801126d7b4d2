package relay

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/eventlog"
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

func newPoller(t *term) *poller { return &poller{t, wait.Backoff(busyPollWait, idlePollWait)} }

func (p *poller) step(ctx context.Context) (progress, error) {
	wait.Sleep(ctx, minPollGap, nil)
	if wait.Sleep(ctx, p.waits.NextBackOff(), p.poller.woken) {
		p.waits.Reset()
	}
	workers := [...]*worker{p.sequencer, p.deadLetters, p.messages, p.schedule, p.holds, p.feeder}
	var has [len(workers)]bool
	// ORDER BY with LIMIT takes one step into an index. EXISTS and min may be planned to read all of it.
	err := p.read(ctx, "poll the outbox", func(b *pgx.Batch) {
		b.Queue(p.schema.SQL(`
			SELECT (SELECT id FROM settle.event_outbox WHERE id >= $1::bigint ORDER BY 1 LIMIT 1) IS NOT NULL
			           OR (`+eventlog.SelectEnd+`) > $5::bigint,
			       (SELECT id FROM settle.dead_letter_outbox WHERE id >= $2::bigint ORDER BY 1 LIMIT 1) IS NOT NULL,
			       (SELECT id FROM settle.outbox WHERE NOT held AND id >= $3::bigint ORDER BY 1 LIMIT 1) IS NOT NULL,
			       (SELECT due_at FROM settle.outbox_schedule WHERE due_at BETWEEN to_timestamp($4::bigint) AND now() ORDER BY 1 LIMIT 1) IS NOT NULL,
			       (SELECT retry_at FROM settle.outbox_holds WHERE retry_at <= now() ORDER BY 1 LIMIT 1) IS NOT NULL,
			       EXISTS (SELECT FROM settle.subscriptions WHERE kind = 'reaction' AND position < $5::bigint)`),
			p.eventWatermark.get(), p.deadLetterWatermark.get(), p.messageWatermark.get(), p.scheduleWatermark.get(), p.logEnd.Load(),
		).QueryRow(scanInto(&has[0], &has[1], &has[2], &has[3], &has[4], &has[5]))
	})
	for i, w := range workers {
		if has[i] {
			w.wake()
		}
	}
	return behind, err // the poller sleeps at the start of its step
}
