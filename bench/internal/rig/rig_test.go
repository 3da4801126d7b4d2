//go:build linux

package rig

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/bench/internal/peer"
	"github.com/settle/settle/bench/internal/workload"
)

func TestMain(m *testing.M) {
	ServeIfChild()
	os.Exit(m.Run())
}

// TestRig keeps the benchmark working as Settle changes. It judges no speed.
func TestRig(t *testing.T) {
	profiles := t.TempDir()
	r, err := New(t.Context(), Options{Baseline: "../../..", Profiles: profiles, Peer: peer.Tuning{Subscribers: 4, Forwarders: 2, Poll: 10 * time.Millisecond}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := r.Close(); err != nil {
			t.Error(err)
		}
	})
	workloads := workload.All(0.0002)

	for _, w := range workloads {
		for _, system := range w.Systems {
			t.Run(w.Name+"/"+system, func(t *testing.T) {
				result, err := r.Run(t.Context(), system, w)
				if err != nil {
					t.Fatal(err)
				}
				if result.Seconds <= 0 || (result.P50 > 0) != strings.HasPrefix(w.Name, "steady") || (result.Gap > 0) != (w.Name == workload.Swap) {
					t.Errorf("not measured: %s", result)
				}
				for _, p := range result.Processes {
					if p.PeakMB <= 0 {
						t.Errorf("%s used no memory", p.Name)
					}
				}
				if profile, err := os.ReadFile(filepath.Join(profiles, w.Name+"-"+system+"-nats.pprof")); len(profile) == 0 {
					t.Errorf("no profile of NATS: %v", err)
				}
			})
		}
	}

	wrongBalance := func(p *workload.Plan) { p.Accounts[7].Balance++ }
	for name, c := range map[string]struct {
		workload, system string
		spoil            func(*workload.Plan)
		want             string
	}{
		"balance":        {workload.Backlog, workload.Settle, wrongBalance, "acct-00000007 has"},
		"peer's balance": {workload.Backlog, workload.Peer, wrongBalance, "acct-00000007 has"},
		"retries":        {workload.Backlog, workload.Settle, func(p *workload.Plan) { p.Retried++ }, "should be 0 and 1"},
		"follow-up":      {workload.Saga, workload.Settle, wrongBalance, "acct-00000007 has"},
	} {
		t.Run("notices wrong "+name, func(t *testing.T) {
			w := workloads[slices.IndexFunc(workloads, func(w workload.Workload) bool { return w.Name == c.workload })]
			plan := w.Plan()
			c.spoil(plan)
			if _, err := r.runPlan(t.Context(), c.system, w, plan); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}
