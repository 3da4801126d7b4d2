package wire_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// The subjects come from the server's own transform, and are matched by its own rules.
func TestOnePartitionReadsAllOfALaneHoweverItWasFiled(t *testing.T) {
	const n = wire.DefaultNamespace
	random := rand.New(rand.NewPCG(1, 2))
	readers := func(l wire.Layout, p wire.Partitioning, tail string) (found []int) {
		config := broker.Transform(n, p)
		subject := must.Get(server.NewSubjectTransform(config.Source, config.Destination)).TransformSubject("settle.cmd." + tail)
		require.Equal(t, tail, n.ParseAddress(subject).Tail)
		for partition := range l.Partitions() + 1 {
			for _, filter := range l.Filters(n, partition) {
				if server.SubjectsCollide(subject, filter) {
					found = append(found, partition)
				}
			}
		}
		require.Equal(t, len(found) > 0, l.Reads(n, subject), subject)
		return found
	}
	for range 50 {
		factor := 1 + random.IntN(4)
		filed := []wire.Partitioning{wire.FirstPartitioning(factor * (1 + random.IntN(8)))}
		layout := wire.Layout{}.With(filed...)
		carried := []string{"account.a1", "account.é%2E", "order.7"}
		for range 3 {
			next := wire.LaterPartitioning(factor * (1 + random.IntN(8)))
			wide := layout.With(next)
			require.Zero(t, wide.Partitions()%factor)
			narrow, ok := wide.Only(next, carried, 9)
			require.True(t, ok)
			require.Equal(t, next.Count, narrow.Partitions())
			filed = append(filed, next)

			other := fmt.Sprint("account.open.", random.Int())
			for _, l := range []wire.Layout{wide, narrow} {
				for _, tail := range []string{"account.open.a1", "account.close.é%2E", "order.pay.7", other} {
					want := readers(l, next, tail)
					require.Len(t, want, 1)
					for _, p := range filed {
						if tail != other || slices.Contains(l.Whole, p) {
							require.Equal(t, want, readers(l, p, tail), "%+v, %+v, %s", l, p, tail)
						} else {
							require.Empty(t, readers(l, p, tail))
						}
					}
				}
			}
			layout = narrow
		}
	}
}

func TestALaneThatNoFilterCanNameIsNotCarried(t *testing.T) {
	first, later := wire.FirstPartitioning(4), wire.LaterPartitioning(8)
	for _, lane := range []string{"account.*", "account.>", "*.a", "account.\uFFFD"} {
		_, ok := wire.Layout{}.With(first, later).Only(later, []string{lane}, 1)
		require.False(t, ok, lane)
	}
	_, ok := wire.Layout{}.With(first, wire.FirstPartitioning(8)).Only(first, []string{"account.a"}, 1)
	require.False(t, ok, "two counts under one token cannot be told apart")
}
