package consumer

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
)

const (
	// A round starts with a worker for each core, which is cheapest for handlers
	// that only compute. If a tick passes with lanes waiting and few begun, the
	// handlers are blocking, and it adds more.
	workerTick = 2 * time.Millisecond
	briskLanes = 16
	maxWorkers = 512
)

// A round decides a batch's commands: lanes side by side, each in its order. It
// is optimistic. A decision is taken into the round only if what it read is
// still current, so the steps form one serial history.
//
// A round ends when every lane is done or its time is up. Workers that are still
// in a handler then find it sealed, and leave without touching anything shared.
type round struct {
	*view
	locked map[event.StreamID]head // if not nil, the only streams that a step may read
	turns  []turn
	next   atomic.Int64 // the first turn that no worker has taken
	left   atomic.Int64
	done   chan struct{}

	mu      sync.Mutex
	sealed  bool
	tips    map[event.StreamID]*engine.State // of the streams that steps have appended to
	steps   []*step
	output  int   // bytes that they will write
	aborted error // a load failed, so the round is void
}

// A turn is a span's part in a round.
type turn struct {
	span

	// Guarded by the round's mutex.
	begun   int   // commands
	taken   int   // steps that settle a command
	calling *call // in progress
	hogged  bool  // contention could starve it, so it needs a batch of its own

	// Only the turn's worker uses these.
	added  map[journal.Key]*journal.Entry // in this round
	halted bool                           // a dead letter of this round stops the aggregate
}

func (v *view) decide(spans []span, locked map[event.StreamID]head) *round {
	d := &round{
		view: v, locked: locked, turns: make([]turn, len(spans)), done: make(chan struct{}),
		tips: make(map[event.StreamID]*engine.State, len(spans)),
	}
	for i, s := range spans {
		d.turns[i].span = s
	}
	d.left.Store(int64(len(spans)))
	d.supervise()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sealed = true
	return d
}

// patient reports whether the round waits for its one handler to return.
func (d *round) patient() bool { return d.kind == solo || d.kind == suspect }

func (d *round) supervise() {
	slice := timeSlice
	if d.patient() {
		slice += d.runner.config.HandlerTimeout
	}
	end := time.NewTimer(slice)
	defer end.Stop()
	tick := time.NewTicker(workerTick)
	defer tick.Stop()

	workers, begun := 0, 0
	for add := runtime.GOMAXPROCS(0); ; {
		for range min(add, len(d.turns)-begun, maxWorkers-workers) {
			workers++
			go d.work()
		}
		select {
		case <-d.done:
			return
		case <-end.C:
			return
		case <-d.ctx.Done():
			return
		case <-tick.C:
		}
		before := begun
		if begun, add = int(d.next.Load()), 0; begun >= len(d.turns) {
			tick.Stop()
		} else if begun-before < max(briskLanes, workers) {
			add = 3 * workers
		}
	}
}

// work plays turns until none are left. Its owner is the round, but Go cannot
// stop a handler that hangs, so the round does not wait for it.
func (d *round) work() {
	exited := true
	defer func() {
		if exited { // a handler called runtime.Goexit
			d.turnDone()
			go d.work()
		}
	}()
	for i := d.next.Add(1) - 1; i < int64(len(d.turns)); i = d.next.Add(1) - 1 {
		t := &d.turns[i]
		for at := t.from; at < t.to && d.play(t, at); at++ {
		}
		d.turnDone()
	}
	exited = false
}

func (d *round) turnDone() {
	if d.left.Add(-1) == 0 {
		close(d.done)
	}
}

// unlessSealed runs f under the round's mutex, and reports whether it did.
func (d *round) unlessSealed(f func()) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.sealed {
		f()
	}
	return !d.sealed
}

// state returns a stream as the steps so far have left it.
func (d *round) state(id event.StreamID) (*engine.State, error) {
	d.mu.Lock()
	tip := d.tips[id]
	d.mu.Unlock()
	if tip != nil {
		return tip, nil
	}
	return d.committed(id)
}

// withinLocks reports whether a call read only what the round may.
func (d *round) withinLocks(k *call) bool {
	return d.locked == nil || !slices.ContainsFunc(k.reads(), func(read engine.Read) bool {
		_, locked := d.locked[read.Before.Stream]
		return !locked
	})
}

// take adds a step to the round, unless something that it read has changed.
func (d *round) take(t *turn, s *step) (taken, sealed bool) {
	reads := s.call.reads()
	var room [2]*engine.State
	committed := room[:0]
	for _, read := range reads {
		state, _ := d.committed(read.Before.Stream) // on failure, deciding again will meet the error
		committed = append(committed, state)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sealed {
		return false, true
	}
	for i, read := range reads {
		current := d.tips[read.Before.Stream]
		if current == nil {
			current = committed[i]
		}
		if current == nil || !current.Same(read.Before) {
			return false, false
		}
	}
	for _, read := range reads {
		if read.After != read.Before {
			d.tips[read.After.Stream] = read.After
		}
	}
	d.steps, t.calling = append(d.steps, s), nil
	if s.settles() {
		t.taken++
	}
	d.output += s.call.output()
	d.sealed = d.output > maxBatchOutput
	return true, false
}
