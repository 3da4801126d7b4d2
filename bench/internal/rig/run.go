package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/bench/internal/report"
	"github.com/settle/settle/bench/internal/workload"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	// stallLimit is how long a run may go without progress.
	stallLimit = 90 * time.Second

	// Polling sets no time in a result: the times are the NATS server's.
	startPoll    = 5 * time.Millisecond
	progressPoll = 50 * time.Millisecond
)

// A run is one system on one workload, with a namespace and a NATS server of its own.
type run struct {
	*Rig
	system    string
	workload  workload.Workload
	plan      *workload.Plan
	namespace wire.Namespace
	schema    postgres.Schema
	dir       string

	databaseURL, natsURL string
	conn                 *nats.Conn
	js                   jetstream.JetStream
	processes            []*process
	consumerStarted      time.Time
	cleanups             []func() error
	result               report.Run
}

// Run measures one system on one workload. A wrong answer is an error.
func (r *Rig) Run(ctx context.Context, system string, w workload.Workload) (report.Run, error) {
	w = w.For(system)
	return r.runPlan(ctx, system, w, w.Plan())
}

func (r *Rig) runPlan(ctx context.Context, system string, w workload.Workload, plan *workload.Plan) (_ report.Run, err error) {
	r.runs++
	// As long as the default namespace, which is part of every subject.
	name := fmt.Sprintf("run%03d", r.runs)
	n := &run{
		Rig: r, system: system, workload: w, plan: plan,
		namespace: wire.Namespace(name), schema: postgres.Schema(name), dir: filepath.Join(r.dir, name), databaseURL: r.postgres.URL(),
		processes: []*process{{name: "postgres", pid: r.postgresPID, tree: true}},
		result:    report.Run{Workload: w.Name, System: system, Commands: w.Commands, Accounts: w.Accounts},
	}
	defer func() {
		for _, cleanup := range slices.Backward(n.cleanups) {
			err = errors.Join(err, cleanup())
		}
	}()
	measure := n.drain
	switch {
	case w.Name == workload.CatchUp:
		measure = n.catchUp
	case w.Name == workload.Swap:
		measure = n.swap
	case w.Rate > 0:
		measure = n.pace
	case w.Rest > 0:
		measure = n.rest
	}
	for _, step := range []func(context.Context) error{n.startNATS, n.provision, n.slowDatabase, measure, n.verify} {
		if err := step(ctx); err != nil {
			return report.Run{}, fmt.Errorf("%s on %s: %w%s", system, w.Name, err, n.logs())
		}
	}
	return n.result, nil
}

func (r *run) onExit(cleanup func() error) { r.cleanups = append(r.cleanups, cleanup) }

