package simulation

import (
	"cmp"
	"container/heap"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/journal"
)

const (
	ms = time.Millisecond

	// Commands arrive, and faults strike, until busyUntil. What the stuck
	// aggregates wait for comes back at stuckUntil.
	busyUntil  = 3 * time.Second
	stuckUntil = 20 * time.Second
	giveUpAt   = 10 * time.Minute

	reaction = "mailer"
)

// The budgets are tiny, so that short runs meet all of them.
var (
	limits = scheduler.Limits{
		BatchCommands: 32, BatchBytes: 400, BatchFetches: 4, OverlapAfter: 15 * ms,
		ReadAheadCommands: 16, ReadAheadBytes: 300,
		DeepPull: scheduler.PullSize{Commands: 8, Bytes: maxCommandBytes + 20}, DeepPullsBytes: 250,
		StandingPull:   scheduler.PullSize{Commands: 4, Bytes: 60},
		ParkAboveBytes: 300, DetachedCalls: 8, DetachedBytes: 400, ReservedBytes: 1000,
	}
	rules = policy.Policy{MaxAttempts: 4, BackoffInitial: 100 * ms, BackoffMax: 3 * time.Second}
)

const maxCommandBytes = 100

// An aggregate is healthy unless one of its commands is scripted to be slow or to fail.
type aggregate struct {
	name       string
	partition  int
	group      string
	stateBytes int // 0 for a small state
	healthy    bool

	exists   bool       // in PostgreSQL
	commands []*command // in the order of the stream
	decided  int        // how many of the commands, from the first, have a verdict
}

// A command is a message in the stream, the script of its handler, and its rows in the journal.
type command struct {
	aggregate *aggregate
	seq       uint64
	bytes     int
	storedAt  time.Duration

	creates  bool
	failures int           // of its first attempts
	takes    time.Duration // more than a slice, or 0
	stuck    bool          // it is unavailable until stuckUntil
	poison   bool          // it breaks any transaction that applies it

	attempts int
	dueAt    time.Duration
	missing  bool // its latest attempt found no aggregate
	verdict  journal.Outcome
	acked    bool

	tries  int // runs of its handler
	waived int // the attempt that an operator has last asked for
}

// A world is one run.
type world struct {
	random *rand.Rand
	trace  func(format string, args ...any) // may be nil
	now    time.Duration
	agenda agenda
	added  int // to the agenda, so far

	stream     []*command
	expected   int // commands that will have been stored in the end
	acked      int
	partitions []*partition
	replicas   []*replica
	group      scheduler.GroupLimits

	outageUntil time.Duration // of PostgreSQL
	calmFrom    time.Duration // when the latest fault's effects will be over
	checker     checker
}

func newWorld(seed uint64) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0))}
	w.group = scheduler.GroupLimits{Concurrency: 1 + w.random.IntN(4)}
	if w.chance(0.3) {
		w.group.Rate, w.group.Per = 90, time.Second
	}
	for range 2 {
		w.replicas = append(w.replicas, newReplica(w))
	}
	for number := range 1 + w.random.IntN(3) {
		w.partitions = append(w.partitions, &partition{world: w, number: number})
	}
	for _, p := range w.partitions {
		w.after(w.upTo(time.Second), func() { p.moveTo(pick(w, w.replicas)) })
	}
	w.calmFrom = time.Second
	for i := range 2 + w.random.IntN(8) {
		w.addAggregate(i)
	}
	if w.chance(0.05) {
		w.addStuckCrowd()
	}
	for range w.random.IntN(5) {
		w.after(time.Second+w.upTo(busyUntil), w.strike)
	}
	for range w.random.IntN(6) {
		w.after(time.Second+w.upTo(2*busyUntil), func() { pick(w, w.replicas).tryNow() })
	}
	return w
}

