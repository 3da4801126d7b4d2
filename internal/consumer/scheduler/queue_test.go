package scheduler

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// The model is an aggregate that may come to exist, with commands that arrive,
// fail, wait and are replayed by takeovers in any order.
func TestQueueKeepsOrderButForACreatorThatPasses(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			q               queue[int]
			unacked         []Queued[int]
			sent            uint64
			exists, waiting bool
		)
		decide := func(t *rapid.T) {
			if waiting || len(q.commands) == 0 {
				t.Skip()
			}
			first := q.commands[0]
			place := slices.IndexFunc(unacked, func(u Queued[int]) bool { return u.Seq == first.Seq })
			passed := unacked[:place]
			if len(passed) > 0 && (!first.Creates || exists || slices.ContainsFunc(passed, func(u Queued[int]) bool { return u.Creates })) {
				t.Fatalf("command %d is decided before %v", first.Seq, passed)
			}
			missing := !exists && !first.Creates
			switch rapid.SampledFrom([]string{"succeeds", "waits", "gives up"}).Draw(t, "fate") {
			case "succeeds":
				if !missing {
					exists = true
					break
				}
				fallthrough
			case "waits":
				waiting = !q.wait(0, Wait{NotFound: missing, Missing: missing})
				return
			}
			q.drop(1)
			unacked = slices.Delete(unacked, place, place+1)
		}
		t.Repeat(map[string]func(*rapid.T){
			"arrive": func(t *rapid.T) {
				sent++
				next := Queued[int]{Seq: sent, Creates: rapid.IntRange(0, 3).Draw(t, "kind") == 0}
				unacked = append(unacked, next)
				waiting = !q.push(next) && waiting
			},
			"decide": decide, "decide again": decide,
			"timer":    func(*rapid.T) { waiting, q.missing = false, false },
			"takeover": func(*rapid.T) { q, waiting = queue[int]{commands: slices.Clone(unacked)}, false },
			"": func(t *rapid.T) {
				if len(q.commands) != len(unacked) {
					t.Fatalf("the queue has %d commands of %d", len(q.commands), len(unacked))
				}
				if waiting && q.missing && slices.ContainsFunc(q.commands, func(u Queued[int]) bool { return u.Creates }) {
					t.Fatal("a creator waits behind commands that wait for it")
				}
			},
		})
	})
}

func TestOnlyTimeBehindAMissingAggregateCounts(t *testing.T) {
	q := queue[int]{commands: []Queued[int]{{Seq: 1, Arrived: 0}, {Seq: 2, Arrived: 5}, {Seq: 3, Arrived: 150}, {Seq: 4, Arrived: 300}}}
	q.wait(100, Wait{Delay: 100, NotFound: true})
	var got []time.Duration
	for _, c := range q.commands {
		got = append(got, q.notFound.Behind(400, c.Seq, c.Arrived))
	}
	got = append(got, q.notFound.after(390).Behind(400, 2, 5))
	if want := []time.Duration{0, 300, 250, 0, 10}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
