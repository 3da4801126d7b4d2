package relay

import (
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
)

const (
	// reminderInterval is the least time between log lines about one lasting failure.
	reminderInterval = time.Minute

	// warningBurst bounds the lines about failures that come and go. After that
	// many, there is one in each reminderInterval.
	warningBurst = 5
)

// health tracks which workers are failing. An outage fails all of them repeatedly,
// and should log only two lines: one at its start and one at its end.
type health struct {
	log      *slog.Logger
	warnings *rate.Limiter

	mu      sync.Mutex
	failing map[*worker]error
	noted   map[errors.Code]time.Time // when each code was last noted; cleared once no worker is failing
	warned  bool                      // a warning has been logged since no worker was failing
}

func newHealth(log *slog.Logger) *health {
	return &health{
		log: log, warnings: rate.NewLimiter(rate.Every(reminderInterval), warningBurst),
		failing: map[*worker]error{}, noted: map[errors.Code]time.Time{},
	}
}

// fail records a worker's failure, and reports whether its code has not been noted lately.
func (h *health) fail(w *worker, err error) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failing[w] = err
	code := errors.CodeOf(err)
	if time.Since(h.noted[code]) < reminderInterval {
		return false
	}
	h.noted[code] = time.Now()
	if h.warnings.Allow() {
		h.warned = true
		h.log.Warn("relay is waiting", "for", w.name, "code", code, "error", err)
	}
	return true
}

func (h *health) succeed(w *worker) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failing[w] == nil {
		return
	}
	delete(h.failing, w)
	if len(h.failing) > 0 {
		return
	}
	clear(h.noted)
	if h.warned {
		h.warned = false
		h.log.Info("relay has resumed")
	}
}

// err returns one of the current failures, or nil.
func (h *health) err() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, err := range h.failing {
		return err
	}
	return nil
}
