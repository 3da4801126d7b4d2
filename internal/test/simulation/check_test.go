package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/journal"
)

// promptly is how soon a healthy aggregate's command must have its verdict, once
// it is stored and no fault is at work. It is far less than the stuck ones wait.
const promptly = 5 * time.Second

// A checker knows only what the models have seen, and what the scheduler reports.
type checker struct {
	oldestHealthy int // index in the stream of the first healthy command that may lack a verdict
}

func violated(rule, format string, args ...any) { panic(rule + ": " + fmt.Sprintf(format, args...)) }

// checkStep runs after every step.
func (w *world) checkStep() {
	for i := &w.checker.oldestHealthy; *i < len(w.stream); *i++ {
		if c := w.stream[*i]; c.aggregate.healthy && c.verdict == "" {
			if waited := w.now - max(c.storedAt, w.calmFrom); waited > promptly {
				violated("alone", "command %d of the healthy aggregate %s has waited for %s", c.seq, c.aggregate.name, waited)
			}
			break
		}
	}
	for _, r := range w.replicas {
		open, pulling := 0, 0
		for _, s := range r.sessions {
			if s.closed {
				continue
			}
			open, pulling = open+1, pulling+s.pullBytes
			if unacked := r.scheduler.Session(s).Unacked; unacked != s.held {
				violated("nothing vanishes", "the scheduler has %d commands of partition %d, of %d", unacked, s.number, s.held)
			}
		}
		pullBudget := limits.DeepPullsBytes + open*limits.StandingPull.Bytes
		if pulling > pullBudget {
			violated("memory", "pulls ask for %d bytes", pulling)
		}
		budget := limits.ParkAboveBytes + 2*limits.ReadAheadBytes + 2*pullBudget + r.keptBytes
		if held := r.scheduler.Status().CommandBytes; held > budget {
			violated("memory", "commands take %d bytes, and the budget is %d", held, budget)
		}
	}
}

// checkStart runs when a batch has been formed.
func (w *world) checkStart(b *batch) {
	commands, bytes := 0, 0
	for _, l := range b.lanes {
		s, a := l.Session, l.commands[0].aggregate
		if s.taken[a] {
			violated("in order", "%s is in two batches", a.name)
		}
		if w.now < s.notBefore[a] && !l.commands[0].creates {
			violated("bounded", "%s is tried again %s early", a.name, s.notBefore[a]-w.now)
		}
		s.taken[a] = true
		delete(s.hurried, a)
		for _, c := range l.commands {
			commands, bytes = commands+1, bytes+c.bytes
		}
		if l.Reserved {
			b.largeStates = append(b.largeStates, a.stateBytes)
		}
	}
	if commands > limits.BatchCommands || bytes >= limits.BatchBytes+maxCommandBytes || commands > 1 && b.Kind > scheduler.Grouped {
		violated("memory", "a batch of kind %d has %d commands of %d bytes", b.Kind, commands, bytes)
	}
	states := 0
	for _, bytes := range b.largeStates {
		states += bytes
	}
	if states > limits.ReservedBytes && len(b.largeStates) > 1 {
		violated("memory", "large states take %d bytes", states)
	}
	b.groupSlots += b.Slots
	if b.Slots > 0 && (b.groupSlots > w.group.Concurrency || b.groupPaused) {
		violated("reactions", "%d calls may run at once, and paused is %t", b.groupSlots, b.groupPaused)
	}
}

// checkHurried runs when the scheduler has taken an operator's request. Unless something
// else holds the command up, it must be tried long before a backoff could end.
func (w *world) checkHurried(s *session, c *command) {
	const soon = 500 * ms
	a, tries, askedAt := c.aggregate, c.tries, w.now
	c.waived, s.hurried[a] = c.attempts+1, true
	delete(s.notBefore, a)
	if s.taken[a] || a.group != "" || a.stateBytes > 0 || c.takes > 0 || !a.exists {
		return
	}
	w.after(soon, func() {
		if c.tries == tries && c.verdict == "" && !s.closed && w.calmFrom < askedAt {
			violated("try now", "command %d has not been tried %s after the request", c.seq, soon)
		}
	})
}

