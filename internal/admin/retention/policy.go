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

// A Policy says at what age records are pruned. Zero keeps them for good. A
// command's age counts from its last decision. The tags are the flags of `run` and `prune`.
type Policy struct {
	Journal     timespec.Age `group:"Retention" name:"retain-journal" placeholder:"AGE" help:"Delete commands from the journal at this age, such as 90d. Sending one again then applies it again."`
	Bodies      timespec.Age `group:"Retention" name:"retain-bodies" placeholder:"AGE" help:"Erase the bodies in the journal at this age. De-duplication goes on."`
	DeadLetters timespec.Age `group:"Retention" name:"retain-dead-letters" placeholder:"AGE" help:"Delete dead letters this long after they were resolved or discarded."`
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
