package check

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/base/wait"
)

const (
	followEvery = 500 * time.Millisecond

	// lateness is how long after its handler began a decision may commit, and still be followed.
	lateness = 2 * time.Minute

	// maxGap is the most decisions that can be under way behind one that has committed.
	maxGap = 20_000
)

// progress is how far the journal has been replayed. A decision takes its number before it
// commits, so a number that was passed over may yet appear.
type progress struct {
	began time.Time // the latest replay that finished
	last  int64
	gaps  map[int64]time.Time // with when each was noticed
}

func (p *progress) saw(r *replay.Result) {
	if p.gaps == nil {
		p.gaps = map[int64]time.Time{}
	}
	delete(p.gaps, r.Seq)
	if now := time.Now(); r.DecidedAt.After(p.began.Add(-lateness)) {
		for seq := max(p.last+1, r.Seq-maxGap); seq < r.Seq; seq++ {
			p.gaps[seq] = now
		}
	}
	p.last = max(p.last, r.Seq)
}

// Follow replays each decision that a check did not see, as it commits, and gives use those that
// this build would make differently. It rides out an outage, which it tells waiting of, and returns nil when ctx ends.
func (c Checker) Follow(ctx context.Context, after *Report, use func(*replay.Result) error, waiting func(error)) error {
	p := after.Decisions.progress
	for pause := wait.Backoff(followEvery, time.Minute); ctx.Err() == nil; wait.Sleep(ctx, pause.NextBackOff(), nil) {
		began, since := time.Now(), slices.MaxFunc([]time.Time{after.Decisions.Since, p.began.Add(-lateness)}, time.Time.Compare)
		maps.DeleteFunc(p.gaps, func(_ int64, noticed time.Time) bool { return p.began.Sub(noticed) > lateness })
		selection := replay.Selection{Since: since, AfterSeq: p.last, AlsoSeqs: slices.Collect(maps.Keys(p.gaps))}
		err := c.replay(ctx, selection, func(r *replay.Result, changed bool) error {
			p.saw(r)
			if !changed {
				return nil
			}
			return use(r)
		})
		switch {
		case err == nil:
			p.began = began
			pause.Reset()
		case ctx.Err() != nil:
		case errors.CodeOf(err) == errors.CodeStorage && errors.IsRetryable(err):
			waiting(err)
		default:
			return err
		}
	}
	return nil
}
