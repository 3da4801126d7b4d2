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

// stuckAfter is far longer than every deadline of one try of a batch, put together.
const stuckAfter = 5 * time.Minute

// Alive returns an error if the runner is stuck, so that a restart would help.
// It returns nil during an outage.
func (r *Runner) Alive() error {
	if age := r.scheduler.status().oldestBatch; age > stuckAfter+maxRounds*r.config.HandlerTimeout {
		return fmt.Errorf("a batch has made no progress for %s", age.Round(time.Second))
	}
	return nil
}

// Ready returns why the runner cannot do its work, or nil. A replica that has no
// partition, or that an operator has paused, is ready.
func (r *Runner) Ready() error {
	if !r.config.NATS.IsConnected() {
		return errors.Transport(errors.Retryable, "", errors.New("not connected to NATS"))
	}
	return r.troubles.first()
}

// Sources of trouble, besides the partitions under their own numbers.
const (
	troubleStarting = -1 - iota
	troubleLeases
	troubleBatches
)

// troubles is what currently keeps a runner from working. It logs when trouble
// begins and when it ends, and once a minute in between.
type troubles struct {
	log *slog.Logger

	mu      sync.Mutex
	current map[int]error
	logged  time.Time // zero unless the log says that we are in trouble
}

// note records a source's trouble, or with nil its end, and logs nothing.
func (t *troubles) note(source int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.current == nil {
		t.current = map[int]error{}
	}
	if t.current[source] = err; err == nil {
		delete(t.current, source)
	}
}

// set is note with logging.
func (t *troubles) set(source int, err error) {
	t.note(source, err)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case err != nil && time.Since(t.logged) > time.Minute:
		t.logged = time.Now()
		t.log.Warn("paused: commands wait, and spend no attempts", "error", err)
	case len(t.current) == 0 && !t.logged.IsZero():
		t.logged = time.Time{}
		t.log.Info("resumed")
	}
}

func (t *troubles) first() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.current) == 0 {
		return nil
	}
	return t.current[slices.Min(slices.Collect(maps.Keys(t.current)))]
}
