package consumer

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/journal"
)

// A round decides a batch's commands: lanes side by side, each in its order.
// Workers run the application's code and return its decisions. The batch's owner
// does all the rest, so nothing here is shared. It takes a decision only if the
// states that were read are still current, so the steps form one serial history.
type round struct {
	batch   *batch
	view    *view
	workers *workers

	// locked, unless empty, has the only streams that a step may read. Locking
	// further ones, out of order and beside hundreds of others, would end in deadlocks.
	locked map[event.StreamID]head

	cursors  []cursor
	blocked  []*cursor                        // that wait for one of the batch's slots
	requests []loadRequest                    // of the handlers that stand by
	latest   map[event.StreamID]*engine.State // of each stream that a step has read
	holders  claim.Holders                    // of each key that a step has seen
	steps    []*step
	bytes    int   // of the states, events and messages that the steps hold
	failure  error // a load failed, so the round is void
}

// A cursor is a span's progress through a round.
type cursor struct {
	span
	index   int // in round.cursors
	at      int // the command that is next; those before it will be acked
	reached int // the end of the commands that the round has looked at

	begun     *step // of the command at, until the round takes it
	running   *call // of that command
	redone    bool  // that command had a call before this one
	exclusive bool  // contention could starve that command, so it needs a batch of its own
	needs     int   // see scheduler.Result.Needs

	added  map[journal.Key]*journal.Entry // by this round
	closed int64                          // the highest id of the obligations that this round closes
	halted bool                           // a dead letter of this round stops the aggregate

	reopened int64 // the oldest letter whose redrive has failed in this round, or 0
}

// decide runs one round. It ends when every lane is done, or the round has used
// up its time or its memory. A call that is still running is left to run.
func (b *batch) decide(ctx context.Context, v *view, spans []span, locked map[event.StreamID]head) (*round, error) {
	r := &round{
		batch: b, view: v, locked: locked, cursors: make([]cursor, len(spans)), holders: claim.Holders{},
		latest: make(map[event.StreamID]*engine.State, len(spans)), steps: make([]*step, 0, countCommands(spans)),
	}
	slice := timeSlice
	if b.waitsForItsHandler() {
		slice, r.locked = slice+b.HandlerTimeout, nil
	}
	r.workers = newWorkers(len(spans), slice)

	next := 0
	for r.failure == nil && r.bytes < maxRoundBytes {
		if next < len(spans) && r.workers.hasRoom() {
			r.cursors[next] = cursor{span: spans[next], index: next, at: spans[next].from, needs: spans[next].Result.Needs}
			r.advance(&r.cursors[next])
			next++
			continue
		}
		if len(r.requests) > 0 && len(r.requests) == r.workers.inFlight {
			r.answerRequests()
		}
		report, ok := r.workers.next(ctx)
		if !ok {
			break
		}
		if report.question != nil {
			report.question(r)
			continue
		}
		b.freeSlots++
		r.advance(&r.cursors[report.cursor])
		for len(r.blocked) > 0 && b.freeSlots > 0 {
			c := r.blocked[0]
			r.blocked = r.blocked[1:]
			r.advance(c)
		}
	}

	for _, unstarted := range r.workers.stop() {
		c := &r.cursors[unstarted.cursor]
		unstarted.call.withdraw()
		b.freeSlots++
		c.commands[c.at].call, c.running = nil, nil
	}
	r.cursors = r.cursors[:next]
	return r, r.failure
}

// waitsForItsHandler reports whether the batch's rounds last until its one handler has returned.
func (b *batch) waitsForItsHandler() bool {
	return b.Kind == scheduler.Exclusive || b.Kind == scheduler.Suspect
}

// source returns a stream as the steps so far have left it.
func (r *round) source(stream event.StreamID) source {
	if state := r.latest[stream]; state != nil {
		return sourceOf(state)
	}
	return r.view.source(stream)
}

// advance takes a lane's steps until the lane stops or has to wait for a worker.
func (r *round) advance(c *cursor) {
	for c.at < c.to && r.bytes < maxRoundBytes {
		c.reached = c.at + 1
		if c.begun == nil {
			c.begun = r.begin(c)
		}
		s := c.begun
		if s.kind == stepDecide && !r.rule(c, s) {
			return
		}
		r.take(c, s)
		// After a command that has passed others, their turns must be read again.
		if !s.acks() || s.queued.Passed && s.obligation != nil || !r.mayGoOn(c, s) {
			return
		}
	}
}

