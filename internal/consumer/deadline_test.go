package consumer

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
)

// Each sequence of up to four things that can happen must leave both contexts alike.
func TestACallContextBehavesAsWithTimeout(t *testing.T) {
	const timeout = time.Minute
	type key struct{}
	actions := []string{"look", "wait", "derive", "cancel", "expire", "cancel the parent"}
	var run func(script []string)
	run = func(script []string) {
		synctest.Test(t, func(t *testing.T) {
			parent, cancelParent := context.WithCancelCause(context.WithValue(t.Context(), key{}, "value"))
			defer cancelParent(nil)
			want, cancel := context.WithTimeout(parent, timeout)
			defer cancel()
			got := &callContext{}
			got.begin(parent, timeout)
			defer got.cancel()
			pairs := [][2]context.Context{{want, got}}
			describe := func(ctx context.Context) string {
				deadline, _ := ctx.Deadline()
				return fmt.Sprint(ctx.Err(), context.Cause(ctx), deadline, ctx.Value(key{}))
			}
			for _, action := range append(script, "look", "wait") {
				switch action {
				case "look":
					for _, pair := range pairs {
						require.Equal(t, describe(pair[0]), describe(pair[1]), script)
					}
				case "wait":
					require.Equal(t, isDone(want), isDone(got), script)
				case "derive":
					wantChild, stop := context.WithCancel(want)
					defer stop()
					gotChild, stop := context.WithCancel(got)
					defer stop()
					pairs = append(pairs, [2]context.Context{wantChild, gotChild})
				case "cancel":
					cancel()
					got.cancel()
				case "expire":
					time.Sleep(timeout)
				case "cancel the parent":
					if errors.Is(want.Err(), context.DeadlineExceeded) {
						_ = got.Err() // otherwise it could not tell which came first
					}
					cancelParent(errors.New("the session has ended"))
				}
				synctest.Wait()
			}
		})
		if len(script) < 4 {
			for _, action := range actions {
				run(append(slices.Clip(script), action))
			}
		}
	}
	run(nil)
}

func isDone(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return true
	default:
		return false
	}
}
