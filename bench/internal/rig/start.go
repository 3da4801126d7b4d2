package rig

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/settle/settle/bench/internal/peer"
	"github.com/settle/settle/bench/internal/workload"
	"github.com/settle/settle/internal/devstack"
)

const (
	logTail = 1500

	// backlogPoll suits the peer where only throughput counts: a quicker poll costs CPU.
	backlogPoll = 25 * time.Millisecond
)

// start starts the system, and returns a time no later than the first command taken.
func (r *run) start(ctx context.Context) (began time.Time, err error) {
	// No run pays for writing out what its set-up, or an earlier run, has left.
	if _, err := r.pool.Exec(ctx, "CHECKPOINT"); err != nil {
		return began, err
	}
	syscall.Sync()

	switch r.system {
	case workload.Settle, workload.Baseline:
		err = r.startSettle(ctx)
	case workload.Floor:
		_, err = r.spawnSelf(ctx, nil)
	default:
		return r.startPeer(ctx)
	}
	if err != nil {
		return began, err
	}
	return r.firstConsumer(ctx)
}

func (r *run) startSettle(ctx context.Context) error {
	env := append([]string{"SETTLE_ADMIN_ADDR=127.0.0.1:0"}, r.options.Env...)
	if r.options.Profiles != "" {
		env = append(env, "SETTLE_PPROF=true")
	}
	relay, err := r.spawn(ctx, "relay", r.program("outbox-relay"), env, "run")
	if err != nil {
		return err
	}
	if err := r.awaitReady(ctx, relay); err != nil {
		return err
	}
	r.consumerStarted = time.Now()
	for _, name := range []string{"consumer", "consumer-2"}[:r.workload.Replicas] {
		if _, err := r.spawn(ctx, name, r.program(r.workload.Program()), env, "run"); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) startPeer(ctx context.Context) (began time.Time, err error) {
	tuning := r.options.Peer
	if r.system == workload.PeerOrdered {
		tuning.Subscribers, tuning.Forwarders = 1, 1
	}
	if r.workload.Rate > 0 {
		tuning.Forwarders = 1 // one keeps up, and more would hold back each other's view of commits
	} else {
		tuning.Poll = backlogPoll
	}
	if _, err := r.js.CreatePushConsumer(ctx, r.namespace.CommandStream(), tuning.Consumer()); err != nil {
		return began, err
	}
	p, err := r.spawnSelf(ctx, &tuning)
	if err != nil {
		return began, err
	}
	if err := r.awaitReady(ctx, p); err != nil {
		return began, err
	}
	began = time.Now()
	_, err = r.js.ResumeConsumer(ctx, r.namespace.CommandStream(), peer.Durable)
	return began, err
}

// firstConsumer waits for a consumer of the command stream, and returns when the server made it.
func (r *run) firstConsumer(ctx context.Context) (first time.Time, err error) {
	stream, err := r.js.Stream(ctx, r.namespace.CommandStream())
	if err != nil {
		return first, err
	}
	err = r.await(ctx, startPoll, "a consumer", func() (uint64, bool, error) {
		consumers := stream.ListConsumers(ctx)
		for c := range consumers.Info() {
			if first.IsZero() || c.Created.Before(first) {
				first = c.Created
			}
		}
		return 0, !first.IsZero(), consumers.Err()
	})
	return first, err
}

// command inherits no variable, so every setting is at its default.
func (r *run) command(ctx context.Context, binary string, env []string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Dir = r.dir
	cmd.Env = append([]string{
		"DATABASE_URL=" + r.databaseURL, "NATS_URL=" + r.natsURL, "SETTLE_NAMESPACE=" + string(r.namespace), "BENCH_WORKLOAD=" + r.workload.Name,
	}, env...)
	return cmd
}

// operate runs an operator's command to its end.
func (r *run) operate(ctx context.Context, program string, args ...string) error {
	if out, err := r.command(ctx, r.program(program), r.options.Env, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w\n%s", program, strings.Join(args, " "), err, out)
	}
	return nil
}

func (r *run) spawn(ctx context.Context, name, binary string, env []string, args ...string) (*process, error) {
	port, err := devstack.FreePort(ctx)
	if err != nil {
		return nil, err
	}
	p := &process{name: name, addr: loopback(port), log: filepath.Join(r.dir, name+".log")}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := r.command(ctx, binary, slices.Concat(env, []string{"SETTLE_OPS_ADDR=" + p.addr}), args...)
	cmd.Stdout, cmd.Stderr = log, log
	p.child, err = devstack.StartProcess(cmd, syscall.SIGKILL)
	if err != nil {
		return nil, err
	}
	r.onExit(func() error { return p.child.Stop(os.Kill) })
	p.pid, r.processes = cmd.Process.Pid, append(r.processes, p)
	return p, nil
}

// spawnSelf runs the peer, or with no tuning the floor, as a process of its own.
func (r *run) spawnSelf(ctx context.Context, tuning *peer.Tuning) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	spec, err := json.Marshal(childSpec{Peer: tuning})
	if err != nil {
		return nil, err
	}
	return r.spawn(ctx, r.system, self, []string{childVariable + "=" + string(spec)})
}

func (r *run) awaitReady(ctx context.Context, p *process) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+p.addr+"/readyz", nil)
	if err != nil {
		return err
	}
	request.Close = true
	return r.await(ctx, startPoll, p.name+" to be ready", func() (uint64, bool, error) {
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return 0, false, nil //nolint:nilerr // It is not listening yet.
		}
		return 0, response.StatusCode == http.StatusOK, response.Body.Close()
	})
}

// logs returns the end of each program's log, to go with an error.
func (r *run) logs() string {
	var out strings.Builder
	for _, p := range r.processes {
		if text, _ := os.ReadFile(p.log); len(text) > 0 {
			fmt.Fprintf(&out, "\n--- the log of %s ends with:\n%s", p.name, text[max(0, len(text)-logTail):])
		}
	}
	return out.String()
}
