package consumer

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/wire"
)

// Limits on what one session does about its waiting commands.
const (
	reportEvery = 500 * time.Millisecond

	// A report adds, checks, inherits and hurries at most reportRows rows each.
	reportRows = 2000

	// A report renews at most reportRenewals rows whose commands have failed again.
	// Beyond maxRenewals that await their turn, a row keeps an earlier failure.
	reportRenewals = 250
	maxRenewals    = 4000

	maxWaitErrorBytes = 512
)

// waitOf describes the wait of a lane's command after the failure in e, which may have no journal row.
func (b *batch) waitOf(l *lane, c *command, e *journal.Entry, state waits.State) *waits.Row {
	now, stream := time.Now(), c.key.Stream
	row := &waits.Row{
		Place: waits.Place{Sequence: c.seq, Lane: []byte(l.Key())},
		Since: now, TriedAt: e.Time, DueAt: now.Add(l.Result.Wait.Delay), Attempts: e.Attempt, N: e.N,
		Stream: stream.String(), CommandID: c.key.CommandID, Kind: waits.Command, Aggregate: stream.Aggregate, AggregateID: stream.ID,
		Handler: c.name, Command: c.name, State: state,
		Cause: journal.CauseOf(e.Failure, stream.Aggregate, c.name), Error: wire.Printable(e.Failure.Message, maxWaitErrorBytes),
	}
	if e.Time.After(now) { // it is from a test's clock, or another machine's
		row.TriedAt = now
	}
	switch reaction, aggregate := b.Registry.Inbox(stream.Aggregate); {
	case reaction != nil:
		row.Kind, row.Handler, row.Aggregate = waits.Reaction, reaction.Name, aggregate
	case b.Registry.Source(stream.Aggregate) != nil:
		row.Kind, row.Handler = waits.Source, stream.Aggregate
	case c.redrive != nil:
		row.Kind = waits.Redrive
	case c.ref.ID != 0:
		row.Kind = waits.FollowUp
	}
	row.About = []string{event.StreamID{Aggregate: row.Aggregate, ID: stream.ID}.String()}
	for _, read := range e.Others {
		row.About = append(row.About, read.Stream.String())
	}
	return row
}

// noteWait records why a step's command waits.
func (b *batch) noteWait(s *step) {
	entry, state := s.entry, waits.Retrying
	if s.kind == stepDecide && !s.recorded() {
		entry.N, entry.Attempt, state = entry.N-1, entry.Attempt-1, waits.Unavailable
	}
	s.lane.wait = b.waitOf(s.lane, s.command, &entry, state)
}

// noteObstacle records why a span's first command waits, although its handler has not failed.
func (b *batch) noteObstacle(s span, cause error) {
	c, entry := s.commands[s.from], journal.Entry{Time: time.Now()}
	entry.Failure = engine.FailureOf(cause)
	if c.call != nil {
		entry.Attempt = c.call.attempt - 1
	}
	if c.redrive != nil {
		entry.N = math.MaxInt32 // its earlier verdict does not end the wait
	}
	s.wait = b.waitOf(s.lane, c, &entry, waits.Unavailable)
}

// A reporter copies a session's waiting commands to the table waits, and brings operators' requests
// back. It works beside the batches, which only leave it notes, and sends nothing while no command waits.
// It belongs to the goroutine that calls run.
type reporter struct {
	*session
	table waits.Table

	fresh, renewed map[uint64]*waits.Row // failures to write: those that an operator has not seen or awaits, and repeats
	stored         map[uint64]bool       // the commands that have rows
	hurried        map[uint64]time.Time  // of those, the ones whose next try an operator awaits, and since when
	toCheck        []waits.Place         // all of them, in the order in which they are compared with the scheduler

	inheritedThrough uint64 // the last row of earlier sessions that has joined stored
	inheriting       bool

	unsent update // kept until PostgreSQL has taken it
}

// An update is what one report changes.
type update struct {
	put    []waits.Row
	counts []waits.Place
	ended  []uint64
	heard  []waits.Request
}

func (u *update) empty() bool { return len(u.put)+len(u.counts)+len(u.ended) == 0 }

func newReporter(s *session) *reporter {
	return &reporter{
		session: s, table: waits.Table{Schema: s.replica.db.schema, Partition: s.lease.Slot}, inheriting: true,
		fresh: map[uint64]*waits.Row{}, renewed: map[uint64]*waits.Row{}, stored: map[uint64]bool{}, hurried: map[uint64]time.Time{},
	}
}

// run reports until the session ends. All sessions do so at the same instants, so that an idle process wakes once.
func (r *reporter) run() {
	for {
		wait.Sleep(r.ctx, reportEvery-clock()%reportEvery, nil)
		if r.ctx.Err() != nil {
			return
		}
		r.takeNotes()
		if r.unsent.empty() {
			r.check()
			r.prepare()
		}
		if !r.inheriting && r.unsent.empty() && len(r.stored) == 0 {
			continue
		}
		if err := r.send(); err != nil && r.ctx.Err() == nil {
			r.replica.Logger.Debug("cannot report the waiting commands", "partition", r.lease.Slot, "error", err)
		}
	}
}

