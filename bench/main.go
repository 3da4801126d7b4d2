// Bench measures Settle's real consumer and relay against the usual Go stack and
// against a bare pipeline, on real servers, and says which targets are met.
// README.md describes the method.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/settle/settle/bench/internal/report"
	"github.com/settle/settle/bench/internal/rig"
	"github.com/settle/settle/bench/internal/workload"
)

func main() {
	rig.ServeIfChild()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// run reports the runs that have finished even if a later one fails or is interrupted.
func run(ctx context.Context, args []string, out, progress io.Writer) (err error) {
	o, err := parseFlags(args)
	if err != nil {
		return err
	}
	fmt.Fprintln(progress, "building the programs and starting PostgreSQL")
	r, err := rig.New(ctx, o.rig)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()

	peer := o.rig.Peer
	setup := report.Setup{
		Scale: o.scale, Baseline: r.Baseline, Env: strings.Join(o.rig.Env, " "),
		Peer: fmt.Sprintf("%d subscribers and %d forwarders, or one of each when ordered; under the steady load, one forwarder that polls every %s",
			peer.Subscribers, peer.Forwarders, peer.Poll),
	}
	setup.Machine, err = r.Machine(ctx)
	if err != nil {
		return err
	}
	runs, err := o.earlierRuns(setup)
	if err != nil {
		return err
	}
	var failures []error
	for _, t := range o.turns() {
		result, err := r.Run(ctx, t.system, t.workload)
		if ctx.Err() != nil {
			failures = append(failures, errors.New("interrupted"))
			break
		}
		if err != nil {
			fmt.Fprintln(progress, "FAILED:", err)
			failures = append(failures, fmt.Errorf("%s failed on %s", t.system, t.workload.Name))
			continue
		}
		fmt.Fprintln(progress, result)
		runs = append(runs, result)
	}
	if len(runs) > 0 {
		failures = append(failures, o.write(report.New(setup, runs), out))
	}
	return errors.Join(failures...)
}

type turn struct {
	workload workload.Workload
	system   string
}

// turns goes round all workloads and systems once for each repetition, so that
// a machine whose speed drifts favours none of them.
func (o *options) turns() (turns []turn) {
	for rep := range max(o.reps, o.longReps) {
		for _, w := range o.workloads {
			if w.Long && rep >= o.longReps || !w.Long && rep >= o.reps {
				continue
			}
			for _, system := range w.Systems {
				if slices.Contains(o.systems, system) {
					turns = append(turns, turn{w, system})
				}
			}
		}
	}
	return turns
}

func (o *options) earlierRuns(setup report.Setup) ([]report.Run, error) {
	if !o.add {
		return nil, nil
	}
	data, err := os.ReadFile(o.json) //nolint:gosec // The user names the file.
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var earlier report.Report
	if err := json.Unmarshal(data, &earlier); err != nil {
		return nil, fmt.Errorf("read %s: %w", o.json, err)
	}
	if earlier.Setup != setup {
		return nil, fmt.Errorf("cannot add to %s: it was measured with %+v, and this is %+v", o.json, earlier.Setup, setup)
	}
	return earlier.Runs, nil
}

func (o *options) write(r *report.Report, out io.Writer) error {
	data, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	data = append(data, '\n')
	if o.json == "-" {
		_, err = out.Write(data)
	} else {
		err = errors.Join(r.WriteText(out), save(o.json, data))
	}
	return errors.Join(err, save(o.svg, r.SVG()))
}

func save(path string, data []byte) error {
	if path == "" {
		return nil
	}
	return os.WriteFile(path, data, 0o644) //nolint:gosec // Results are for publishing.
}
