package scheduler_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/test/must"
)

// Each file in testdata is a scenario. A line is a comment, an input, or, after
// "->", an effect that the input before it must have had:
//
//	limits BATCH_COMMANDS OVERLAP_AFTER (first, if at all)
//	open SESSION [backlog=N]
//	close SESSION
//	deliver SESSION LANE SEQ [creates] [group]
//	finish BATCH [outage] [LANE:acked=N,wait=D,missing,detached,needs=N]...
//	rejoin LANE
//	try SESSION LANE SEQ
//	pause, resume
//	advance DURATION
//
// A lane that "finish" does not name is acked whole, unless there is an outage.
func TestScenarios(t *testing.T) {
	files := must.Get(filepath.Glob("testdata/*.txt"))
	require.NotEmpty(t, files)
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			want := string(must.Get(os.ReadFile(file)))
			s := newScenario()
			for line := range strings.Lines(want) {
				if !strings.HasPrefix(line, "  ->") {
					s.play(line)
				}
			}
			require.Equal(t, want, s.transcript.String())
		})
	}
}

type scenario struct {
	*scheduler.Scheduler[string, struct{}]
	now        time.Duration
	laneOf     map[uint64]string
	batches    []*scheduler.Batch[string, struct{}]
	detached   map[string]scheduler.Detached[string, struct{}]
	transcript strings.Builder
}

func newScenario() *scenario {
	s := &scenario{laneOf: map[uint64]string{}, detached: map[string]scheduler.Detached[string, struct{}]{}}
	s.restart(100, 0)
	return s
}

func (s *scenario) restart(batchCommands int, overlapAfter time.Duration) {
	s.Scheduler = scheduler.New[string, struct{}](scheduler.Limits{
		BatchCommands: batchCommands, OverlapAfter: overlapAfter, BatchBytes: 1000, BatchFetches: 100, ReadAheadCommands: 100, ReadAheadBytes: 1000,
		DeepPull: scheduler.PullSize{Commands: 50, Bytes: 500}, DeepPullsBytes: 500, StandingPull: scheduler.PullSize{Commands: 5, Bytes: 50},
		ParkAboveBytes: 1000, DetachedCalls: 100, DetachedBytes: 1000, ReservedBytes: 100,
	})
	s.AddGroup("group", scheduler.GroupLimits{Concurrency: 1, Rate: 2, Per: time.Second})
}

// option finds "name" or "name=value" among words.
func option(words []string, name string) (value string, found bool) {
	for _, word := range words {
		if key, value, _ := strings.Cut(word, "="); key == name {
			return value, true
		}
	}
	return "0", false
}

func number(words []string, name string) int {
	value, _ := option(words, name)
	return must.Get(strconv.Atoi(value))
}

func (s *scenario) play(line string) {
	s.transcript.WriteString(line)
	words := strings.Fields(line)
	if len(words) == 0 || words[0] == "#" {
		return
	}
	switch words[0] {
	case "limits":
		s.restart(must.Get(strconv.Atoi(words[1])), must.Get(time.ParseDuration(words[2])))
	case "open":
		s.Open(words[1], 1, 0)
		if slices.ContainsFunc(words, func(w string) bool { return strings.HasPrefix(w, "backlog=") }) {
			s.WantPull(s.now, words[1], number(words, "backlog"))
		}
	case "close":
		s.Close(words[1])
	case "deliver":
		seq, group := must.Get(strconv.ParseUint(words[3], 10, 64)), ""
		if slices.Contains(words, "group") {
			group = "group"
		}
		s.laneOf[seq] = words[2]
		s.Deliver(words[1], words[2], group, scheduler.Queued[struct{}]{Seq: seq, Arrived: s.now, Bytes: 1, Creates: slices.Contains(words, "creates"), Command: &struct{}{}})
	case "finish":
		s.finish(s.batches[must.Get(strconv.Atoi(words[1]))-1], words[2:])
	case "rejoin":
		s.Rejoin(s.detached[words[1]])
	case "try":
		s.TryNow(words[1], []scheduler.TryRequest{{Lane: words[2], Waiver: scheduler.Waiver{Seq: must.Get(strconv.ParseUint(words[3], 10, 64))}}})
	case "pause", "resume":
		s.SetPaused(s.now, words[0] == "pause")
	case "advance":
		s.now += must.Get(time.ParseDuration(words[1]))
	default:
		panic("no such input: " + line)
	}
	s.show(s.Poll(s.now))
}

func (s *scenario) finish(b *scheduler.Batch[string, struct{}], words []string) {
	outage := slices.Contains(words, "outage")
	b.Calls = 0
	for i := range b.Work {
		w := &b.Work[i]
		lane := s.laneOf[w.Commands[0].Seq]
		at := slices.IndexFunc(words, func(word string) bool { return strings.HasPrefix(word, lane+":") })
		if at < 0 {
			if !outage {
				w.Result.Acked = len(w.Commands)
			}
			continue
		}
		options := strings.Split(strings.TrimPrefix(words[at], lane+":"), ",")
		w.Result.Acked, w.Result.Needs, w.Result.Detached = number(options, "acked"), number(options, "needs"), slices.Contains(options, "detached")
		if delay, waits := option(options, "wait"); waits {
			missing := slices.Contains(options, "missing")
			w.Result.Wait = &scheduler.Wait{Delay: must.Get(time.ParseDuration(delay)), NotFound: missing, Missing: missing}
		}
		s.detached[lane] = w.Detached()
	}
	s.Finish(s.now, b, outage)
}

func (s *scenario) show(effects scheduler.Effects[string, struct{}]) {
	for _, b := range effects.Batches {
		s.batches = append(s.batches, b)
		fmt.Fprintf(&s.transcript, "  -> batch %d:", len(s.batches))
		for _, w := range b.Work {
			var seqs []uint64
			for _, c := range w.Commands {
				seqs = append(seqs, c.Seq)
			}
			fmt.Fprintf(&s.transcript, " %s%v", s.laneOf[seqs[0]], seqs)
			if w.Waiver.Seq == seqs[0] {
				s.transcript.WriteString(" waived")
			}
			if w.Reserved {
				s.transcript.WriteString(" reserved")
			}
		}
		s.transcript.WriteString("\n")
	}
	for _, p := range effects.Pulls {
		fmt.Fprintf(&s.transcript, "  -> %s pulls %d\n", p.Session, p.Commands)
	}
	for _, session := range effects.Drained {
		fmt.Fprintf(&s.transcript, "  -> %s is drained\n", session)
	}
}
