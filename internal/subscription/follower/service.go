// Package follower is a replica's background work on read models: it keeps async
// ones current, builds new tables beside the live ones, and takes over when the
// replicas of the previous declaration have gone.
package follower

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/subscription"
)

const (
	minPollGap     = 10 * time.Millisecond // however many wake-ups arrive
	maxPollWait    = 500 * time.Millisecond
	standbyPollGap = 50 * time.Millisecond // commands wait from the last old replica's end until the swap
	readersGap     = time.Second
	maxRetryDelay  = 2 * time.Second
	askTimeout     = 5 * time.Second
	logEvery       = 30 * time.Second
	tidyEvery      = 10 * time.Minute
)

var errCatchingUp = errors.New("its new tables are catching up")

// A Service is one replica's part in that work.
type Service struct {
	host    *server.Host
	store   subscription.Store
	metrics *metrics

	standby atomic.Bool
	unready atomic.Pointer[error]
	resumed chan struct{}

	// Only Run's goroutine uses the rest.
	models   map[*engine.Subscriber]*job
	takeOver *job
	readers  *job // looks for a transaction that would keep the take-over out
	results  chan func()
	work     sync.WaitGroup
}

// A job is work that runs in a goroutine of its own, again and again.
type job struct {
	running   bool
	notBefore time.Time
	delays    *backoff.ExponentialBackOff

	sometimes, warnings rate.Sometimes

	// obstacle is why the model's new tables could not go live now, or nil.
	obstacle error
}

func newJob() *job {
	return &job{
		delays: wait.Backoff(50*time.Millisecond, maxRetryDelay), obstacle: errCatchingUp,
		sometimes: rate.Sometimes{Interval: logEvery}, warnings: rate.Sometimes{Interval: logEvery},
	}
}

// New registers the application's read models and reactions. If the host may not migrate,
// it only checks that this has been done. After an error it can be called again.
func New(ctx context.Context, h *server.Host, store subscription.Store) (*Service, error) {
	s := &Service{
		host: h, store: store, resumed: make(chan struct{}, 1),
		models: map[*engine.Subscriber]*job{}, takeOver: newJob(), readers: newJob(),
		results: make(chan func(), len(store.Models())+2),
	}
	for _, m := range store.Models() {
		s.models[m] = newJob()
	}
	prepare := store.Check
	if h.EnsureStreams != nil {
		prepare = store.Prepare
	}
	if err := prepare(ctx); err != nil {
		return nil, err
	}
	if _, err := s.survey(ctx); err != nil {
		return nil, err
	}
	s.metrics = newMetrics(h.Metrics) // last, since they can be registered only once
	return s, nil
}

// Standby implements [lease.Standby]: a replica takes no partition while its inline models are not the live ones.
func (s *Service) Standby() bool { return s.standby.Load() }

// Resumed implements [lease.Standby].
func (s *Service) Resumed() <-chan struct{} { return s.resumed }

