package replay

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// maxStuck ends a run whose handlers keep hanging, since none can be stopped.
	maxStuck = 20

	// checksPerTimeout is how closely a handler's time is watched.
	checksPerTimeout = 8
)

// judgeAll replays every trial, and gives use the results in order.
func (r *Replayer) judgeAll(ctx context.Context, chunks <-chan []trial, use func(*Result) error) error {
	stuck := 0
	for chunk := range chunks {
		for len(chunk) > 0 {
			results, trouble := r.judgeWatched(ctx, chunk)
			if err := ctx.Err(); err != nil {
				return err // handlers may have seen it, so their results mean nothing
			}
			if trouble != "" {
				stuck++
				results = append(results, newResult(&chunk[len(results)]).end(ReplayFailed, Cause{Kind: HandlerStuck, Detail: trouble}))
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

// judgeWatched replays trials until a handler does not return, and then says
// why. One goroutine and one timer serve them all: a pair for each would cost
// as much as a typical handler.
func (r *Replayer) judgeWatched(ctx context.Context, trials []trial) (_ []*Result, trouble string) {
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	var (
		results        = make([]*Result, len(trials))
		finished, runs atomic.Int64
		ended          = make(chan struct{})
	)
	go func() {
		defer close(ended)
		alive := func() { runs.Add(1) }
		for i := 0; i < len(trials) && ctx.Err() == nil; i++ {
			results[i] = r.judge(ctx, &trials[i], alive)
			finished.Add(1)
		}
	}()
	// An abandoned worker may still write the result after these.
	sofar := func(trouble string) ([]*Result, string) {
		n := finished.Load()
		if n == int64(len(trials)) {
			trouble = ""
		}
		return results[:n:n], trouble
	}

	check := time.NewTicker(r.options.HandlerTimeout/checksPerTimeout + 1)
	defer check.Stop()
	for seen, still := int64(0), 0; still < checksPerTimeout; {
		select {
		case <-ctx.Done():
			return nil, ""
		case <-ended:
			return sofar("the handler called runtime.Goexit")
		case <-check.C:
			if now := runs.Load(); now == seen && now > 0 {
				still++
			} else {
				seen, still = now, 0
			}
		}
	}
	return sofar(fmt.Sprintf("the handler did not return within %s", r.options.HandlerTimeout))
}