// begin answers the cursor's command from the journal, if it can. Otherwise the step is stepDecide.
func (r *round) begin(c *cursor) *step {
	command := c.commands[c.at]
	history := r.view.journal[command.key]
	if added := c.added[command.key]; added != nil {
		history = append(slices.Clip(history), *added)
	}
	open := r.obligationOf(command)
	r.restoreBody(command, open)
	s := recall(r.batch.Registry, command, history)
	s.lane, s.queued, s.obligation = c.lane, c.Commands[c.at], open
	switch {
	case r.outOfTurn(c, s):
		s.kind = stepOutOfTurn
	case r.unowed(s) && len(history) > 0:
		s.kind = stepVoid
	case r.unowed(s):
		s.kind = stepConflict
	case command.redrive == nil && !command.renamed && r.view.deliveries.Stray(command.key):
		s.kind = stepConflict
	case command.void, command.key.Stream.ID != "" && r.batch.Registry.IsReadModel(command.key.Stream.Aggregate):
		s.kind = stepVoid // a read model follows the log; a stray to one has lost its id by now
	case command.forward != nil:
		s.kind = stepForward
	case s.kind == stepDecide && s.orphaned():
		s.kind = stepOrphan
	case s.kind == stepDecide && r.early(&s.entry) && c.Waiver != scheduler.Waiver{Seq: s.queued.Seq, N: s.entry.N}:
		s.kind = stepEarly
	}
	if len(history) > 0 {
		s.lastN = history[len(history)-1].N
	}
	return s
}

// early reports whether the attempt after previous is not yet due. A command
// that waits for its aggregate is due as soon as the aggregate exists.
func (r *round) early(previous *journal.Entry) bool {
	if previous.Outcome != journal.Retry || !time.Now().Before(previous.DueAt) {
		return false
	}
	return !waitAfter(previous).Missing || !r.source(previous.Stream).exists()
}

// rule completes a step with a current decision and the policy's ruling on it.
// If it reports false there is no such decision yet: the lane waits for a worker, or stops.
func (r *round) rule(c *cursor, s *step) bool {
	b, command := r.batch, s.command
	attempt := policy.Attempt{Number: s.entry.Attempt + 1, FreeWaits: c.FreeWaits}
	result := r.result(c, command, attempt.Number)
	if result == nil {
		return false
	}
	if result.decision.Err != nil {
		attempt.Err, attempt.Choice, attempt.Jitter = result.decision.Err, result.choice, jitter()
		attempt.Behind = c.NotFound.Behind(clock(), s.queued.Seq, s.queued.Arrived)
		if proposed, open := b.policy.Proposal(attempt); open && b.Retry != nil && result.choice == nil {
			r.start(c, b.newConsultation(c.Session.ctx, result, attempt.Number, proposed))
			return false
		}
	}
	s.decision, s.ruling = &result.decision, b.policy.Rule(attempt)
	s.entry = journal.NewEntry(&result.input, s.decision)
	s.entry.N, s.entry.Attempt, s.entry.Outcome = s.lastN+1, attempt.Number, s.ruling.Outcome
	s.entry.Build, s.entry.Redrive = b.Build, command.redriveToken()
	if s.ruling.Action == policy.Retry {
		s.entry.DueAt = time.Now().Add(s.ruling.Delay).UTC()
	}
	return true
}

// result returns the result of a command's call, if the round can take it. If
// not, it starts another call or stops the lane.
func (r *round) result(c *cursor, command *command, attempt int) *result {
	call, fresh := command.call, c.running != nil
	c.running = nil
	if problem := r.obstacle(c, command); problem != nil && (call == nil || !call.refused) {
		return &result{input: command.input(), decision: engine.Decision{Err: problem}, refused: true}
	}
	if call == nil || call.attempt != attempt {
		r.callHandler(c, command, attempt)
		return nil
	}
	result := call.result.Load()
	if result == nil { // an earlier round left it running
		c.running = call
		return nil
	}
	c.needs = result.needs
	switch decision := &result.decision; {
	case decision.Aborted && result.needs > 0 && !c.Reserved:
	case decision.Aborted && fresh:
		r.failure = decision.Err // nil if the session has ended, or storage was slow: a later batch tries again
	case decision.Aborted:
		r.callHandler(c, command, attempt)
	case !r.withinLocks(decision):
		c.exclusive = c.redone
	case r.current(decision):
		return result
	case result.slow && !r.batch.waitsForItsHandler():
		c.exclusive = true
	default:
		r.callHandler(c, command, attempt)
	}
	return nil
}

