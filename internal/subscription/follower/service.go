// Package follower is the background work of read models.
package follower

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// A Service is one replica's part in that work.
type Service struct {
	host  *server.Host
	store subscription.Store

	stale, behind *prometheus.GaugeVec
}

// New registers the application's read models and reactions, waiting out an
// outage. If the host may not migrate, it only checks that this has been done.
func New(ctx context.Context, h *server.Host, registry *engine.Registry) (*Service, error) {
	metrics := promauto.With(h.Metrics)
	s := &Service{
		host: h, store: subscription.Store{Pool: h.Pool, Schema: postgres.Schema(h.Namespace), Registry: registry},
		stale: metrics.NewGaugeVec(prometheus.GaugeOpts{
			Name: "settle_subscription_stale", Help: "1 while a read model is not being written, and awaits a rebuild.",
		}, []string{"name"}),
		behind: metrics.NewGaugeVec(prometheus.GaugeOpts{
			Name: "settle_subscription_behind_events", Help: "Events that have not been passed on to a read model or reaction yet.",
		}, []string{"name"}),
	}
	prepare := s.store.Check
	if h.EnsureStreams != nil {
		prepare = s.store.Prepare
	}
	err := backoff.RetryNotify(func() error {
		err := prepare(ctx)
		if err != nil && !errors.IsRetryable(err) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(wait.Backoff(100*time.Millisecond, maxFailureDelay), ctx), func(err error, _ time.Duration) {
		h.Logger.Warn("waiting to register read models and reactions", "error", err)
	})
	if err != nil && ctx.Err() == nil { // being told to stop while starting is no failure
		return nil, err
	}
	return s, nil
}

// Run implements [server.Service].
func (s *Service) Run(ctx context.Context) error {
	var work sync.WaitGroup
	s.watch(ctx, &work)
	work.Wait()
	return nil
}

// Alive implements [server.Service]. Each step has a time limit, so none can stick.
func (*Service) Alive() error { return nil }

// Ready implements [server.Service]. The runner reports outages, and a stale model
// must not make a replica unready, since its rebuild waits for the rollout to end.
func (*Service) Ready() error { return nil }
