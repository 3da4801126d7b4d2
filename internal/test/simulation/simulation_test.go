package simulation

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
)

var (
	runs = flag.Uint64("runs", 3000, "how many seeds to run, from 1")
	seed = flag.Uint64("seed", 0, "run only this seed, and log its steps")
)

func TestSimulation(t *testing.T) {
	if *seed != 0 {
		w := newWorld(*seed)
		w.trace = t.Logf
		require.NoError(t, w.run())
		return
	}
	for seed := uint64(1); seed <= *runs; seed++ {
		if err := newWorld(seed).run(); err != nil {
			t.Fatalf("-seed=%d: %v", seed, err)
		}
	}
}

func TestASeedReproducesItsRun(t *testing.T) {
	traceOf := func(seed uint64) string {
		var trace strings.Builder
		w := newWorld(seed)
		w.trace = func(format string, args ...any) { fmt.Fprintf(&trace, format+"\n", args...) }
		require.NoError(t, w.run())
		return trace.String()
	}
	for seed := uint64(1); seed <= 50; seed++ {
		require.Equal(t, traceOf(seed), traceOf(seed))
		require.NotEqual(t, traceOf(seed), traceOf(seed+1))
	}
}

// Each bug is planted in the real source, through the go command's -overlay.
func TestPlantedBugsAreCaught(t *testing.T) {
	for name, bug := range map[string]struct{ file, right, wrong, rule string }{
		"a gap goes unnoticed": {
			"pull/delivery.go", "if d.Number != s.number+1 {", "if d.Number <= s.number {", "in order",
		},
		"a waiting lane counts as read-ahead": {
			"scheduler/lane.go", "if l.lagging == lagging {", "if true {", "alone",
		},
		"a closed session keeps its reservations": {
			"scheduler/session.go", "s.endReservation(l)", "", "alone|memory|nothing vanishes",
		},
		"a request for a try leaves the backoff running": {
			"scheduler/operator.go", "if l.state == laneBackedOff {", "if false {", "try now",
		},
		"a command is blamed for one failure": {
			"policy/batch.go", "case f.Outage:", "case f.Alone:\n\t\treturn DeadLetter\n\tcase f.Outage:", "bounded",
		},
	} {
		t.Run(name, func(t *testing.T) {
			path, dir := must.Get(filepath.Abs("../../consumer/"+bug.file)), t.TempDir()
			source := string(must.Get(os.ReadFile(path)))
			require.Equal(t, 1, strings.Count(source, bug.right))
			planted, overlay := filepath.Join(dir, "planted.go"), filepath.Join(dir, "overlay.json")
			require.NoError(t, os.WriteFile(planted, []byte(strings.Replace(source, bug.right, bug.wrong, 1)), 0o600))
			require.NoError(t, os.WriteFile(overlay, must.Get(json.Marshal(map[string]map[string]string{"Replace": {path: planted}})), 0o600))

			output, err := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", overlay, "-run", "TestSimulation$", ".").CombinedOutput()
			require.Error(t, err)
			require.Regexp(t, `-seed=\d+: at \S+: (`+bug.rule+`): `, string(output))
			t.Logf("%s", regexp.MustCompile(`-seed=.*`).Find(output))
		})
	}
}
