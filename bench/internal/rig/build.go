package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/settle/settle/bench/internal/workload"
)

const settleModule = "github.com/settle/settle"

// build keeps the programs from one benchmark to the next, so that go build
// links only those that have changed.
func (r *Rig) build(ctx context.Context) error {
	dirs, err := tool(ctx, "", "go", "list", "-m", "-f", "{{.Dir}}", settleModule+"/bench", settleModule)
	if err != nil {
		return fmt.Errorf("run the benchmark from the bench directory: %w", err)
	}
	bench, settle, _ := strings.Cut(dirs, "\n")
	r.bin = filepath.Join(bench, ".bin")
	if r.options.Baseline != "" {
		source, err := r.baselineSource(ctx, settle)
		if err != nil {
			return fmt.Errorf("the baseline %q must be a directory, or a commit that this clone has: %w", r.options.Baseline, err)
		}
		if err := buildSettle(ctx, source, bench, filepath.Join(r.bin, workload.Baseline)); err != nil {
			return err
		}
	}
	if err := buildSettle(ctx, settle, bench, r.bin); err != nil {
		return err
	}
	_, err = tool(ctx, bench, "go", "build", "-buildvcs=false", "-o", r.bin, "github.com/nats-io/nats-server/v2")
	return err
}

// baselineSource returns the directory that holds the baseline's source, and sets r.Baseline.
func (r *Rig) baselineSource(ctx context.Context, repository string) (dir string, err error) {
	if info, err := os.Stat(r.options.Baseline); err == nil && info.IsDir() {
		r.Baseline = r.options.Baseline
		return r.Baseline, nil
	}
	r.Baseline, err = tool(ctx, repository, "git", "rev-parse", "--short", "--verify", "--end-of-options", r.options.Baseline+"^{commit}")
	if err != nil {
		return "", err
	}
	archive, err := filepath.Abs(filepath.Join(r.dir, "baseline.tar"))
	if err != nil {
		return "", err
	}
	if _, err := tool(ctx, repository, "git", "archive", "--prefix=baseline/", "-o", archive, r.Baseline); err != nil {
		return "", err
	}
	_, err = tool(ctx, r.dir, "tar", "-xf", archive)
	return filepath.Join(r.dir, "baseline"), err
}

// buildSettle builds the programs in source, and the benchmark's application against that source.
func buildSettle(ctx context.Context, source, bench, bin string) error {
	if _, err := tool(ctx, source, "go", "build", "-o", bin+string(filepath.Separator), "./cmd/consumer", "./cmd/outbox-relay"); err != nil {
		return err
	}
	_, err := tool(ctx, source, "go", "build", "-o", filepath.Join(bin, "app"), filepath.Join(bench, "app", "main.go"))
	return err
}

// tool runs a program in dir, and returns its output.
func tool(ctx context.Context, dir, program string, args ...string) (string, error) {
	var complaints strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr = dir, &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, &complaints)
	}
	return strings.TrimSpace(string(out)), nil
}

// program returns the path of one of Settle's programs, as built for the run's system.
func (r *run) program(name string) string {
	if r.system == workload.Baseline {
		return filepath.Join(r.bin, workload.Baseline, name)
	}
	return filepath.Join(r.bin, name)
}