// addAggregate scripts one aggregate's commands.
func (w *world) addAggregate(i int) {
	a := &aggregate{name: fmt.Sprint("a", i), partition: w.random.IntN(len(w.partitions)), exists: true, healthy: w.chance(0.4)}
	switch {
	case w.chance(0.25):
		a.group = reaction
	case w.chance(0.3):
		a.stateBytes = 200 + w.random.IntN(1000)
	}
	count, stuck := 1+w.random.IntN(6), !a.healthy && w.chance(0.3)
	if stuck && w.chance(0.3) {
		count = 70 // more than all the budgets hold
	}
	a.exists = a.healthy || stuck || a.group != "" || w.chance(0.6)
	burst := w.upTo(busyUntil / 2)
	for n := range count {
		c := &command{aggregate: a, bytes: 10 + w.random.IntN(maxCommandBytes-9), stuck: stuck && n == 0}
		if !a.healthy && n < 6 {
			c.creates, c.poison = !a.exists && w.chance(0.3), w.chance(0.05)
			if w.chance(0.3) {
				c.failures = 1 + w.random.IntN(rules.MaxAttempts)
			}
			if w.chance(0.2) {
				c.takes = 60*ms + w.upTo(200*ms)
			}
		}
		burst += w.upTo(busyUntil / 2 / time.Duration(count))
		w.expected++
		w.after(burst, func() { w.store(c) })
	}
}

// addStuckCrowd gives the reaction so many stuck aggregates that it starts probing.
func (w *world) addStuckCrowd() {
	for i := range 40 {
		a := &aggregate{name: fmt.Sprint("stuck", i), partition: w.random.IntN(len(w.partitions)), group: reaction, exists: true}
		w.expected++
		w.after(w.upTo(time.Second), func() { w.store(&command{aggregate: a, bytes: 10, stuck: true}) })
	}
}

// strike lets one fault happen.
func (w *world) strike() {
	p, r, lasts := pick(w, w.partitions), pick(w, w.replicas), w.upTo(time.Second)
	switch w.random.IntN(8) {
	case 0:
		w.log("fault: PostgreSQL is down for %s", lasts)
		w.outageUntil = max(w.outageUntil, w.now+lasts)
		w.disturb(lasts + time.Second)
	case 1:
		w.log("fault: the lease of partition %d is lost", p.number)
		p.moveTo(r)
	case 2:
		w.log("fault: an operator pauses for %s", lasts)
		r.input(func() { r.scheduler.SetPaused(w.now, true) })
		w.after(lasts, func() { r.input(func() { r.scheduler.SetPaused(w.now, false) }) })
		w.disturb(lasts)
	case 3:
		w.log("fault: an operator pauses the reaction for %s", lasts)
		r.pauseGroup(true)
		w.after(lasts, func() { r.pauseGroup(false) })
		w.disturb(lasts)
	case 4:
		p.loseDelivery = true
	case 5:
		p.loseAck = true
	case 6:
		r.nextCommit = commitFails
	default:
		r.nextCommit = commitInDoubt
	}
}

// disturb excuses healthy commands from being prompt for a while.
func (w *world) disturb(d time.Duration) { w.calmFrom = max(w.calmFrom, w.now+d) }

// run plays the world until every command is acked, and returns the first violation.
func (w *world) run() (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("at %s: %v", w.now, p)
		}
	}()
	for len(w.agenda) > 0 && w.now < giveUpAt {
		next := heap.Pop(&w.agenda).(step)
		w.now = next.at
		next.do()
		w.checkStep()
	}
	w.checkEnd()
	return nil
}

func (w *world) after(d time.Duration, do func()) {
	w.added++
	heap.Push(&w.agenda, step{at: w.now + d, order: w.added, do: do})
}

func (w *world) log(format string, args ...any) {
	if w.trace != nil {
		w.trace("%12s  "+format, append([]any{w.now}, args...)...)
	}
}

func (w *world) chance(p float64) bool              { return w.random.Float64() < p }
func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }
func pick[T any](w *world, from []T) T              { return from[w.random.IntN(len(from))] }

// A step is one thing that happens, at one instant.
type step struct {
	at    time.Duration
	order int
	do    func()
}

// An agenda is a heap of steps, by time.
type agenda []step

func (a agenda) Len() int { return len(a) }
func (a agenda) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(a[i].at, a[j].at), cmp.Compare(a[i].order, a[j].order)) < 0
}
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(s any)   { *a = append(*a, s.(step)) }
func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}
