//go:build unix

package faults

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
)

var (
	commandCount = flag.Int("commands", 16_000, "how many commands to send")
	faultCount   = flag.Int("faults", len(kinds), "how many faults to inject")
	overlap      = flag.Int("overlap", 3, "how many faults may be active at once")
	seedFlag     = flag.Uint64("seed", 0, "the seed of the commands and the faults; 0 picks one")
	keep         = flag.Bool("keep", false, "keep the logs and the data of a run that passes")
)

const minCommands = 1000

func TestMain(m *testing.M) { testenv.Main(m) }

func TestGuaranteesHoldUnderFaults(t *testing.T) {
	if *commandCount < minCommands || *faultCount < 0 || *overlap < 1 {
		t.Fatalf("-commands must be at least %d, -faults at least 0, and -overlap at least 1", minCommands)
	}
	seed := *seedFlag
	for seed == 0 {
		seed = uint64(rand.Uint32())
	}
	t.Logf("-commands=%d -faults=%d -overlap=%d -seed=%d", *commandCount, *faultCount, *overlap, seed)
	work, faults := newWorkload(rand.New(rand.NewPCG(seed, 1)), *commandCount), plan(rand.New(rand.NewPCG(seed, 2)), *faultCount)
	r := newRig(t)

	start := time.Now()
	log := func(format string, args ...any) { fmt.Fprintf(t.Output(), format+"\n", args...) }
	err := (&schedule{rig: r, work: work, waiting: slices.Clone(faults), overlap: *overlap, log: log}).run(t.Context())
	reportFaults(t.Output(), faults)
	require.NoError(t, err)
	if err := r.awaitQuiet(t.Context()); err != nil {
		t.Error(err) // the checker says what is missing
	}
	log("\nall quiet after %s", time.Since(start).Round(time.Second))
	for _, p := range r.allPrograms() {
		if err := r.awaitMember(t.Context(), p); err != nil {
			t.Error(err)
		}
	}

	evidence := r.gather(t, work)
	findings := evidence.Check()
	reportFindings(t.Output(), work, evidence, findings)
	if len(findings) > 0 {
		t.Fatalf("%d findings", len(findings))
	}
	t.Run("the checker finds planted breaches", func(t *testing.T) { plantBreaches(t, r, evidence) })
}

// readTimeout bounds the reading of all evidence of a long run.
const readTimeout = 10 * time.Minute

func (r *rig) gather(t *testing.T, work *workload) *check.Evidence {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), readTimeout)
	defer cancel()
	evidence := &check.Evidence{Sent: work.commands}
	require.NoError(t, pgx.BeginTxFunc(ctx, r.pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		return evidence.ReadDatabase(ctx, tx)
	}))
	require.NoError(t, evidence.ReadStreams(ctx, r.js))
	return evidence
}
