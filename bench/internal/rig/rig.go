// Package rig runs one system on one workload against real servers, checks its
// answers, and measures it. It reads CPU time and memory from Linux's /proc.
package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/prometheus/procfs"

	"github.com/settle/settle/bench/internal/peer"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/postgres"
)

// Options configure a Rig.
type Options struct {
	Dir      string // where the servers' data goes; "" is the temporary directory
	Profiles string // if set, the directory for CPU profiles
	Baseline string // if set, the commit or the directory from which the baseline is built
	Peer     peer.Tuning
	Env      []string // further variables for Settle's programs
}

// A Rig holds the built programs, and the PostgreSQL server that all runs share.
type Rig struct {
	Baseline string // the commit or the directory that was built as the baseline

	options     Options
	bin, dir    string
	postgres    *devstack.Postgres
	postgresPID int
	pool        *pgxpool.Pool
	runs        int
}

// New builds the programs and starts PostgreSQL. The working directory must be
// in the benchmark's module.
func New(ctx context.Context, options Options) (_ *Rig, err error) {
	if runtime.GOOS != "linux" {
		return nil, errors.New("the benchmark needs Linux, to read each process's CPU time and memory")
	}
	r := &Rig{options: options}
	r.dir, err = os.MkdirTemp(options.Dir, "settle-bench-")
	if err != nil {
		return nil, err
	}
	if err := r.build(ctx); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	if err := r.startPostgres(ctx); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Rig) startPostgres(ctx context.Context) (err error) {
	if err := os.Chmod(r.dir, 0o711); err != nil { //nolint:gosec // Under root, the server runs as another user.
		return err
	}
	r.postgres, err = devstack.StartPostgres(ctx, devstack.PostgresOptions{Dir: filepath.Join(r.dir, "postgres")})
	if err != nil {
		return err
	}
	r.pool, err = postgres.Open(ctx, r.postgres.URL(), "bench")
	if err != nil {
		return err
	}
	var durable bool
	err = r.pool.QueryRow(ctx, `
		SELECT split_part(pg_read_file('postmaster.pid'), E'\n', 1)::integer,
		       current_setting('fsync') = 'on' AND current_setting('synchronous_commit') = 'on'`).Scan(&r.postgresPID, &durable)
	if err == nil && !durable {
		return errors.New("PostgreSQL must have fsync and synchronous_commit on")
	}
	return err
}

// Machine describes the hardware and the versions.
func (r *Rig) Machine(ctx context.Context) (string, error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	model := runtime.GOARCH
	if cpus, err := fs.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
		model = cpus[0].ModelName
	}
	memory, err := fs.Meminfo()
	if err != nil {
		return "", err
	}
	var version string
	err = r.pool.QueryRow(ctx, `SELECT split_part(current_setting('server_version'), ' ', 1)`).Scan(&version)
	return fmt.Sprintf("%d cores (%s) and %.0f GiB, shared by everything; %s, PostgreSQL %s, NATS %s",
		runtime.NumCPU(), model, float64(*memory.MemTotal)/(1<<20), runtime.Version(), version, server.VERSION), err
}

// Close stops PostgreSQL and removes its data.
func (r *Rig) Close() (err error) {
	if r.pool != nil {
		r.pool.Close()
	}
	if r.postgres != nil {
		err = r.postgres.Crash() // the data is not worth a checkpoint
	}
	return errors.Join(err, os.RemoveAll(r.dir))
}