// takeNotes collects the failures that batches have met since it last ran.
func (r *reporter) takeNotes() {
	var notes map[uint64]*waits.Row
	r.replica.dispatcher.input(func(*schedule, scheduler.Time) { notes, r.notes = r.notes, nil })
	for seq, row := range notes {
		heardAt, awaited := r.hurried[seq]
		if !row.TriedAt.Before(heardAt) {
			delete(r.hurried, seq)
		}
		switch {
		case !r.stored[seq], awaited, r.fresh[seq] != nil:
			r.fresh[seq] = row
			delete(r.renewed, seq)
		case len(r.renewed) < maxRenewals || r.renewed[seq] != nil:
			r.renewed[seq] = row
		}
	}
}

// fronts returns nil once the session has ended, since the scheduler has then forgotten commands that still wait.
func (r *reporter) fronts(places []waits.Place) (fronts []scheduler.Front) {
	if len(places) > 0 {
		lanes := postgres.Column(places, func(p *waits.Place) string { return string(p.Lane) })
		r.replica.dispatcher.input(func(s *schedule, _ scheduler.Time) { fronts = s.Fronts(r.session, lanes) })
	}
	return fronts
}

// check compares the next rows with the scheduler, and finds those that have ended or whose queues have changed.
func (r *reporter) check() {
	places := r.toCheck[:min(len(r.toCheck), reportRows)]
	delivered := postgres.Column(places, func(p *waits.Place) bool { return r.source.Reached(p.Sequence) })
	for i, front := range r.fronts(places) {
		p := places[i]
		r.toCheck = r.toCheck[1:]
		switch {
		case !delivered[i]: // it is inherited, and still on its way from NATS
		case front.Seq != p.Sequence:
			r.unsent.ended = append(r.unsent.ended, p.Sequence)
			delete(r.stored, p.Sequence)
			delete(r.hurried, p.Sequence)
			delete(r.renewed, p.Sequence)
			continue
		case front.Behind != p.Behind:
			p.Behind = front.Behind
			r.unsent.counts = append(r.unsent.counts, p)
		}
		r.toCheck = append(r.toCheck, p)
	}
}

// prepare picks the next failures to write. One whose command has got through meanwhile is never written.
func (r *reporter) prepare() {
	rows := slices.Concat(takeRows(r.fresh, reportRows), takeRows(r.renewed, reportRenewals))
	for i, front := range r.fronts(postgres.Column(rows, func(row *waits.Row) waits.Place { return row.Place })) {
		if row := rows[i]; front.Seq == row.Sequence {
			row.Behind, row.Overtaken = front.Behind, r.awaited(row.Sequence)
			r.unsent.put = append(r.unsent.put, row)
			r.track(row.Place)
		}
	}
}

func takeRows(from map[uint64]*waits.Row, limit int) (rows []waits.Row) {
	for seq, row := range from {
		if len(rows) == limit {
			break
		}
		rows = append(rows, *row)
		delete(from, seq)
	}
	return rows
}

func (r *reporter) track(p waits.Place) {
	if !r.stored[p.Sequence] {
		r.stored[p.Sequence], r.toCheck = true, append(r.toCheck, p)
	}
}

// send writes the update, and reads inherited rows and operators' requests, in one round trip.
func (r *reporter) send() error {
	select {
	case r.replica.reporting <- struct{}{}:
		defer func() { <-r.replica.reporting }()
	case <-r.ctx.Done():
		return context.Cause(r.ctx)
	}
	var (
		inherited []waits.Place
		requests  []waits.Request
	)
	b := &pgx.Batch{}
	lease.Fence(&postgres.Calls{}, r.lease).Queue(b, r.table.Schema)
	r.table.QueueDelete(b, r.unsent.ended)
	r.table.QueueCounts(b, r.unsent.counts)
	r.table.QueueHeard(b, r.unsent.heard)
	r.table.QueuePut(b, r.unsent.put)
	if r.inheriting {
		r.table.QueueInherit(b, r.inheritedThrough, reportRows, &inherited)
	}
	if r.inheriting && r.strays {
		r.table.QueueDeleteLater(b)
	}
	r.table.QueueRequests(b, reportRows, &requests)
	if err := r.replica.db.send(r.ctx, "report the waiting commands", b); err != nil {
		return err
	}
	r.unsent, r.inheriting = update{}, len(inherited) == reportRows
	for _, p := range inherited {
		r.track(p)
		r.inheritedThrough = p.Sequence
	}
	r.hurry(requests)
	return nil
}

// hurry gives operators' requests to the scheduler.
func (r *reporter) hurry(requests []waits.Request) {
	if len(requests) == 0 {
		return
	}
	tries := postgres.Column(requests, func(q *waits.Request) scheduler.TryRequest {
		return scheduler.TryRequest{Lane: string(q.Lane), Waiver: scheduler.Waiver{Seq: q.Sequence, N: q.N}}
	})
	var found []uint64
	now := time.Now().Truncate(time.Microsecond) // as a try's time is
	r.replica.dispatcher.input(func(s *schedule, _ scheduler.Time) { found = s.TryNow(r.session, tries) })
	for _, seq := range found {
		r.hurried[seq] = now
	}
	r.unsent.heard = slices.DeleteFunc(requests, func(q waits.Request) bool { return !r.awaited(q.Sequence) })
}

func (r *reporter) awaited(seq uint64) bool { return !r.hurried[seq].IsZero() }

// leaveNote passes a lane's wait on to its session's reporter. The caller has the dispatcher's lock.
func (l *lane) leaveNote() {
	if l.wait == nil {
		return
	}
	if l.Session.notes == nil {
		l.Session.notes = map[uint64]*waits.Row{}
	}
	l.Session.notes[l.wait.Sequence] = l.wait
}
