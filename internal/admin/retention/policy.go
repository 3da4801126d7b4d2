package retention

import (
	"fmt"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/timespec"
)

const (
	day = 24 * time.Hour

	// MinAge is far beyond any resend that Settle's own client makes, and refuses
	// "6m" from someone who means months.
	MinAge = time.Hour
)

// A Policy says at what age things go. Zero keeps them for good.
type Policy struct {
	Journal     timespec.Age // since a command's last decision, when its rows are deleted
	Bodies      timespec.Age // since a command's last decision, when its bodies are erased
	DeadLetters timespec.Age // since a dead letter was resolved or discarded
}

// Off reports whether everything is kept for good.
func (p Policy) Off() bool { return p == Policy{} }

// Validate refuses ages that are unsafe or could have no effect.
func (p Policy) Validate() error {
	for _, age := range []timespec.Age{p.Journal, p.Bodies, p.DeadLetters} {
		if age != 0 && time.Duration(age) < MinAge {
			return fmt.Errorf("a retention must be at least 1h, or 0 to keep everything, not %s", time.Duration(age))
		}
	}
	if p.Journal != 0 && p.Bodies >= p.Journal {
		return errors.New("bodies must be retained for less time than the journal that holds them")
	}
	return nil
}