// Run implements [server.Service].
func (s *Service) Run(ctx context.Context) error {
	defer s.work.Wait()
	s.work.Go(func() { s.metrics.watch(ctx, s.store, s.host.Logger) })
	s.work.Go(func() { s.tidy(ctx) })
	wakeUps := newWakeUps(s.host)
	defer wakeUps.want(false)
	var (
		polls     = wait.Backoff(minPollGap, maxPollWait)
		sometimes = rate.Sometimes{Interval: logEvery}
		failedAt  time.Time
	)
	for ; ctx.Err() == nil; wait.Sleep(ctx, minPollGap, nil) {
		v, err := s.survey(ctx)
		switch {
		case err != nil && ctx.Err() == nil:
			failedAt = time.Now()
			sometimes.Do(func() { s.host.Logger.Warn("cannot read the state of the read models", "error", err) })
		case err == nil && time.Since(failedAt) > lease.DefaultTTL/3:
			s.dispatch(ctx, v, true)
		case err == nil: // after an outage every member has expired, and the old replicas may be about to come back
			s.dispatch(ctx, v, false)
		}
		delay, wake := polls.NextBackOff(), wakeUps.want(err == nil && s.follows(v))
		if s.Standby() {
			delay = min(delay, standbyPollGap)
		}
		select {
		case result := <-s.results:
			result()
			polls.Reset()
		case <-wake:
			polls.Reset()
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
	return nil
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// follows reports whether new events make work for this service.
func (s *Service) follows(v *subscription.Survey) bool {
	for m := range s.models {
		if m.Kind == engine.Async || !v.IsLive(m) {
			return true
		}
	}
	return false
}

// survey reads the state of the read models, and updates what the probes and the consumer see.
func (s *Service) survey(ctx context.Context) (*subscription.Survey, error) {
	for len(s.results) > 0 {
		(<-s.results)()
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	v, err := s.store.Survey(ctx)
	if err != nil {
		return nil, err
	}
	switch was := s.standby.Swap(!v.CanCommit); {
	case was && v.CanCommit:
		s.host.Logger.Info("this build's inline read models are live")
		signal(s.resumed)
	case !was && !v.CanCommit:
		s.host.Logger.Info("taking no commands until this build's inline read models are live")
	}
	var unready error
	switch {
	case v.CanCommit:
	case !v.Served:
		unready = errors.New("waiting for this build's inline read models to go live")
	case s.readers.obstacle != nil:
		unready = fmt.Errorf("a read model: %w", s.readers.obstacle)
	}
	for m, j := range s.models {
		if v.IsLive(m) || j.obstacle == nil && !v.IsNear(m) { // a live one may stop being live
			j.obstacle = errCatchingUp
		}
		if j.obstacle != nil && (v.Gated(m) || v.WrittenByOthers(m)) {
			unready = fmt.Errorf("read model %s: %w", m.Name, j.obstacle)
		}
	}
	s.unready.Store(&unready)
	return v, nil
}

// dispatch starts the jobs that have something to do.
func (s *Service) dispatch(ctx context.Context, v *subscription.Survey, maySwap bool) {
	built := true
	for m, j := range s.models {
		inspect := !v.IsLive(m) && j.obstacle != nil
		built = built && (!v.Gated(m) || j.obstacle == nil)
		if !v.HasWork(m) && !inspect || !v.IsLive(m) && (!maySwap || s.takeOver.running && v.Gated(m)) {
			continue
		}
		log := s.host.Logger.With("read_model", m.Name)
		s.start(ctx, j, "cannot write the read model; `projections` has the whole error", []any{"read_model", m.Name}, func() error {
			return v.Work(ctx, m, inspect, func(p subscription.Progress) {
				if p.Done < p.Total && inspect {
					j.sometimes.Do(func() { log.Info("building new tables beside the live ones", "done", p.Done, "total", p.Total) })
				}
			})
		})
	}
	if !v.CanCommit && v.Served && !s.readers.running && time.Now().After(s.readers.notBefore) {
		s.start(ctx, s.readers, "not ready to take over the read models", nil, func() error { return v.CheckNoLongReader(ctx) })
		s.readers.notBefore = time.Now().Add(readersGap)
	}
	if !v.CanCommit && !v.Served && built && maySwap {
		s.start(ctx, s.takeOver, "cannot make this build's inline read models live, so commands wait", nil, func() error { return v.TakeOver(ctx) })
	}
}

func (s *Service) start(ctx context.Context, j *job, warning string, attrs []any, work func() error) {
	if j.running || time.Now().Before(j.notBefore) {
		return
	}
	j.running = true
	s.work.Go(func() {
		err := work()
		s.results <- func() {
			j.running = false
			switch {
			case err == nil:
				j.obstacle = nil
				j.delays.Reset()
			case subscription.IsTurnOfAnother(err):
				j.notBefore = time.Now().Add(standbyPollGap)
			case ctx.Err() == nil:
				j.fail(s.host, err, warning, attrs)
			}
		}
	})
}

// fail delays the job's next run. The probes get no text that may quote a row.
func (j *job) fail(h *server.Host, err error, warning string, attrs []any) {
	obstacle := errors.New("its new tables cannot go live: `projections` says why")
	refusal, blocked := errors.AsType[*subscription.BlockedError](err)
	if blocked {
		obstacle = errors.New(refusal.Summary())
		err = obstacle
	}
	reader, inUse := errors.AsType[*subscription.LongReaderError](err)
	if inUse {
		obstacle = reader
	}
	if !errors.IsRetryable(err) || blocked || inUse {
		j.obstacle = obstacle
	}
	j.notBefore = time.Now().Add(j.delays.NextBackOff())
	j.warnings.Do(func() { h.Logger.Warn(warning, append(attrs, "error", err)...) }) //nolint:sloglint // Each caller of start gives a literal.
}

// tidy adds the indexes that declarations have gained, and then drops old copies from time to time.
func (s *Service) tidy(ctx context.Context) {
	for added := false; ctx.Err() == nil; wait.Sleep(ctx, tidyEvery, nil) {
		if !added {
			added = s.addInPlace(ctx)
		}
		if err := s.store.DropUnused(ctx); err != nil && ctx.Err() == nil && !subscription.IsTurnOfAnother(err) {
			s.host.Logger.Warn("cannot drop the old tables of a read model", "error", err)
		}
	}
}

func (s *Service) addInPlace(ctx context.Context) (done bool) {
	done = true
	for _, m := range s.store.Models() {
		err := s.store.AddInPlace(ctx, m)
		if err != nil && ctx.Err() == nil && !subscription.IsTurnOfAnother(err) {
			s.host.Logger.Warn("cannot add the read model's new indexes: run `migrate` as the schema's owner", "read_model", m.Name, "error", err)
		}
		done = done && err == nil
	}
	return done
}

// Alive implements [server.Service]. Each step has a time limit, so none can stick.
func (*Service) Alive() error { return nil }

// Ready implements [server.Service]. A replica whose tables are not live is ready once
// they could be, so that a rollout waits for them and stalls if they cannot be built.
func (s *Service) Ready() error { return *s.unready.Load() }