func (r *run) startNATS(ctx context.Context) error {
	r.onExit(func() error { return os.RemoveAll(r.dir) })
	port, err := devstack.FreePort(ctx)
	if err != nil {
		return err
	}
	p, pidFile := &process{name: "nats", addr: loopback(port)}, filepath.Join(r.dir, "nats.pid")
	config := fmt.Sprintf("pid_file: %q\n", pidFile)
	if r.options.Profiles != "" {
		config += fmt.Sprintf("prof_port: %d\n", port)
	}
	server, err := devstack.StartNATS(ctx, devstack.NATSOptions{Dir: r.dir, Binary: filepath.Join(r.bin, "nats-server"), Config: config})
	if err != nil {
		return err
	}
	r.onExit(server.Crash)
	pid, err := os.ReadFile(pidFile)
	if err != nil {
		return err
	}
	p.pid, err = strconv.Atoi(strings.TrimSpace(string(pid)))
	if err != nil {
		return err
	}
	r.processes, r.natsURL = append(r.processes, p), server.URL()
	r.conn, err = nats.Connect(r.natsURL)
	if err != nil {
		return err
	}
	r.onExit(func() error { r.conn.Close(); return nil })
	r.js, err = jetstream.New(r.conn, jetstream.WithDefaultTimeout(stallLimit))
	return err
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// drain times a backlog, from the first command taken to the last message stored.
func (r *run) drain(ctx context.Context) error {
	if err := r.fill(ctx); err != nil {
		return err
	}
	var walBefore string
	if err := r.pool.QueryRow(ctx, `SELECT pg_current_wal_lsn()::text`).Scan(&walBefore); err != nil {
		return err
	}
	began, err := r.start(ctx)
	if err != nil {
		return err
	}
	err = r.metered(ctx, func(sample func()) error {
		ended, err := r.awaitOutput(ctx, sample)
		if err == nil && r.plan.Reactions > 0 {
			ended, err = r.awaitReactions(ctx, sample)
		}
		r.result.Seconds = ended.Sub(began).Seconds()
		r.result.Rate = float64(r.workload.Commands) / r.result.Seconds
		return err
	})
	if err != nil {
		return err
	}
	var wal int
	err = r.pool.QueryRow(ctx, `SELECT (pg_current_wal_lsn() - $1::text::pg_lsn)::bigint`, walBefore).Scan(&wal)
	r.result.Notes = append(r.result.Notes, fmt.Sprintf("%d bytes of WAL for each command", wal/r.workload.Commands))
	return err
}

// rest measures a system that has done some work and has no more.
func (r *run) rest(ctx context.Context) error {
	if err := r.fill(ctx); err != nil {
		return err
	}
	if _, err := r.start(ctx); err != nil {
		return err
	}
	if _, err := r.awaitOutput(ctx, func() {}); err != nil {
		return err
	}
	if err := sleep(ctx, r.workload.Rest/5); err != nil {
		return err
	}
	r.result.Commands, r.result.Seconds = 0, r.workload.Rest.Seconds()
	return r.metered(ctx, func(func()) error { return sleep(ctx, r.workload.Rest) })
}

// awaitOutput waits for the plan's events and dead letters, and returns when the
// last of them was stored.
func (r *run) awaitOutput(ctx context.Context, sample func()) (last time.Time, err error) {
	for _, want := range r.outputs() {
		var state jetstream.StreamState
		err := r.await(ctx, progressPoll, fmt.Sprintf("%d messages in %s", want.messages, want.stream), func() (_ uint64, _ bool, err error) {
			sample()
			state, err = r.state(ctx, want.stream)
			return state.Msgs, state.Msgs >= want.messages, err
		})
		if err != nil {
			return last, err
		}
		if want.messages > 0 && state.LastTime.After(last) {
			last = state.LastTime
		}
	}
	return last, nil
}

type output struct {
	stream   string
	messages uint64
}

func (r *run) outputs() []output {
	return []output{{r.namespace.EventStream(), uint64(r.plan.Events)}, {r.namespace.DeadLetterStream(), uint64(r.plan.DeadLetters)}}
}

func (r *run) state(ctx context.Context, name string) (jetstream.StreamState, error) {
	stream, err := r.js.Stream(ctx, name)
	if err != nil {
		return jetstream.StreamState{}, err
	}
	return stream.CachedInfo().State, nil
}

// await polls until done. It gives up if a program ends, or the count stands still for too long.
func (r *run) await(ctx context.Context, every time.Duration, what string, poll func() (count uint64, done bool, err error)) error {
	var last uint64
	for moved := time.Now(); ; {
		count, done, err := poll()
		if done || err != nil {
			return err
		}
		if count != last {
			last, moved = count, time.Now()
		}
		if time.Since(moved) > stallLimit {
			return fmt.Errorf("stuck at %d for %s, waiting for %s", count, stallLimit, what)
		}
		for _, p := range r.processes {
			if p.child != nil && p.child.Exited() {
				return errors.Join(fmt.Errorf("%s ended by itself", p.name), p.child.Wait())
			}
		}
		if err := sleep(ctx, every); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	wait.Sleep(ctx, d, nil)
	return ctx.Err()
}
