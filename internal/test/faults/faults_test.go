//go:build unix

package faults

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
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
	only         = flag.String("kinds", "", "a regular expression: inject only the kinds of fault whose names it matches")
	keep         = flag.Bool("keep", false, "keep the logs and the data of a run that passes")
)

const minCommands = 8000 // fewer might lack the work in which breaches are planted

func TestMain(m *testing.M) { testenv.Main(m) }

func TestGuaranteesHoldUnderFaults(t *testing.T) {
	if *commandCount < minCommands || *faultCount < 0 || *overlap < 1 {
		t.Fatalf("-commands must be at least %d, -faults at least 0, and -overlap at least 1", minCommands)
	}
	seed := chooseSeed()
	t.Logf("-commands=%d -faults=%d -overlap=%d -kinds=%q -standby=%t -seed=%d", *commandCount, *faultCount, *overlap, *only, *withStandby, seed)
	chosen, err := regexp.Compile(*only)
	require.NoError(t, err)
	deck := slices.DeleteFunc(possibleKinds(), func(k *kind) bool { return !chosen.MatchString(k.name) })
	require.NotEmpty(t, deck, "-kinds matches no kind of fault")
	work, faults := newWorkload(rand.New(rand.NewPCG(seed, 1)), *commandCount), plan(rand.New(rand.NewPCG(seed, 2)), deck, *faultCount)
	r := newRig(t, work, strings.Split(*partitionCounts, ","))
	evidence := r.judge(t, work, faults)
	t.Run("the checker finds planted breaches", func(t *testing.T) { plantBreaches(t, r, evidence) })
}

func chooseSeed() uint64 { return cmp.Or(*seedFlag, 1+uint64(rand.Uint32())) }

// judge sends the work while the faults strike. It returns what the servers then hold, if the checker finds nothing.
func (r *rig) judge(t *testing.T, work *workload, faults []*fault) *check.Evidence {
	t.Helper()
	start := time.Now()
	log := func(format string, args ...any) { fmt.Fprintf(t.Output(), format+"\n", args...) }
	err := (&schedule{rig: r, work: work, waiting: slices.Clone(faults), overlap: *overlap, log: log}).run(t.Context())
	reportFaults(t.Output(), faults)
	if err != nil {
		r.describe(t)
		t.Fatal(err)
	}
	if err := r.awaitQuiet(t.Context()); err != nil {
		r.describe(t)
		t.Error(err) // the checker says what is missing
	}
	log("\nall quiet after %s", time.Since(start).Round(time.Second))
	for _, p := range r.allPrograms() {
		if err := r.awaitMember(t.Context(), p); err != nil {
			t.Error(err)
		}
	}

	evidence := r.gather(t)
	if len(evidence.Samples) < len(faults)/10 {
		t.Errorf("the read models could be sampled only %d times", len(evidence.Samples))
	}
	findings := evidence.Check()
	reportWork(t.Output(), r, evidence)
	reportDamage(t.Output(), r, faults)
	reportFindings(t.Output(), findings)
	if len(findings) > 0 {
		t.Fatalf("%d findings", len(findings))
	}
	return evidence
}

// readTimeout bounds the reading of all evidence of a long run.
const readTimeout = 10 * time.Minute

func (r *rig) gather(t *testing.T) *check.Evidence {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), readTimeout)
	defer cancel()
	evidence := &check.Evidence{Sent: r.producer.sent(), Release: r.release, Samples: r.samples}
	require.NoError(t, pgx.BeginTxFunc(ctx, r.pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		return evidence.ReadDatabase(ctx, tx)
	}))
	require.NoError(t, evidence.ReadStreams(ctx, r.js))
	return evidence
}
