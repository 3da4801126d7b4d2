package follower

import (
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/subscription"
)

const watchEvery = 2 * time.Second

type metrics struct {
	building, behind, held, heldSeconds *prometheus.GaugeVec
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	gauge := func(name, help string) *prometheus.GaugeVec {
		return promauto.With(registerer).NewGaugeVec(prometheus.GaugeOpts{Name: "settle_subscription_" + name, Help: help}, []string{"name"})
	}
	return &metrics{
		building:    gauge("building", "1 while a read model's live tables are not those that this replica declares."),
		behind:      gauge("behind_events", "Events that a read model or reaction has not dealt with yet."),
		held:        gauge("held_events", "Events that failed in a read model or reaction, or wait behind one that did."),
		heldSeconds: gauge("held_oldest_seconds", "Age of the oldest held event."),
	}
}

// watch keeps the gauges current until ctx ends.
func (m *metrics) watch(ctx context.Context, store subscription.Store, log *slog.Logger) {
	sometimes := rate.Sometimes{Interval: logEvery}
	for ; ctx.Err() == nil && len(store.Registry.Subscribers()) > 0; wait.Sleep(ctx, watchEvery, nil) {
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		statuses, err := store.List(asking)
		cancel()
		if err != nil && ctx.Err() == nil {
			sometimes.Do(func() { log.Warn("cannot measure the read models and reactions", "error", err) })
		}
		for _, status := range statuses {
			if status.State != subscription.Undeclared {
				m.set(status)
			}
		}
	}
}

func (m *metrics) set(status subscription.Status) {
	var building, age float64
	if status.State == subscription.Building || status.State == subscription.Blocked {
		building = 1
	}
	if status.Held > 0 {
		age = max(time.Since(status.HeldSince).Seconds(), 0)
	}
	m.building.WithLabelValues(status.Name).Set(building)
	m.behind.WithLabelValues(status.Name).Set(float64(status.Behind))
	m.held.WithLabelValues(status.Name).Set(float64(status.Held))
	m.heldSeconds.WithLabelValues(status.Name).Set(age)
}
