//go:build unix

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/settle/settle/internal/test/testenv"
)

var partitionCounts = flag.String("partitions", "16,24", "the counts that repartitions go round; the programs start with the first, and keep that setting")

// partitionCount returns the count after so many repartitions.
func partitionCount(changes int64) string {
	counts := strings.Split(*partitionCounts, ",")
	return counts[changes%int64(len(counts))]
}

// repartition has the command line change to the next count. It kills the first run at some
// moment of the fault's hold, which may be after its end, and then runs it until the change is done.
func repartition(ctx context.Context, r *rig, f *fault) error {
	count := partitionCount(r.repartitions.Add(1))
	run := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		var stderr bytes.Buffer
		cmd := exec.CommandContext(ctx, r.app, "repartition", count, "--yes", "--json", "--actor=harness")
		cmd.Dir, cmd.Env, cmd.Stderr = r.dir, r.operatorEnv(), &stderr
		output, err := cmd.Output()
		var report struct{ Done bool }
		if err != nil || json.Unmarshal(output, &report) != nil || !report.Done {
			return fmt.Errorf("repartition %s: %s%s(%w)", count, output, &stderr, err)
		}
		return nil
	}
	busy := func() bool {
		info, err := r.streamInfo(ctx, namespace.CommandStream())
		return err == nil && info.State.Msgs > 0
	}
	f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
	err := run(f.hold)
	for deadline := time.Now().Add(2 * testenv.Patience); err != nil && time.Now().Before(deadline) && sleep(ctx, pollInterval) == nil; {
		err = run(testenv.Patience) // another fault may be in the way
	}
	f.atWork = f.atWork && busy()
	return err
}
