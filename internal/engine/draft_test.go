package engine_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

// Decisions follow any earlier state, side by side, while some are committed and some fail in their appliers.
func TestAStateThatHandsItsValueOnStillReadsTheSame(t *testing.T) {
	type known struct {
		state *engine.State
		items map[string]int
	}
	r, start := boxes(func(ctx *handlers.Context, b box, _ struct{}) (handlers.Events, error) {
		seen := put{Name: fmt.Sprint("saw ", len(b.Items))}
		clear(b.Items)
		return handlers.Events{seen, put{Name: ctx.CommandID()}}, nil
	})
	r.ReuseStates = true
	large := start.state
	for i := range 300 {
		large = must.Get(r.Fold(large, record(large.Version+1, "put", fmt.Sprintf(`{"Name":"filler %d"}`, i))))
	}
	states, reused := []known{{large, large.Value().(*box).Items}}, 0
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 200 {
		from := states[len(states)-1-random.IntN(min(3, len(states)))]
		names := []string{fmt.Sprint("a", i), []string{fmt.Sprint("b", i), "bomb"}[random.IntN(2)]}[:1+random.IntN(2)]
		decisions := make([]engine.Decision, len(names))
		var running sync.WaitGroup
		for j, name := range names {
			running.Go(func() {
				decisions[j] = r.Decide(t.Context(), engine.Input{Stream: boxID, Command: "do", CommandID: name}, &env{state: from.state})
			})
		}
		if random.IntN(8) == 0 {
			states[random.IntN(len(states))].state.MarkCommitted()
		}
		running.Wait()
		for j, d := range decisions {
			require.Equal(t, names[j] == "bomb", d.Err != nil, "%v", d.Err)
			if d.Err != nil {
				continue
			}
			items := maps.Clone(from.items)
			items[fmt.Sprint("saw ", len(from.items))]++
			items[names[j]]++
			states = append(states, known{d.Reads[0].After, items})
			if d.Reads[0].AddedWeight() < d.Reads[0].After.Weight() {
				reused++
			}
		}
	}
	require.Greater(t, reused, 20)
	for _, i := range random.Perm(len(states)) {
		require.Equal(t, states[i].items, states[i].state.Value().(*box).Items)
	}
}
