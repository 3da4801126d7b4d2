//go:build linux

package rig

import (
	"os"
	"path/filepath"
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
	r, err := New(t.Context(), Options{Profiles: profiles, Peer: peer.Tuning{Subscribers: 4, Forwarders: 2, Poll: 10 * time.Millisecond}})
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
				if result.Seconds <= 0 || (result.P50 > 0) != (w.Rate > 0) {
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

	for name, c := range map[string]struct {
		system string
		spoil  func(*workload.Plan)
		want   string
	}{
		"balance":        {workload.Settle, func(p *workload.Plan) { p.Accounts[7].Balance++ }, "acct-00000007 has"},
		"peer's balance": {workload.Peer, func(p *workload.Plan) { p.Accounts[7].Balance++ }, "acct-00000007 has"},
		"retries":        {workload.Settle, func(p *workload.Plan) { p.Retried++ }, "should be 0 and 1"},
	} {
		t.Run("notices wrong "+name, func(t *testing.T) {
			plan := workloads[0].Plan()
			c.spoil(plan)
			if _, err := r.runPlan(t.Context(), c.system, workloads[0], plan); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}
