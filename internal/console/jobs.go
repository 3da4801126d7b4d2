package console

import (
	"context"
	"crypto/rand"
	"net/http"
	"slices"
	"sync"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/console/respond"
)

const (
	jobWorkers = 2
	maxQueued  = 8
	maxJobs    = 32 // that a replica remembers, finished ones included
	jobResults = 20
)

// A job is a bulk change that outlives the HTTP request that started it. Only its
// progress lives here: what it has changed is in PostgreSQL.
type job struct {
	id        string
	operation *deadletter.Operation
	work      func(context.Context, *deadletter.Operation) error

	stopped context.Context
	stop    context.CancelFunc
	done    chan struct{}
	err     error // set before done is closed
}

func (j *job) finished() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

type jobs struct {
	queue chan *job

	mu    sync.Mutex
	known []*job
}

func newJobs() *jobs { return &jobs{queue: make(chan *job, maxQueued)} }

func (s *jobs) start(operation *deadletter.Operation, work func(context.Context, *deadletter.Operation) error) (*job, error) {
	j := &job{id: rand.Text(), operation: operation, work: work, done: make(chan struct{})}
	j.stopped, j.stop = context.WithCancel(context.Background())
	select {
	case s.queue <- j:
	default:
		return nil, respond.Problemf(http.StatusServiceUnavailable, "%d bulk changes are waiting already", maxQueued)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if oldest := slices.IndexFunc(s.known, (*job).finished); len(s.known) >= maxJobs && oldest >= 0 {
		s.known = slices.Delete(s.known, oldest, oldest+1)
	}
	s.known = append(s.known, j)
	return j, nil
}

func (s *jobs) find(id string) (*job, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.known, func(j *job) bool { return j.id == id }); i >= 0 {
		return s.known[i], nil
	}
	return nil, respond.Problemf(http.StatusNotFound,
		"this replica does not know that bulk change: another has it, or this one has restarted. The list of dead letters shows how far it got")
}

// run works on jobs until ctx ends.
func (s *jobs) run(ctx context.Context) {
	var workers sync.WaitGroup
	for range jobWorkers {
		workers.Go(func() {
			for {
				select {
				case <-ctx.Done():
					return
				case j := <-s.queue:
					detach := context.AfterFunc(ctx, j.stop)
					j.err = j.work(j.stopped, j.operation)
					detach()
					close(j.done)
				}
			}
		})
	}
	workers.Wait()
}
