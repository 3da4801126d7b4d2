package relay

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/time/rate"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/subscription/reaction"
	"github.com/settle/settle/internal/wire"
)

const (
	// feedPage is how many positions of the log a reaction gets in one turn.
	feedPage = 1000

	// feedWindow is about how many deliveries a reaction may have open, so that a long
	// history or a slow reaction cannot crowd commands out. Those of a lane whose first
	// delivery is failing do not count.
	feedWindow = 4000

	// A reaction is fed no further while it has this many lanes or deliveries open, failing
	// or not, since each takes a consumer's memory.
	maxOpenLanes      = 100_000
	maxOpenDeliveries = 1_000_000

	ceilingInterval = 5 * time.Second // between two counts for a reaction that has reached either

	// laneInterval spaces out the counts that look at each lane, which cost about three times as much as a plain one.
	laneInterval = slowestPace / 2
)

// A feeder turns the log's events into obligations to the reactions that handle them.
// It moves a reaction's position in the same transaction, so each is made once.
type feeder struct {
	*term
	store   reaction.Store
	windows map[string]*window // by reaction

	warnings rate.Sometimes
}

// A window is what the feeder knows of one reaction's open deliveries.
type window struct {
	pace
	open int64 // no less than the deliveries that count against feedWindow
	from int64 // no delivery that counts has a lower id

	// Since the last page, left deliveries have ceased to count, failed of them because their lane is failing.
	left, failed int64
	countedAt    time.Time // lane by lane, by PostgreSQL's clock
	lanesDueAt   time.Time // when to count in that way again

	headroom int64 // no more than the deliveries that would take it to maxOpenLanes or maxOpenDeliveries
}

func newFeeder(t *term) *feeder {
	return &feeder{
		term: t, store: reaction.Store{Pool: t.pool, Schema: t.schema}, windows: map[string]*window{},
		warnings: rate.Sometimes{Interval: reminderInterval},
	}
}

// step gives each reaction that is behind one turn.
func (f *feeder) step(ctx context.Context) (next progress, err error) {
	if !f.reconciled.Load() {
		return idle, nil
	}
	asking, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	feeds, err := f.store.Feeds(asking)
	f.hasReactions.Store(len(feeds) > 0)
	for _, feed := range feeds {
		if feed.Position < feed.LogEnd {
			made, failure := f.turn(ctx, feed)
			next, err = max(next, made), cmp.Or(err, failure)
		}
	}
	return next, err
}

func (f *feeder) turn(ctx context.Context, feed reaction.Feed) (progress, error) {
	w := f.windows[feed.Name]
	if w == nil {
		w = &window{open: feedWindow}
		f.windows[feed.Name] = w
	}
	if room, err := f.hasRoom(ctx, feed.Name, w); !room {
		return idle, err
	}
	through := min(feed.Position+feedPage, feed.LogEnd)
	reading, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	events, err := f.store.Next(reading, feed, through)
	if err != nil {
		return idle, err
	}
	deliveries := make([]owed, len(events))
	for i := range events {
		deliveries[i] = f.delivery(feed, &events[i])
	}
	w.open += int64(len(deliveries))
	w.headroom -= int64(len(deliveries))
	w.left, w.failed = 0, 0
	w.went()
	err = f.admit(ctx, "pass events on to "+feed.Name, deliveries, func(b *pgx.Batch) { f.store.QueueAdvance(b, feed, through) })
	return progressAfter(1, through < feed.LogEnd), err
}

// delivery returns the command that points a reaction to an event.
func (f *feeder) delivery(feed reaction.Feed, e *eventlog.Entry) owed {
	id := feed.CommandID(&e.Record)
	m := Message{
		ID: id, Topic: f.config.Namespace.CommandSubject(engine.InboxName(feed.Name, e.Stream.Aggregate), e.Type, e.Stream.ID),
		Headers: map[string]string{wire.HeaderCommandID: id}, Body: []byte("{}"),
	}
	if wire.CheckID("", e.CorrelationID) == nil { // it is only for the readers of a dead letter
		m.Headers[wire.HeaderCorrelationID] = e.CorrelationID
	}
	return owed{Message: m, reaction: feed.Name, since: e.Time}
}

func (f *feeder) hasRoom(ctx context.Context, name string, w *window) (bool, error) {
	if below, err := f.belowCeiling(ctx, name, w); !below {
		return false, err
	}
	return f.windowHasRoom(ctx, name, w)
}

