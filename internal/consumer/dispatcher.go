package consumer

import (
	"sync"
	"time"

	"github.com/settle/settle/internal/consumer/scheduler"
)

// The scheduler's types, for this package's sessions and commands.
type (
	schedule = scheduler.Scheduler[*session, command]
	plan     = scheduler.Batch[*session, command]
	work     = scheduler.Work[*session, command]
	queued   = scheduler.Queued[command]
)

var clockStart = time.Now()

// clock returns the time as the scheduler counts it.
func clock() scheduler.Time { return time.Since(clockStart) }

// A dispatcher connects the scheduler to the world: it gives it inputs one at a
// time, keeps its one timer, and carries out its effects.
type dispatcher struct {
	runBatch func(*plan)
	tasks    sync.WaitGroup // batches, and waits for detached calls

	mu       sync.Mutex
	schedule *schedule
	timer    *time.Timer
	wakeAt   scheduler.Time // when the timer fires
	closed   bool
}

func newDispatcher(limits scheduler.Limits, runBatch func(*plan)) *dispatcher {
	d := &dispatcher{runBatch: runBatch, schedule: scheduler.New[*session, command](limits), wakeAt: scheduler.Never}
	d.timer = time.AfterFunc(scheduler.Never, func() {
		d.input(func(*schedule, scheduler.Time) { d.wakeAt = scheduler.Never })
	})
	return d
}

// input lets give call the scheduler, and then does what the scheduler asks for.
func (d *dispatcher) input(give func(s *schedule, now scheduler.Time)) {
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return
	}
	now := clock()
	give(d.schedule, now)
	effects := d.schedule.Poll(now)
	if effects.WakeAt < d.wakeAt {
		d.wakeAt = effects.WakeAt
		d.timer.Reset(d.wakeAt - now)
	}
	for _, p := range effects.Batches {
		d.tasks.Go(func() { d.runBatch(p) })
	}
	d.mu.Unlock()

	for _, p := range effects.Pulls {
		p.Session.pull(p)
	}
	for _, s := range effects.Drained {
		close(s.drained)
	}
}

func (d *dispatcher) status() scheduler.Status {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.schedule.Status()
}

// close starts no more work, and waits for what is running.
func (d *dispatcher) close() {
	d.mu.Lock()
	d.closed = true
	d.timer.Stop()
	d.mu.Unlock()
	d.tasks.Wait()
}
