package replay

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// maxStuck ends a run whose handlers keep hanging, since a hung handler cannot be stopped.
	maxStuck = 20

	// checksPerTimeout is how often, within one timeout, a run checks that its handlers make progress.
	checksPerTimeout = 8
)

// judgeAll replays every rerun, and gives use the results in order.
func (r *Replayer) judgeAll(ctx context.Context, chunks <-chan []rerun, use func(*Result) error) error {
	stuck := 0
	for chunk := range chunks {
		for len(chunk) > 0 {
			results, reason := r.judgeWatched(ctx, chunk)
			if err := ctx.Err(); err != nil {
				return err // handlers may have seen the cancellation, so their results mean nothing
			}
			if reason != "" {
				stuck++
				results = append(results, newResult(&chunk[len(results)]).end(ReplayFailed, Cause{Kind: HandlerStuck, Detail: reason}))
			}
			for _, result := range results {
				if err := use(result); err != nil {
					return err
				}
			}
			if stuck == maxStuck {
				return fmt.Errorf("gave up after %d handlers that did not return", stuck)
			}
			chunk = chunk[len(results):]
		}
	}
	return nil
}

// judgeWatched replays reruns until a handler does not return, and then gives
// the reason. One goroutine and one timer serve all the reruns:
// a pair for each would cost as much as a typical handler.
func (r *Replayer) judgeWatched(ctx context.Context, reruns []rerun) (_ []*Result, reason string) {
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	var (
		results        = make([]*Result, len(reruns))
		finished, runs atomic.Int64
		ended          = make(chan struct{})
	)
	go func() {
		defer close(ended)
		beforeRun := func() { runs.Add(1) }
		for i := 0; i < len(reruns) && ctx.Err() == nil; i++ {
			results[i] = r.judge(ctx, &reruns[i], beforeRun)
			finished.Add(1)
		}
	}()
	// An abandoned worker may still write results[n], so the slice ends before that.
	finishedResults := func(reason string) ([]*Result, string) {
		n := finished.Load()
		if n == int64(len(reruns)) {
			reason = ""
		}
		return results[:n:n], reason
	}

	check := time.NewTicker(r.options.HandlerTimeout/checksPerTimeout + 1)
	defer check.Stop()
	for seen, still := int64(0), 0; still < checksPerTimeout; {
		select {
		case <-ctx.Done():
			return nil, ""
		case <-ended:
			return finishedResults("the handler called runtime.Goexit")
		case <-check.C:
			if now := runs.Load(); now == seen && now > 0 {
				still++
			} else {
				seen, still = now, 0
			}
		}
	}
	return finishedResults(fmt.Sprintf("the handler did not return within %s", r.options.HandlerTimeout))
}