// belowCeiling counts all of a reaction's open deliveries, once it has used up its headroom.
func (f *feeder) belowCeiling(ctx context.Context, name string, w *window) (bool, error) {
	if w.headroom > 0 || w.waiting() {
		return w.headroom > 0, nil
	}
	var lanes, open int64
	err := f.read(ctx, "count the deliveries to "+name, func(b *pgx.Batch) {
		b.Queue(f.schema.SQL(`SELECT count(DISTINCT lane), count(*) FROM settle.obligations WHERE reaction = $1::text`), name).QueryRow(scanInto(&lanes, &open))
	})
	if err != nil {
		return false, err
	}
	w.headroom = min(maxOpenLanes-lanes, maxOpenDeliveries-open)
	if w.headroom <= 0 {
		w.wait(f.feeder, ceilingInterval)
		f.warnings.Do(func() {
			f.log.Warn("a reaction has too many events waiting; later ones stay in the log until some are done", "name", name, "aggregates", lanes, "events", open)
		})
	}
	return w.headroom > 0, nil
}

// windowHasRoom asks PostgreSQL only if the reaction may have filled its window. So that no aggregate
// waits for others, a full window gives way now and then: by a page if a few slow aggregates
// have filled it, and altogether if most of its calls fail, since the reaction then only probes.
func (f *feeder) windowHasRoom(ctx context.Context, name string, w *window) (bool, error) {
	if w.open < feedWindow {
		return true, nil
	}
	if w.waiting() {
		return false, nil
	}
	if !w.overdue() && time.Now().Before(w.lanesDueAt) {
		return f.roomIfNoneFails(ctx, name, w)
	}
	w.lanesDueAt = time.Now().Add(laneInterval)
	var lanes, open, failed int64
	err := f.read(ctx, "count the deliveries to "+name, func(b *pgx.Batch) {
		b.Queue(f.schema.SQL(`
			SELECT count(*) FILTER (WHERE failed_at IS NULL), coalesce(sum(open) FILTER (WHERE failed_at IS NULL), 0)::bigint,
			       coalesce(min(first) FILTER (WHERE failed_at IS NULL), $3::bigint),
			       coalesce(sum(open) FILTER (WHERE failed_at > $4::timestamptz), 0)::bigint, now()
			FROM (SELECT lane, count(*) AS open, min(id) AS first FROM settle.obligations WHERE id >= $2::bigint AND reaction = $1::text GROUP BY lane) l
			CROSS JOIN LATERAL (SELECT failed_at FROM settle.obligations o WHERE o.lane BETWEEN l.lane AND l.lane ORDER BY o.lane, o.id LIMIT 1) head`),
			name, w.from, f.lastObligation.Load(), w.countedAt).QueryRow(scanInto(&lanes, &open, &w.from, &failed, &w.countedAt))
	})
	if err != nil {
		return false, err
	}
	w.open, w.left, w.failed = open, w.left+max(w.open-open, 0), w.failed+failed
	if w.overdue() && 2*w.failed > w.left {
		w.open, w.from = 0, f.lastObligation.Load()+1
	}
	if w.open < feedWindow || lanes < feedWindow && w.overdue() {
		return true, nil
	}
	w.holdBack(f.feeder)
	return false, nil
}

// roomIfNoneFails is windowHasRoom that counts the deliveries of failing lanes too, and so may miss room that there is.
func (f *feeder) roomIfNoneFails(ctx context.Context, name string, w *window) (bool, error) {
	var open int64
	err := f.read(ctx, "count the deliveries to "+name, func(b *pgx.Batch) {
		b.Queue(f.schema.SQL(`SELECT count(*) FROM settle.obligations WHERE id >= $2::bigint AND reaction = $1::text`), name, w.from).QueryRow(scanInto(&open))
	})
	if err != nil {
		return false, err
	}
	w.open, w.left = min(w.open, open), w.left+max(w.open-open, 0)
	if w.open >= feedWindow {
		w.holdBack(f.feeder)
	}
	return w.open < feedWindow, nil
}

// A pace times a source of obligations that waits for the consumers to catch up.
type pace struct{ wentAt, lookAt time.Time }

const (
	// slowestPace is the longest that such a source waits between two batches, if it must not stop.
	slowestPace = time.Second

	minHoldBack = 10 * time.Millisecond
)

func (p *pace) went()         { p.wentAt = time.Now() }
func (p *pace) waiting() bool { return time.Now().Before(p.lookAt) }
func (p *pace) overdue() bool { return time.Since(p.wentAt) >= slowestPace }

// holdBack has a worker look again later: the longer it has waited, the later.
func (p *pace) holdBack(w *worker) {
	p.wait(w, min(max(time.Since(p.wentAt)/2, minHoldBack), slowestPace))
}

func (p *pace) wait(w *worker, delay time.Duration) {
	p.lookAt = time.Now().Add(delay)
	time.AfterFunc(delay, w.notify)
}