// checkGroupCall runs for each call of the reaction.
func (w *world) checkGroupCall(b *batch) {
	b.groupCalls = append(b.groupCalls, b.startedAt)
	// Both owners of a partition count it as theirs for a moment after a takeover.
	if n := len(b.groupCalls); w.group.Rate > 0 && n > w.group.Rate && w.now > w.calmFrom && b.startedAt-b.groupCalls[n-1-w.group.Rate] < w.group.Per*9/10 {
		violated("reactions", "more than %d calls in %s", w.group.Rate, w.group.Per)
	}
}

// checkFinish runs when a batch is about to go back to the scheduler.
func (w *world) checkFinish(b *batch) {
	b.groupSlots -= b.Slots
	for _, l := range b.lanes {
		s, first := l.Session, l.commands[0]
		s.held -= l.Result.Acked
		if first.called {
			b.keptBytes -= first.bytes
		}
		if l.Result.Wait != nil {
			s.notBefore[first.aggregate] = w.now + l.Result.Wait.Delay
		}
		if l.Result.Wait == nil || l.Result.Wait.Missing || s.hurried[first.aggregate] { // a creator may pass at once, and the rest follow it
			delete(s.notBefore, first.aggregate)
		}
		if !l.Result.Detached {
			b.release(l)
			continue
		}
		b.keptBytes += l.Result.Command.bytes
		if b.Limited() {
			b.groupSlots++
		}
	}
}

// checkRejoin runs when a detached call has ended.
func (w *world) checkRejoin(b *batch, l *lane) {
	b.release(l)
	if b.Limited() {
		b.groupSlots--
	}
}

func (r *replica) release(l *lane) {
	a := l.commands[0].aggregate
	delete(l.Session.taken, a)
	if l.Reserved {
		i := slices.Index(r.largeStates, a.stateBytes)
		r.largeStates = slices.Delete(r.largeStates, i, i+1)
	}
}

// checkRecord runs before a decision joins the journal.
func (w *world) checkRecord(d decision) {
	c, a := d.command, d.command.aggregate
	for a.commands[a.decided].verdict != "" {
		a.decided++
	}
	for _, earlier := range a.commands[a.decided:slices.Index(a.commands, c)] {
		if earlier.verdict == "" && (!c.creates || earlier.creates || a.exists) {
			violated("in order", "command %d of %s is decided before %d", c.seq, a.name, earlier.seq)
		}
	}
	if w.now < c.dueAt && !c.missing && c.waived != c.attempts+1 {
		violated("bounded", "command %d has an attempt %s early, which no operator asked for", c.seq, c.dueAt-w.now)
	}
	if c.attempts == rules.MaxAttempts {
		violated("bounded", "command %d has a further attempt after %d", c.seq, c.attempts)
	}
	if d.err != nil && !slices.Contains([]error{errFailed, errNotFound, errPoison}, d.err) || errors.Is(d.err, errPoison) && !c.poison {
		violated("bounded", "command %d is charged an attempt for %v", c.seq, d.err)
	}
}

func (w *world) checkAck(c *command) {
	if c.verdict == "" {
		violated("nothing vanishes", "command %d is acked with no verdict", c.seq)
	}
}

// checkEnd runs when nothing is left to happen.
func (w *world) checkEnd() {
	if w.acked != w.expected {
		violated("nothing vanishes", "%d commands of %d are acked", w.acked, w.expected)
	}
	for _, c := range w.stream {
		if c.aggregate.healthy && (c.verdict != journal.Applied || c.attempts != 1) {
			violated("bounded", "the healthy command %d is %s after %d attempts", c.seq, c.verdict, c.attempts)
		}
	}
	for _, r := range w.replicas {
		if usage := r.scheduler.Status().Usage; usage != (scheduler.Usage{}) {
			violated("memory", "an idle replica still counts %+v", usage)
		}
	}
}
