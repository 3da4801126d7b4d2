package relay

import (
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
)

const (
	// reminderInterval is the least time between log lines about one lasting trouble.
	reminderInterval = time.Minute

	// warningBurst bounds the lines about troubles that come and go. After that
	// many, there is one in each reminderInterval.
	warningBurst = 5
)

// troubles knows which lanes are failing. An outage fails them all, again and
// again, and should be two lines in the log.
type troubles struct {
	log      *slog.Logger
	warnings *rate.Limiter

	mu      sync.Mutex
	failing map[*lane]error
	noted   map[errors.Code]time.Time // since all lanes were last well
	warned  bool                      // in that time
}

func newTroubles(log *slog.Logger) *troubles {
	return &troubles{
		log: log, warnings: rate.NewLimiter(rate.Every(reminderInterval), warningBurst),
		failing: map[*lane]error{}, noted: map[errors.Code]time.Time{},
	}
}

// add records a lane's failure, and reports whether it was news.
func (ts *troubles) add(l *lane, err error) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.failing[l] = err
	code := errors.CodeOf(err)
	if time.Since(ts.noted[code]) < reminderInterval {
		return false
	}
	ts.noted[code] = time.Now()
	if ts.warnings.Allow() {
		ts.warned = true
		ts.log.Warn("relay is waiting", "for", l.name, "code", code, "error", err)
	}
	return true
}

func (ts *troubles) clear(l *lane) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.failing[l] == nil {
		return
	}
	delete(ts.failing, l)
	if len(ts.failing) > 0 {
		return
	}
	clear(ts.noted)
	if ts.warned {
		ts.warned = false
		ts.log.Info("relay has resumed")
	}
}

// any returns one of the current failures, or nil.
func (ts *troubles) any() error {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, err := range ts.failing {
		return err
	}
	return nil
}
