//go:build unix

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
)

var partitionCounts = flag.String("partitions", "16,24", "the counts that repartitions go round; the programs start with the first, and keep that setting")

// The waiting follow-ups and reactions of the workload give each change aggregates that have commands under both counts.
func TestARepartitionFrom4To32AndBackLosesAndReordersNothing(t *testing.T) {
	seed := chooseSeed()
	t.Logf("-seed=%d", seed)
	underLoad := *repartitioning
	underLoad.lasting = true
	work, faults := newWorkload(rand.New(rand.NewPCG(seed, 1)), minCommands), plan(rand.New(rand.NewPCG(seed, 2)), []*kind{&underLoad}, 2)
	r := newRig(t, work, []string{"4", "32"})
	evidence := r.judge(t, work, faults)
	for _, f := range faults {
		meanwhile := func(c check.Command) bool { return c.SentAt.After(f.at) && c.SentAt.Before(f.mended) }
		require.True(t, slices.ContainsFunc(evidence.Sent, meanwhile), "no command was sent during a change")
	}
	require.Zero(t, r.producer.refused.Load(), "publishes that NATS refused")
}

var repartitioning = &kind{name: "operator: repartition", lane: "partitions", maxHold: briefly, inject: repartition}

// repartition has the command line change to the next count. It kills the first run at some
// moment of the fault's hold, which may be after its end, and then runs it until the change is done.
func repartition(ctx context.Context, r *rig, f *fault) error {
	count := r.counts[r.repartitions.Add(1)%int64(len(r.counts))]
	run := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		var stderr bytes.Buffer
		cmd := exec.CommandContext(ctx, r.app, "repartition", count, "--yes", "--json", "--actor=harness")
		cmd.Dir, cmd.Env, cmd.Stderr = r.dir, r.operatorEnv(), &stderr
		output, err := cmd.Output()
		var report struct{ Done bool }
		if err != nil || json.Unmarshal(output, &report) != nil || !report.Done {
			return errors.Join(fmt.Errorf("the change to %s partitions is not done: %s%s", count, output, &stderr), err)
		}
		return nil
	}
	f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
	err := run(f.hold)
	for err != nil && !waitedFor(3*testenv.Patience, f.at) && sleep(ctx, pollInterval) == nil {
		err = run(testenv.Patience) // another fault may be in the way
	}
	return err
}
