package server

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/settle/settle/errors"
)

// Health answers the probes through the life of a process. While it starts and
// while it drains, a process is alive and not ready.
type Health struct {
	mu       sync.Mutex
	waits    map[string]string // for each server, why the start is waiting for it
	started  bool
	draining bool
	services []Service
}

// waiting records why a step is held up, or with nil that it no longer is.
func (h *Health) waiting(step string, reason error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.waits == nil {
		h.waits = map[string]string{}
	}
	if reason == nil {
		delete(h.waits, step)
		return
	}
	h.waits[step] = "waiting for " + step + ": " + oneLine(reason)
}

func (h *Health) running(services []Service) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.started, h.services = true, services
}

func (h *Health) stopping() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.draining, h.services = true, nil
}

// Alive fails if a service is stuck.
func (h *Health) Alive() error {
	services, _ := h.phase()
	return firstFailure(services, Service.Alive)
}

// Ready returns why the process cannot work now, or nil.
func (h *Health) Ready() error {
	services, err := h.phase()
	if err != nil {
		return err
	}
	return firstFailure(services, Service.Ready)
}

// phase returns the services if they are running, and otherwise why they are not.
func (h *Health) phase() ([]Service, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.draining:
		return nil, errors.New("draining")
	case len(h.waits) > 0:
		return nil, errors.New(strings.Join(slices.Sorted(maps.Values(h.waits)), "; "))
	case !h.started:
		return nil, errors.New("starting")
	}
	return h.services, nil
}

func firstFailure(services []Service, check func(Service) error) error {
	for _, service := range services {
		if err := check(service); err != nil {
			return err
		}
	}
	return nil
}

// oneLine flattens an error from pgx, which gives each address that it tried a line.
func oneLine(err error) string { return strings.Join(strings.Fields(err.Error()), " ") }
