package consumer

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/errors"
)

// stuckAfter is far longer than every deadline of one try of a batch, put
// together, apart from its handlers'.
const stuckAfter = 5 * time.Minute

// Sources of problems, besides the partitions under their own numbers.
const (
	sourceStartUp = -1 - iota
	sourceLeases
	sourceBatches
	sourcePauses
	sourceTaking
)

// health is what currently keeps a replica from working. It logs when problems
// begin and when they end, and once a minute in between.
type health struct {
	log *slog.Logger

	mu       sync.Mutex
	problems map[int]error
	loggedAt time.Time            // zero unless the log says that the replica has a problem
	tries    map[*batch]time.Time // when each running batch began its latest try
}

func newHealth(log *slog.Logger) *health {
	return &health{log: log, problems: map[int]error{sourceStartUp: errors.New("starting")}, tries: map[*batch]time.Time{}}
}

// note records a source's problem, or with nil its end, and logs nothing.
func (h *health) note(source int, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		delete(h.problems, source)
	} else {
		h.problems[source] = err
	}
}

// report is note with logging.
func (h *health) report(source int, err error) {
	h.note(source, err)
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case err != nil && time.Since(h.loggedAt) > time.Minute:
		h.loggedAt = time.Now()
		h.log.Warn("paused: commands wait, and spend no attempts", "error", err)
	case len(h.problems) == 0 && !h.loggedAt.IsZero():
		h.loggedAt = time.Time{}
		h.log.Info("resumed")
	}
}

// problem returns one of the current problems whose source is not ignored, or nil.
func (h *health) problem(ignored ...int) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, source := range slices.Sorted(maps.Keys(h.problems)) {
		if !slices.Contains(ignored, source) {
			return h.problems[source]
		}
	}
	return nil
}

// trying records that a batch has begun a try, until done is called.
func (h *health) trying(b *batch) (done func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.tries[b] = time.Now()
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.tries, b)
	}
}

// stuck returns an error if a try has outlasted all of its deadlines.
func (h *health) stuck(now time.Time, handlerTimeout time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, began := range h.tries {
		if age := now.Sub(began); age > stuckAfter+maxRounds*handlerTimeout {
			return fmt.Errorf("a batch has made no progress for %s", age.Round(time.Second))
		}
	}
	return nil
}
