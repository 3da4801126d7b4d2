package server

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/status"
)

// Health answers the probes through the life of a process. While it starts and
// while it drains, a process is alive and not ready.
type Health struct {
	mu       sync.Mutex
	waits    map[string]string // for each server, why the start is waiting for it
	started  bool
	draining bool
	services []Service
	problems status.Problems // of the whole service, as last seen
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

func (h *Health) observed(problems status.Problems) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.problems = problems
}

// serviceProblems do not decide whether this process is ready. If a missing relay
// made consumers unready, it would stall their rollout and take the console away.
func (h *Health) serviceProblems() status.Problems {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.problems
}

// diskFailure returns the one outage of a server that a process may not meet in its own
// work: once NATS has stopped storing commands, a consumer only finds that none arrive.
func (h *Health) diskFailure() error {
	for _, p := range h.serviceProblems() {
		if p.Kind == status.KindNATSDisk {
			return errors.New(p.Message)
		}
	}
	return nil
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
	return cmp.Or(h.diskFailure(), firstFailure(services, Service.Ready))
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
