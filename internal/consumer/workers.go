package consumer

import (
	"context"
	"runtime"
	"time"
)

const (
	// A round starts with a worker for each core, which is cheapest for handlers
	// that only compute. If growEvery passes with jobs queued and fewer than
	// enoughJobs done, the handlers are blocking, and the round adds workers.
	growEvery  = 2 * time.Millisecond
	enoughJobs = 16
	maxWorkers = 512

	// queuedJobs lets the workers go on while the owner is busy. A longer queue
	// would let more of the jobs' states go stale before they run.
	queuedJobs = 32
)

// A job is a call, and the cursor that waits for it.
type job struct {
	cursor int
	call   *call
}

// A report comes from a worker: a cursor's call has ended or, if question is not
// nil, a handler wants the round's owner to run that.
type report struct {
	cursor   int
	question func(*round)
}

// A link is all that a worker has of its round. It holds no command and no
// state, so a handler that hangs keeps nothing alive but its own call.
type link struct {
	jobs    chan job
	reports chan report
	ended   chan struct{}
}

// workers run one round's calls. Only the round's owner calls their methods. Go
// cannot stop a handler that hangs, so the round does not wait for them to exit.
type workers struct {
	link
	count      int
	inFlight   int // jobs that are queued or running
	standingBy int // of those, the jobs that wait for the owner to read for them
	done       int // jobs since the timer was set
	deadline   time.Time
	timer      *time.Timer
}

func newWorkers(lanes int, slice time.Duration) *workers {
	room := min(lanes, maxWorkers+queuedJobs) // a lane has one job at a time, so no send blocks
	return &workers{
		link:     link{jobs: make(chan job, room), reports: make(chan report, room), ended: make(chan struct{})},
		deadline: time.Now().Add(slice), timer: time.NewTimer(growEvery),
	}
}

// hasRoom reports whether a further lane should be started.
func (w *workers) hasRoom() bool { return w.inFlight < w.count+queuedJobs }

func (w *workers) submit(j job) {
	w.inFlight++
	w.jobs <- j
	if w.count < min(w.inFlight, runtime.GOMAXPROCS(0)) {
		w.grow(1)
	}
}

// standBy notes that a job waits for the owner to read for it, and lets another run meanwhile.
// The owner reads once every job stands by, or at the next tick of the timer.
func (w *workers) standBy() {
	w.standingBy++
	if w.standingBy == 1 {
		w.timer.Reset(min(growEvery, time.Until(w.deadline)))
	}
	if w.count-w.standingBy < runtime.GOMAXPROCS(0) {
		w.grow(1)
	}
}

func (w *workers) grow(n int) {
	for range min(n, cap(w.jobs)-w.count, maxWorkers-w.count) {
		w.count++
		go w.work()
	}
}

// next waits for a report. It returns false once no job is left, the time is up, or ctx has ended.
func (w *workers) next(ctx context.Context) (report, bool) {
	for w.inFlight > 0 {
		select {
		case r := <-w.reports:
			if r.question == nil {
				w.inFlight--
				w.done++
			}
			return r, true
		case <-ctx.Done():
			return report{}, false
		case <-w.timer.C:
		}
		left := time.Until(w.deadline)
		if left <= 0 {
			break
		}
		if len(w.jobs) > 0 && w.done < max(enoughJobs, w.count) {
			w.grow(3 * w.count)
		}
		if w.count < cap(w.jobs) {
			left = min(left, growEvery)
		}
		w.done = 0
		w.timer.Reset(left)
		if w.standingBy > 0 {
			return report{question: (*round).answerRequests}, true
		}
	}
	return report{}, false
}

// stop ends the round, and returns the jobs that no worker has begun.
func (w *workers) stop() (unstarted []job) {
	w.timer.Stop()
	close(w.ended)
	close(w.jobs)
	for j := range w.jobs {
		unstarted = append(unstarted, j)
	}
	return unstarted
}

// work runs jobs until the round ends. It has a value receiver, so that the
// goroutine keeps only the link alive.
func (l link) work() {
	growStack()
	var current job
	exited := true
	defer func() {
		if exited { // the application called runtime.Goexit
			l.report(report{cursor: current.cursor})
			go l.work()
		}
	}()
	for current = range l.jobs {
		current.call.run()
		l.report(report{cursor: current.cursor})
	}
	exited = false
}

func (l link) report(r report) {
	select {
	case l.reports <- r:
	case <-l.ended:
	}
}

// ask returns the round's answer to a question. It reports false if the round has ended.
func ask[T any](l link, question func(*round) T) (T, bool) {
	answer := make(chan T, 1)
	l.report(report{question: func(r *round) { answer <- question(r) }})
	return awaitAnswer(l, answer)
}

func awaitAnswer[T any](l link, answer <-chan T) (none T, _ bool) {
	select {
	case a := <-answer:
		return a, true
	case <-l.ended:
		return none, false
	}
}