// obstacle returns why a command must not reach its handler, or nil.
func (r *round) obstacle(c *cursor, command *command) error {
	if command.problem != nil {
		return command.problem
	}
	oldest, stopped := r.view.stops[command.key.Stream]
	switch {
	case stopped && (command.redrive == nil || oldest < command.redrive.DeadLetter):
		return newerr.Lock(errors.CodeLockPoisoned, "", fmt.Errorf("the aggregate is stopped at dead letter %d: redrive or discard that first", oldest))
	case c.halted && command.redrive == nil:
		return newerr.Lock(errors.CodeLockPoisoned, "", errors.New("the aggregate is stopped at an earlier dead letter: redrive or discard that first"))
	case command.redrive == nil || command.redrive.Overtakes:
		return nil
	}
	for _, earlier := range [...]int64{r.view.open[command.key.Stream], c.reopened} {
		if earlier != 0 && earlier < command.redrive.DeadLetter {
			return journal.BehindError(earlier)
		}
	}
	return nil
}

func (r *round) callHandler(c *cursor, command *command, attempt int) {
	switch b := r.batch; {
	case c.Session.ctx.Err() != nil, b.Limited() && b.Calls == 0:
		return
	case b.Limited() && b.freeSlots <= 0:
		r.blocked = append(r.blocked, c)
		return
	case b.Limited():
		b.Calls--
	}
	c.redone = command.call != nil
	r.start(c, r.batch.newHandlerCall(c.Session.ctx, command.input(), attempt, &env{
		replica: r.batch.replica, owner: r.workers.link, peers: r.view.peers, deliveries: r.view.deliveries,
		own: r.source(command.key.Stream), reserved: c.Reserved, assumedNew: command.assumedNew,
	}))
}

func (r *round) start(c *cursor, call *call) {
	c.commands[c.at].call, c.running = call, call
	r.batch.freeSlots--
	r.workers.submit(job{cursor: c.index, call: call})
}

// withinLocks reports whether a decision read only the streams and keys that the round may.
func (r *round) withinLocks(d *engine.Decision) bool {
	return len(r.locked) == 0 || r.claimsLocked(d) && !slices.ContainsFunc(d.Reads, func(read engine.Read) bool {
		_, locked := r.locked[read.Before.Stream]
		return !locked
	})
}

// current reports whether nothing that a decision read has changed since, as far as the round knows.
func (r *round) current(d *engine.Decision) bool {
	return r.claimsCurrent(d) && !slices.ContainsFunc(d.Reads, func(read engine.Read) bool {
		if latest := r.latest[read.Before.Stream]; latest != nil {
			return !latest.Same(read.Before)
		}
		return !r.view.source(read.Before.Stream).admits(read.Before)
	})
}

// take adds a step to the round's history.
func (r *round) take(c *cursor, s *step) {
	for _, read := range s.decision.Reads {
		if r.latest[read.Before.Stream] == nil {
			r.bytes += read.Before.Weight()
		}
		r.bytes += read.AddedWeight()
		r.latest[read.Before.Stream] = read.After
	}
	r.takeClaims(s.decision)
	for i := range s.decision.Events {
		r.bytes += len(s.decision.Events[i].Data)
	}
	for i := range s.decision.Messages {
		r.bytes += len(s.decision.Messages[i].Body)
	}
	if s.kind != stepDecide && s.command.call != nil {
		c.dropCallsBehindResend()
	}
	r.steps, c.begun, c.redone = append(r.steps, s), nil, false
	if s.acks() {
		c.at++
	}
	if s.acks() && s.obligation != nil && s.kind != stepOutOfTurn {
		c.closed = max(c.closed, s.obligation.ID)
	}
}

// mayGoOn notes what a step that acks means for the commands behind it in the lane, and
// reports whether this round can decide them.
func (r *round) mayGoOn(c *cursor, s *step) bool {
	key := s.command.key
	stops := r.batch.Registry.StopsAtDeadLetter(key.Stream.Aggregate)
	if s.command.redrive != nil && (c.added[key] != nil || stops) {
		return false // its history, or what still stops the aggregate, must be read again
	}
	if s.kind != stepDecide {
		return true
	}
	if c.at < c.to {
		if c.added == nil {
			c.added = make(map[journal.Key]*journal.Entry, c.to-c.at)
		}
		c.added[key] = &s.entry
	}
	if redrive := s.command.redrive; redrive != nil && s.ruling.Outcome == journal.DeadLettered && (c.reopened == 0 || redrive.DeadLetter < c.reopened) {
		c.reopened = redrive.DeadLetter
	}
	c.halted = c.halted || stops && key.Stream.ID != "" && s.ruling.Outcome == journal.DeadLettered
	return true
}

// reached returns the commands that the round got to.
func (r *round) reached() []span {
	spans := make([]span, len(r.cursors))
	for i, c := range r.cursors {
		spans[i] = span{lane: c.lane, from: c.from, to: c.reached}
	}
	return spans
}
