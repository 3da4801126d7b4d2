package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/bench/internal/rig"
	"github.com/settle/settle/bench/internal/workload"
)

const (
	maxScale = 10

	// maxPeerConns leaves the benchmark some of PostgreSQL's default 100 connections.
	maxPeerConns = 90
)

type options struct {
	workloads      []workload.Workload
	systems        []string
	reps, longReps int
	scale          float64
	json, svg      string
	add            bool
	rig            rig.Options
}

func parseFlags(args []string) (*options, error) {
	var names []string
	for _, w := range workload.All(1) {
		names = append(names, w.Name)
	}
	o := &options{}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	workloads := flags.String("workloads", strings.Join(names, ","), "workloads to run")
	known := slices.DeleteFunc(slices.Clone(workload.Systems), func(name string) bool { return name == workload.Baseline })
	systems := flags.String("systems", strings.Join(known, ","), "systems to run")
	flags.StringVar(&o.rig.Baseline, "baseline", "", "also run Settle as built from this `commit` or directory, and compare")
	flags.IntVar(&o.reps, "reps", 3, "runs of each system on each workload")
	flags.IntVar(&o.longReps, "long-reps", 1, "the same for cold and tenfold, which take minutes")
	flags.Float64Var(&o.scale, "scale", 1, "multiplies the numbers of commands and accounts")
	flags.StringVar(&o.json, "json", "", "write the report as JSON to this `file`; - prints it in place of the tables")
	flags.BoolVar(&o.add, "add", false, "add to the runs that the -json file holds")
	flags.StringVar(&o.svg, "svg", "", "write a chart to this `file`")
	flags.StringVar(&o.rig.Profiles, "profiles", "", "save a CPU profile of each Go process in this `directory`")
	flags.StringVar(&o.rig.Dir, "dir", "", "`directory` for the servers' data, on the disk to measure (default: the temporary one)")
	flags.IntVar(&o.rig.Peer.Subscribers, "peer-subscribers", 64, "commands that the unordered peer handles at once")
	flags.IntVar(&o.rig.Peer.Forwarders, "peer-forwarders", 4, "outbox tables of the unordered peer, each with a Forwarder")
	flags.DurationVar(&o.rig.Peer.Poll, "peer-poll", 2*time.Millisecond, "how often the peer polls an empty outbox under the steady load")
	flags.Func("env", "`NAME=value` for Settle's programs, to try a setting; may be repeated", func(s string) error {
		if !strings.Contains(s, "=") {
			return errors.New("must be NAME=value")
		}
		o.rig.Env = append(o.rig.Env, s)
		return nil
	})
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q: see -help", flags.Arg(0))
	}

	chosen, err := choose("workload", *workloads, names)
	if err != nil {
		return nil, err
	}
	o.workloads = slices.DeleteFunc(workload.All(o.scale), func(w workload.Workload) bool { return !slices.Contains(chosen, w.Name) })
	o.systems, err = choose("system", *systems, known)
	if err != nil {
		return nil, err
	}
	if o.rig.Baseline != "" {
		o.systems = append(o.systems, workload.Baseline)
	}
	return o, o.validate()
}

func choose(what, list string, known []string) ([]string, error) {
	chosen := strings.Split(list, ",")
	for _, name := range chosen {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no %s %q: choose from %s", what, name, strings.Join(known, ", "))
		}
	}
	return chosen, nil
}

func (o *options) validate() error {
	peer := o.rig.Peer
	switch inRange := o.scale > 0 && o.scale <= maxScale; {
	case !inRange:
		return fmt.Errorf("-scale must be above 0 and at most %d", maxScale)
	case peer.Subscribers < 1 || peer.Forwarders < 1 || peer.Poll <= 0:
		return errors.New("-peer-subscribers, -peer-forwarders and -peer-poll must be above 0")
	case peer.Conns() > maxPeerConns:
		return fmt.Errorf("-peer-subscribers and -peer-forwarders may add up to %d, since each has a connection", maxPeerConns)
	case o.add && (o.json == "" || o.json == "-"):
		return errors.New("-add needs a -json file")
	case !o.add && len(o.turns()) == 0:
		return errors.New("these workloads, systems and repetitions leave nothing to run")
	}
	return nil
}
