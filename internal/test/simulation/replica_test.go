package simulation

import (
	"cmp"
	"io"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

type (
	plan = scheduler.Batch[*session, copyOf]
	work = scheduler.Work[*session, copyOf]
)

// A copyOf is a command in a replica's memory.
type copyOf struct {
	*command
	called bool // its slow handler has run, and the decision waits to be committed
}

type commitFault int

const (
	commitWorks commitFault = iota
	commitFails
	commitInDoubt // it happens, and the answer is lost
)

var (
	errCut      = postgres.Classify("commit", io.ErrUnexpectedEOF)
	errPoison   = postgres.Classify("commit", &pgconn.PgError{Code: "22012"})
	errConflict = newerr.Repository(errors.CodeConcurrentWrite, "", nil)
	errNotFound = newerr.Repository(errors.CodeNotFound, "", nil)
	errStuck    = errors.Unavailable("not yet")
	errFailed   = errors.New("failed")
)

// A replica is the real scheduler, inside a model of the dispatcher and the batches.
type replica struct {
	world      *world
	scheduler  *scheduler.Scheduler[*session, copyOf]
	wakeAt     time.Duration
	sessions   []*session
	nextCommit commitFault

	// For the checker.
	groupPaused bool
	groupSlots  int             // that batches and detached calls have
	groupCalls  []time.Duration // when each was allowed
	keptBytes   int             // of commands whose slow calls have not been committed
	largeStates []int           // that batches and detached calls may hold
}

func newReplica(w *world) *replica {
	r := &replica{world: w, scheduler: scheduler.New[*session, copyOf](limits), wakeAt: scheduler.Never}
	r.scheduler.AddGroup(reaction, w.group)
	return r
}

func (r *replica) input(give func()) {
	w := r.world
	give()
	effects := r.scheduler.Poll(w.now)
	if effects.WakeAt < r.wakeAt {
		r.wakeAt = effects.WakeAt
		w.after(r.wakeAt-w.now, func() { r.input(func() { r.wakeAt = scheduler.Never }) })
	}
	for _, p := range effects.Batches {
		r.start(p)
	}
	for _, p := range effects.Pulls {
		p.Session.startPull(p)
	}
}

func (r *replica) pauseGroup(paused bool) {
	r.groupPaused = paused
	r.input(func() { r.scheduler.SetGroupPaused(reaction, paused) })
}

// tryNow is an operator who asks for some commands to be tried, whether they wait, run or are behind others.
func (r *replica) tryNow() {
	w := r.world
	for _, s := range r.sessions {
		var requests []scheduler.TryRequest
		for _, c := range w.stream {
			if c.verdict == "" && w.chance(0.5) {
				requests = append(requests, scheduler.TryRequest{Lane: c.aggregate.name, Waiver: scheduler.Waiver{Seq: c.seq, N: c.attempts}})
			}
		}
		r.input(func() {
			for _, seq := range r.scheduler.TryNow(s, requests) {
				w.log("an operator asks for a try of %d", seq)
				w.checkHurried(s, w.stream[seq-1])
			}
		})
	}
}

// A batch follows the consumer's: it tries its spans, and lets the policy rule on a failure.
type batch struct {
	*replica
	*plan
	startedAt time.Duration
	freeSlots int
	lanes     []*lane
	parts     [][]span // to try, last first
	failure   policy.BatchFailure
}

type lane struct {
	*work
	commands []*copyOf
	stopped  bool
	paid     int // commands, from the first, whose calls have been counted
}

type span struct {
	*lane
	from, to int
	blamed   error
}

// A decision is a step of a round.
type decision struct {
	lane     *lane
	command  *command
	attempts int  // in the journal, as read
	existed  bool // the aggregate, as read
	repeat   bool // the journal had a verdict
	err      error
	ruling   policy.Ruling
}

func (r *replica) start(p *plan) {
	b := &batch{replica: r, plan: p, startedAt: r.world.now, freeSlots: p.Slots, parts: [][]span{nil}}
	for i := range p.Work {
		l := &lane{work: &p.Work[i]}
		for _, q := range l.Commands {
			l.commands = append(l.commands, cmp.Or(q.Command, &copyOf{command: r.world.stream[q.Seq-1]}))
		}
		b.lanes, b.parts[0] = append(b.lanes, l), append(b.parts[0], span{lane: l, to: len(l.commands)})
		r.world.log("batch of kind %d takes %d of %s from %d", p.Kind, len(l.commands), l.commands[0].aggregate.name, l.commands[0].seq)
	}
	r.world.checkStart(b)
	b.world.after(b.world.upTo(2*ms), b.try)
}

func (b *batch) try() {
	if len(b.parts) == 0 {
		b.finish(false)
		return
	}
	last := len(b.parts) - 1
	b.parts[last] = slices.DeleteFunc(slices.Clone(b.parts[last]), func(s span) bool { return s.from != s.Result.Acked || s.stopped || s.Session.closed })
	var decisions []decision
	results, took := make([]scheduler.Result[copyOf], len(b.parts[last])), b.world.upTo(5*ms)
	for i, s := range b.parts[last] {
		results[i] = s.Result
		decisions = b.decide(s, &results[i], decisions)
		if results[i].Detached {
			took = 50 * ms
		}
	}
	b.world.after(took, func() { b.commit(decisions, results) })
}

// decide runs a span's commands until one has to wait.
func (b *batch) decide(s span, result *scheduler.Result[copyOf], decisions []decision) []decision {
	w, a := b.world, s.commands[0].aggregate
	for at, exists := s.from, a.exists; at < s.to; at++ {
		c := s.commands[at]
		d := decision{lane: s.lane, command: c.command, attempts: c.attempts, existed: a.exists, repeat: c.verdict != ""}
		switch {
		case d.repeat:
			decisions, result.Acked = append(decisions, d), at+1
			continue
		case w.now < c.dueAt && (!c.missing || !exists) && s.Waiver != scheduler.Waiver{Seq: c.seq, N: c.attempts}:
			result.Wait = &scheduler.Wait{Delay: c.dueAt - w.now, NotFound: c.missing, Missing: c.missing}
			return decisions
		case a.stateBytes > 0 && !s.Reserved:
			result.Needs = a.stateBytes
			return decisions
		case !c.called && at >= s.paid && !b.pay(s.lane, at, c):
			return decisions
		case !c.called && c.takes > 0 && s.blamed == nil:
			result.Detached, result.DetachedBytes, result.Command = true, c.bytes, c
			return decisions
		case s.blamed != nil:
			d.err = s.blamed
		case c.stuck && w.now < stuckUntil:
			d.err = errStuck
		case !exists && !c.creates:
			d.err = errNotFound
		case c.attempts < c.failures:
			d.err = errFailed
		}
		d.ruling = rules.Rule(policy.Attempt{
			Err: d.err, Number: c.attempts + 1, FreeWaits: s.FreeWaits, Jitter: 2*w.random.Float64() - 1,
			Behind: s.NotFound.Behind(w.now, c.seq, s.Commands[at].Arrived),
		})
		decisions = append(decisions, d)
		c.tries++
		if d.ruling.Action == policy.Retry {
			missing := d.err == errNotFound //nolint:errorlint // It is this very value.
			result.Wait, result.FreeWait = &scheduler.Wait{Delay: d.ruling.Delay, NotFound: missing, Missing: missing}, d.ruling.Outcome == ""
			return decisions
		}
		result.Acked, exists = at+1, exists || d.err == nil
	}
	return decisions
}

// pay takes a call from the batch's allowance. A slow call keeps its slot.
func (b *batch) pay(l *lane, at int, c *copyOf) bool {
	if b.Limited() {
		if b.Calls == 0 || b.freeSlots == 0 {
			return false
		}
		b.Calls--
		b.world.checkGroupCall(b)
		if c.takes > 0 {
			b.freeSlots--
		}
	}
	l.paid = at + 1
	return true
}

func (b *batch) commit(decisions []decision, results []scheduler.Result[copyOf]) {
	w, spans := b.world, b.parts[len(b.parts)-1]
	var err error
	switch {
	case slices.ContainsFunc(spans, func(s span) bool { return s.Session.epoch != s.Session.partition.epoch }):
		b.finish(true) // fenced
		return
	case w.now < w.outageUntil, b.nextCommit == commitFails:
		err = errCut
	case slices.ContainsFunc(decisions, decision.stale):
		err = errConflict
	case slices.ContainsFunc(decisions, func(d decision) bool { return d.command.poison && d.ruling.Outcome == journal.Applied }):
		err = errPoison
	default:
		for _, d := range decisions {
			w.record(d)
		}
		if b.nextCommit == commitInDoubt {
			err = errCut
		}
	}
	b.nextCommit = commitWorks
	if err != nil {
		b.recover(spans, err)
		return
	}
	for _, d := range decisions {
		if d.ruling.Action == policy.Retry {
			d.lane.Session.nak(d.command, d.ruling.Delay)
		} else {
			d.lane.Session.ack(d.command)
		}
	}
	for i, s := range spans {
		s.Result, s.stopped = results[i], results[i].Acked < s.to
	}
	b.parts, b.failure = b.parts[:len(b.parts)-1], policy.BatchFailure{}
	b.try()
}

// stale reports whether another transaction has changed what the decision read.
func (d decision) stale() bool {
	return !d.repeat && (d.command.attempts != d.attempts || d.command.aggregate.exists != d.existed)
}

func (w *world) record(d decision) {
	c := d.command
	if d.repeat || d.ruling.Outcome == "" {
		return
	}
	w.log("journal: %d %s (%v)", c.seq, d.ruling.Outcome, d.err)
	w.checkRecord(d)
	c.attempts++
	if d.ruling.Outcome == journal.Retry {
		c.dueAt, c.missing = w.now+d.ruling.Delay, d.err == errNotFound //nolint:errorlint // It is this very value.
		return
	}
	c.verdict = d.ruling.Outcome
	c.aggregate.exists = c.aggregate.exists || c.verdict == journal.Applied
}

func (b *batch) recover(spans []span, err error) {
	w, last := b.world, len(b.parts)-1
	b.failure = policy.BatchFailure{
		Err: err, Previous: b.failure.Err, Failures: b.failure.Failures + 1,
		Alone: len(spans) == 1 && spans[0].to-spans[0].from == 1, Outage: w.now < w.outageUntil,
	}
	action := policy.RuleOnBatch(b.failure)
	w.log("a batch failed with %v: %s", err, action)
	switch action {
	case policy.Pause:
		b.finish(true)
		return
	case policy.Split:
		first, second := spans[:len(spans)/2], spans[len(spans)/2:]
		if s := spans[0]; len(spans) == 1 {
			middle := (s.from + s.to) / 2
			first, second = []span{{lane: s.lane, from: s.from, to: middle}}, []span{{lane: s.lane, from: middle, to: s.to}}
		}
		b.parts, b.failure = append(b.parts[:last], second, first), policy.BatchFailure{}
	case policy.Retry:
		spans[0].stopped, spans[0].Result.Kind, spans[0].Result.Wait = true, scheduler.Contended, &scheduler.Wait{Delay: 100 * ms}
	case policy.DeadLetter:
		spans[0].blamed = err
	default:
	}
	w.after(w.upTo(ms), b.try)
}

func (b *batch) finish(outage bool) {
	b.world.checkFinish(b)
	for _, l := range b.lanes {
		for _, c := range l.commands {
			c.called = false
		}
	}
	b.input(func() { b.scheduler.Finish(b.world.now, b.plan, outage) })
	for _, l := range b.lanes {
		if c := l.Result.Command; l.Result.Detached {
			b.world.after(c.takes-50*ms, func() {
				c.called = true
				b.world.checkRejoin(b, l)
				b.input(func() { b.scheduler.Rejoin(l.Detached()) })
			})
		}
	}
}
