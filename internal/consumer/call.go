package consumer

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/engine"
)

// A call is one run of the application's code for a command: its handler, or the
// function that chooses about a retry. It may outlast its round, and its result
// then joins a later batch. A worker sets the result, or await does at the deadline.
type call struct {
	limit   callContext
	ctx     context.Context // limit, or one made from it
	attempt int
	refused bool // the command did not reach its handler; see round.obstacle
	result  atomic.Pointer[result]

	task task
}

// A task is the part of a call that differs between handlers and retry functions.
type task interface {
	// do runs the application's code.
	do(ctx context.Context) *result
	// otherwise gives the result if do does not return one in time, for the reason given.
	otherwise(reason error) *result
	// ended hears of the call's one result.
	ended(*result)
	// bytes estimates the memory that the task holds.
	bytes() int
}

// A result is what a call came to. It never changes.
type result struct {
	input    engine.Input
	decision engine.Decision
	choice   *policy.Choice // nil until the application has been asked

	refused bool
	slow    bool // the handler or the retry function took most of a slice, or more
	needs   int  // see scheduler.Result.Needs
}

var errGoexit = errors.New("the handler called runtime.Goexit")

// run does the call's task on this goroutine. A result that comes after the
// call's context has ended is late, and is discarded.
func (c *call) run() {
	var r *result
	defer func() {
		if reason := c.ctx.Err(); r == nil || reason != nil {
			r = c.task.otherwise(cmp.Or(reason, errGoexit))
		}
		c.end(r)
	}()
	if c.ctx.Err() == nil {
		r = c.task.do(c.ctx)
	}
}

// await returns once the call has a result, which it has by its deadline.
func (c *call) await() {
	<-c.ctx.Done()
	if c.result.Load() == nil {
		c.end(c.task.otherwise(c.ctx.Err()))
	}
}

func (c *call) end(r *result) {
	if c.result.CompareAndSwap(nil, r) {
		c.task.ended(r)
	}
	c.cancel()
}

func (c *call) cancel() { c.limit.cancel() }

// withdraw ends a call that no worker has begun.
func (c *call) withdraw() { c.end(&result{decision: engine.Decision{Aborted: true}}) }

func (c *call) bytes() int { return c.task.bytes() }

// decision returns the call's decision. It is empty if there is no call, or no result yet.
func (c *call) decision() engine.Decision {
	if c == nil || c.result.Load() == nil {
		return engine.Decision{}
	}
	return c.result.Load().decision
}

// A consultation is the task of asking the application's retry function about a failure.
type consultation struct {
	replica  *replica
	failed   *result
	attempt  int
	proposed time.Duration
	began    time.Time
}

func (r *replica) newConsultation(ctx context.Context, failed *result, attempt int, proposed time.Duration) *call {
	c := &call{attempt: attempt, refused: failed.refused, task: &consultation{replica: r, failed: failed, attempt: attempt, proposed: proposed, began: time.Now()}}
	c.limit.begin(ctx, r.HandlerTimeout)
	c.ctx = &c.limit
	return c
}

func (t *consultation) do(context.Context) (r *result) {
	defer func() {
		if p := recover(); p != nil {
			r = t.otherwise(fmt.Errorf("it panicked with a %T, at %s", p, debug.Stack())) // the value may quote a body
		}
	}()
	return t.answer(t.replica.Retry(t.failed.decision.Err, t.attempt, t.proposed))
}

func (t *consultation) otherwise(reason error) *result {
	if !errors.Is(reason, context.Canceled) && t.replica.failureLog.Allow() {
		t.replica.Logger.Error("the retry function failed, so the default backoff applies", "error", reason)
	}
	return t.answer(t.proposed, true)
}

func (t *consultation) answer(delay time.Duration, retry bool) *result {
	r := *t.failed
	r.choice = &policy.Choice{Delay: delay, Retry: retry}
	r.slow = r.slow || time.Since(t.began) > timeSlice/2
	return &r
}

func (*consultation) ended(*result) {}

func (t *consultation) bytes() int {
	bytes := len(t.failed.input.Body)
	for _, read := range t.failed.decision.Reads {
		bytes += read.Before.Weight()
	}
	return bytes
}
