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

const (
	watchEvery = 2 * time.Second

	// notableHold is how long events must be held to be logged, so that a passing failure is not.
	notableHold = 5 * time.Second
)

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

// watch keeps the gauges current, and logs held events, until ctx ends.
func (m *metrics) watch(ctx context.Context, store subscription.Store, log *slog.Logger) {
	sometimes, holds := rate.Sometimes{Interval: logEvery}, holdLog{}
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
				holds.note(log, status)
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

// A holdLog has, for each subscription that holds events, when that was last logged.
type holdLog map[string]time.Time

// note leaves the reason out, since it may quote an event.
func (h holdLog) note(log *slog.Logger, status subscription.Status) {
	loggedAt, logged := h[status.Name]
	switch age := time.Since(status.HeldSince); {
	case status.Held == 0 && logged:
		delete(h, status.Name)
		log.Info("a read model or reaction holds no events any more", "name", status.Name)
	case status.Held > 0 && age >= notableHold && time.Since(loggedAt) >= logEvery:
		h[status.Name] = time.Now()
		log.Warn("events wait for a read model or reaction that is failing; `projections` gives the reason",
			"name", status.Name, "held", status.Held, "oldest", age.Round(time.Second).String())
	}
}
