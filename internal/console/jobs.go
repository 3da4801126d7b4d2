package console

import (
	"context"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/console/respond"
)

const (
	jobWorkers = 2
	maxQueued  = 8
	maxJobs    = 32 // whose diffs and predictions a replica remembers
	jobResults = 20

	saveTimeout = 10 * time.Second // or drainTimeout, once the console is stopping
)

var errStopped = errors.New("an operator has stopped the job")

// A job is a bulk change that outlives the HTTP request that started it. Its record,
// a [deadletter.Job], is in PostgreSQL. Only its diffs and predictions live here.
type job struct {
	*deadletter.Operation
	stopped context.Context
	stop    context.CancelCauseFunc
	done    chan struct{} // closed once its end has been saved
}

func (j *job) finished() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

// jobs runs the jobs that this replica has taken.
type jobs struct {
	letters *deadletter.Service
	work    func(context.Context, *deadletter.Operation) error
	log     *slog.Logger

	started  chan *job
	admitted chan struct{} // holds a token for each job that is queued or running
	working  chan struct{} // holds a token for each job that is running

	mu    sync.Mutex
	known []*job
}

func newJobs(letters *deadletter.Service, work func(context.Context, *deadletter.Operation) error, log *slog.Logger) *jobs {
	return &jobs{
		letters: letters, work: work, log: log,
		started: make(chan *job, jobWorkers+maxQueued), admitted: make(chan struct{}, jobWorkers+maxQueued), working: make(chan struct{}, jobWorkers),
	}
}

func (s *jobs) start(ctx context.Context, request deadletter.Request) (_ *job, err error) {
	select {
	case s.admitted <- struct{}{}:
	default:
		return nil, respond.Problemf(http.StatusServiceUnavailable, "%d bulk changes are waiting already", maxQueued)
	}
	request.Job, err = s.letters.AddJob(ctx, request)
	if err != nil {
		<-s.admitted
		return nil, err
	}
	j := &job{Operation: &deadletter.Operation{Request: request, MaxResults: jobResults, EditsFirst: true}, done: make(chan struct{})}
	j.stopped, j.stop = context.WithCancelCause(context.Background())

	s.mu.Lock()
	defer s.mu.Unlock()
	if oldest := slices.IndexFunc(s.known, (*job).finished); len(s.known) >= maxJobs && oldest >= 0 {
		s.known = slices.Delete(s.known, oldest, oldest+1)
	}
	s.known = append(s.known, j)
	s.started <- j
	return j, nil
}

// find returns nil for a job that another replica took, or that this one has forgotten.
func (s *jobs) find(id int64) *job {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.known, func(j *job) bool { return j.Job == id }); i >= 0 {
		return s.known[i]
	}
	return nil
}

// run works on jobs until ctx ends, which interrupts them.
func (s *jobs) run(ctx context.Context) {
	var all sync.WaitGroup
	defer all.Wait()
	for {
		select {
		case <-ctx.Done():
			return
		case j := <-s.started:
			all.Go(func() { s.follow(ctx, j) })
		}
	}
}

// follow gives a job its turn, and keeps its record up to date until it has ended.
func (s *jobs) follow(ctx context.Context, j *job) {
	defer close(j.done)
	defer func() { <-s.admitted }()
	defer context.AfterFunc(ctx, func() { j.stop(nil) })()
	beat := time.NewTicker(deadletter.JobBeat)
	defer beat.Stop()

	state, ended := deadletter.JobQueued, make(chan error, 1)
	for turn, stopped := s.working, j.stopped.Done(); ; s.save(ctx, j, state, "") {
		select {
		case <-beat.C:
		case turn <- struct{}{}:
			state, turn, stopped = deadletter.JobRunning, nil, nil
			go func() {
				defer func() { <-s.working }()
				ended <- s.work(j.stopped, j.Operation)
			}()
		case <-stopped:
			s.saveEnd(ctx, j, j.stopped.Err())
			return
		case err := <-ended:
			s.saveEnd(ctx, j, err)
			return
		}
	}
}

func (s *jobs) saveEnd(ctx context.Context, j *job, err error) {
	switch {
	case err == nil:
		s.save(ctx, j, deadletter.JobFinished, "")
	case errors.Is(context.Cause(j.stopped), errStopped):
		s.save(ctx, j, deadletter.JobStopped, "")
	case ctx.Err() != nil:
		s.save(ctx, j, deadletter.JobInterrupted, "")
	default:
		s.save(ctx, j, deadletter.JobFailed, respond.ProblemOf(err).Message)
	}
}

// save is no reason to fail a job: one whose record goes stale is shown as interrupted.
func (s *jobs) save(ctx context.Context, j *job, state deadletter.JobState, problem string) {
	saving, cancel := context.WithTimeout(context.WithoutCancel(ctx), saveTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(drainTimeout, cancel) })()
	stopAsked, err := s.letters.SaveJob(saving, j.Operation, state, problem)
	if err != nil && !state.Active() {
		s.log.Warn("the end of a bulk change could not be recorded", "job", j.Job, "state", state, "error", err)
	}
	if stopAsked {
		j.stop(errStopped)
	}
}
