package follower

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/subscription"
)

const (
	maxFailureDelay = 5 * time.Second
	stepTimeout     = 30 * time.Second
	logEvery        = 30 * time.Second
	watchEvery      = 2 * time.Second
	maxRebuildDelay = time.Minute
)

// watch keeps the gauges current, and starts a rebuild of each stale model. Every
// replica does so: those of one build share the work.
func (s *Service) watch(ctx context.Context, work *sync.WaitGroup) {
	var rebuilding sync.Map
	sometimes := rate.Sometimes{Interval: logEvery}
	for ; ctx.Err() == nil; wait.Sleep(ctx, watchEvery, nil) {
		asking, cancel := context.WithTimeout(ctx, stepTimeout)
		statuses, err := s.store.List(asking)
		cancel()
		if err != nil && ctx.Err() == nil {
			sometimes.Do(func() { s.host.Logger.Warn("cannot check whether read models are stale", "error", err) })
		}
		for _, status := range statuses {
			if status.State == subscription.Undeclared {
				continue
			}
			s.behind.WithLabelValues(status.Name).Set(float64(status.Behind))
			if status.State == subscription.Live {
				s.stale.WithLabelValues(status.Name).Set(0)
				continue
			}
			s.stale.WithLabelValues(status.Name).Set(1)
			if _, busy := rebuilding.LoadOrStore(status.Name, true); !busy {
				work.Go(func() {
					defer rebuilding.Delete(status.Name)
					s.rebuild(ctx, status.Name)
				})
			}
		}
	}
}

func (s *Service) rebuild(ctx context.Context, name string) {
	log := s.host.Logger.With("read_model", name)
	log.Info("rebuilding a read model that is new, has changed or has missed events")
	sometimes := rate.Sometimes{Interval: logEvery}
	options := subscription.RebuildOptions{Build: s.host.Build, IfStale: true, Progress: func(p subscription.Progress) {
		sometimes.Do(func() { log.Info("rebuilding", "done", p.Done, "total", p.Total, "waiting", p.Waiting) })
	}}
	for delays := wait.Backoff(time.Second, maxRebuildDelay); ctx.Err() == nil; {
		switch err := s.store.Rebuild(ctx, name, options); {
		case err == nil:
			log.Info("the read model is up to date")
			return
		case errors.Is(err, subscription.ErrRollout):
			sometimes.Do(func() { log.Warn("the read model is stale until the rollout ends", "error", err) })
			wait.Sleep(ctx, watchEvery/4, nil)
		case ctx.Err() == nil:
			log.Error("cannot rebuild the read model, which stays stale; `projections list` has the whole error", "error", err)
			wait.Sleep(ctx, delays.NextBackOff(), nil)
		}
	}
}
