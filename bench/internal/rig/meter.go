package rig

import (
	"context"
	"errors"
	"math"
	"os"
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"github.com/settle/settle/bench/internal/report"
	"github.com/settle/settle/internal/devstack"
)

const (
	ticksPerSecond = 100 // of /proc, on every Linux
	sampleEvery    = time.Second
)

// A process is one whose use of the machine is reported.
type process struct {
	name  string
	pid   int
	tree  bool              // its children count too
	addr  string            // of its HTTP server, if it has one
	log   string            // "" unless the run started it as part of the system
	child *devstack.Process // likewise
}

// metered records what each process uses while work runs. Work should call
// sample often, since the peak memory of a tree can only be sampled.
func (r *run) metered(ctx context.Context, work func(sample func()) error) error {
	processes := slices.Concat(r.processes, []*process{{name: "bench", pid: os.Getpid()}})
	slices.Reverse(processes[:len(r.processes)])
	usages := make([]report.Usage, len(processes))
	for i, p := range processes {
		cpu, _, err := p.usage()
		if err != nil {
			return err
		}
		usages[i] = report.Usage{Name: p.name, CPUSeconds: -cpu}
	}
	saveProfiles := r.startProfiles(ctx)
	sampled := time.Now()
	err := work(func() {
		if time.Since(sampled) < sampleEvery {
			return
		}
		sampled = time.Now()
		for i, p := range processes {
			_, peak, _ := p.usage() // a lasting failure is reported below
			usages[i].PeakMB = max(usages[i].PeakMB, peak)
		}
	})
	for i, p := range processes {
		cpu, peak, failure := p.usage()
		usages[i].CPUSeconds = math.Round((usages[i].CPUSeconds+cpu)*ticksPerSecond) / ticksPerSecond
		usages[i].PeakMB = max(usages[i].PeakMB, peak)
		err = errors.Join(err, failure)
	}
	r.result.Processes = usages
	saveProfiles()
	return err
}

// usage returns the CPU time so far, and the peak resident memory so far. For a
// tree it returns the memory now, with the pages that it shares counted once.
func (p *process) usage() (cpuSeconds, megabytes float64, err error) {
	root, err := procfs.NewProc(p.pid)
	if err != nil {
		return 0, 0, err
	}
	if !p.tree {
		stat, statErr := root.Stat()
		status, statusErr := root.NewStatus()
		return stat.CPUTime(), float64(status.VmHWM) / 1e6, errors.Join(statErr, statusErr)
	}
	all, err := procfs.AllProcs()
	var private, shared uint64
	for _, proc := range all {
		stat, err := proc.Stat()
		if err != nil || stat.PID != p.pid && stat.PPID != p.pid {
			continue // once a child has ended, its time is in the parent's
		}
		cpuSeconds += stat.CPUTime() + float64(stat.CUTime+stat.CSTime)/ticksPerSecond
		if status, err := proc.NewStatus(); err == nil {
			private, shared = private+status.RssAnon, max(shared, status.RssShmem+status.RssFile)
		}
	}
	return cpuSeconds, float64(private+shared) / 1e6, err
}
