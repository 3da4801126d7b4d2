package handlers_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/settletest"
)

type (
	ring struct{}
	rang struct{}
)

// A provider is what a reaction calls. It counts the calls.
type provider struct {
	answer func(ctx context.Context, id string) error

	mu            sync.Mutex
	calls, served int
	now, most     int
	began         []time.Time
}

func (p *provider) call(ctx *handlers.ReactionContext, e event.Of[rang]) (err error) {
	p.mu.Lock()
	p.calls, p.now, p.most, p.began = p.calls+1, p.now+1, max(p.most, p.now+1), append(p.began, ctx.Now())
	p.mu.Unlock()
	if p.answer != nil {
		err = p.answer(ctx, e.AggregateID)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.now--
	if err == nil {
		p.served++
	}
	return err
}

func (p *provider) count(field *int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return *field
}

func (p *provider) await(t *testing.T, field *int, n int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint("the provider to count ", n), func() bool { return p.count(field) >= n })
}

func (p *provider) app(reaction *handlers.Reaction) *settle.App {
	bell := handlers.NewAggregate[struct{}]("bell")
	handlers.On[struct{}, rang](bell, "rang", nil)
	handlers.CreateOrHandle(bell, "ring", func(*handlers.Context, struct{}, ring) (handlers.Events, error) { return handlers.Events{rang{}}, nil })
	handlers.React(reaction, p.call)
	return settle.NewApp(bell, reaction)
}

// ringAll sends a command to each of n bells, and waits for the verdicts.
func ringAll(stack *settletest.Stack, prefix string, n int) {
	var sent sync.WaitGroup
	for i := range n {
		sent.Go(func() { stack.Send("bell", "ring", fmt.Sprint(prefix, i), ring{}) })
	}
	sent.Wait()
}

func TestAReactionMakesOnlySoManyCallsAtOnce(t *testing.T) {
	for limit, reaction := range map[int]*handlers.Reaction{32: handlers.NewReaction("r"), 3: handlers.NewReaction("r").Concurrency(3)} {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			t.Parallel()
			open := make(chan struct{})
			p := &provider{answer: func(ctx context.Context, _ string) error {
				select {
				case <-open:
				case <-ctx.Done():
				}
				return ctx.Err()
			}}
			stack := settletest.Start(t, p.app(reaction))
			ringAll(stack, "a", 200)
			p.await(t, &p.now, limit)
			ringAll(stack, "b", 100) // commands flow meanwhile
			close(open)
			stack.Wait()
			require.Equal(t, []int{limit, 300, 300}, []int{p.count(&p.most), p.count(&p.calls), p.count(&p.served)})
		})
	}
}

func TestAReactionsRateHoldsForTheWholeService(t *testing.T) {
	t.Parallel()
	const rate, events = 40, 120
	p, stack := &provider{}, settletest.NewStack(t)
	for range 2 {
		stack.Serve(p.app(handlers.NewReaction("r").Rate(rate, time.Second)))
	}
	ringAll(stack, "a", events)
	stack.Wait()
	require.Equal(t, events, p.count(&p.calls))
	// A slow machine can only make the calls take longer.
	took := slices.MaxFunc(p.began, time.Time.Compare).Sub(slices.MinFunc(p.began, time.Time.Compare))
	require.Greater(t, took, 2*time.Second)
}

func TestAReactionProbesADeadProviderAndServesTheHealthy(t *testing.T) {
	t.Parallel()
	const stuck = 400
	var (
		mended atomic.Bool
		before atomic.Int64 // the calls up to the healthy one, whose success ends the probing
		p      = &provider{}
	)
	p.answer = func(_ context.Context, id string) error {
		if strings.HasPrefix(id, "stuck") && !mended.Load() {
			return errors.Unavailable("the provider is down")
		}
		before.CompareAndSwap(0, int64(p.count(&p.calls)))
		return nil
	}
	stack := settletest.Start(t, p.app(handlers.NewReaction("r")))
	ringAll(stack, "stuck", stuck)
	p.await(t, &p.calls, 40)
	ringAll(stack, "healthy", 1)
	p.await(t, &p.served, 1)
	require.Less(t, int(before.Load()), stuck, "most of the stuck aggregates should not have been tried")
	mended.Store(true)
	stack.Wait()
	require.Equal(t, stuck+1, p.count(&p.served))
}

func TestRetryAfterIsHonouredThroughALookup(t *testing.T) {
	t.Parallel()
	const delay = 700 * time.Millisecond // far more than the backoff
	var asked []time.Time
	bell := handlers.NewAggregate[struct{}]("bell")
	handlers.CreateOrHandle(bell, "ring", func(ctx *handlers.Context, _ struct{}, _ ring) (handlers.Events, error) {
		_, err := handlers.NewLookup("quota", func(context.Context, string) (int, error) {
			asked = append(asked, time.Now())
			if len(asked) == 1 {
				return 0, errors.RetryAfter(delay, "too many requests")
			}
			return 1, nil
		}).Get(ctx, "key")
		return nil, err
	})
	stack := settletest.Start(t, settle.NewApp(bell), func(o *settle.Options) { o.MaxAttempts = 1 })
	require.Equal(t, client.Applied, stack.Send("bell", "ring", "a", ring{}).Outcome)
	require.GreaterOrEqual(t, asked[1].Sub(asked[0]), delay)
}

func TestPausingAReactionStopsOnlyThatReaction(t *testing.T) {
	t.Parallel()
	paused, other, stack := &provider{}, &provider{}, settletest.NewStack(t)
	second := handlers.NewReaction("other")
	handlers.React(second, other.call)
	app := settle.NewApp(paused.app(handlers.NewReaction("r")), second)
	stack.Serve(app)()
	namespace := wire.Namespace(stack.Namespace)
	_, err := status.Pause(t.Context(), stack.Pool, namespace, "typo", "ada")
	require.ErrorContains(t, err, "other, r")
	hold, err := status.Pause(t.Context(), stack.Pool, namespace, "r", "ada")
	require.True(t, hold.Changed, err)

	stack.Serve(app)
	ringAll(stack, "a", 50)
	other.await(t, &other.served, 50)
	require.Zero(t, paused.count(&paused.calls))
	require.Equal(t, "r", must.Get(status.Read(t.Context(), stack.Pool, nil, namespace)).PausedSubscriptions[0].Name)
	hold, err = status.Resume(t.Context(), stack.Pool, namespace, "r")
	require.True(t, hold.Changed, err)
	paused.await(t, &paused.served, 50)
}

func TestAReactionsLimitsMustBePositive(t *testing.T) {
	for _, reaction := range []*handlers.Reaction{
		handlers.NewReaction("r").Concurrency(0), handlers.NewReaction("r").Rate(0, time.Second), handlers.NewReaction("r").Rate(1, 0),
	} {
		_, err := engine.NewRegistry(new(provider).app(reaction))
		require.ErrorContains(t, err, "at least 1")
	}
}
