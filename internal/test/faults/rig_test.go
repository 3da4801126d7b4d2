//go:build unix

package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	namespace = wire.DefaultNamespace

	consumers, relays, nodes = 3, 2, 3

	pollInterval   = 50 * time.Millisecond
	requestTimeout = 3 * time.Second
)

var streams = []string{namespace.CommandStream(), namespace.EventStream(), namespace.DeadLetterStream()}

// A rig is the servers and the programs of one run, and direct connections to
// the servers.
type rig struct {
	dir         string
	app         string // the consumers' binary
	natsURL     string
	databaseURL string
	postgres    *devstack.Postgres // the primary
	standby     *devstack.Postgres // nil without -standby
	nodes       map[string]*devstack.NATS
	programs    map[string][]*program // by role
	probes      []check.Command       // each opens an account

	pool *pgxpool.Pool
	conn *nats.Conn
	js   jetstream.JetStream

	producer *producer
	release  string       // of the consumers, between rollouts
	losses   atomic.Int64 // how often NATS has lost data
	strays   atomic.Int64

	counts       []string // of partitions, which repartitions go round
	repartitions atomic.Int64

	mu      sync.Mutex
	samples []check.Sample
}

// serversUpset is when a fault of the servers or of the partitions last began or ended. Those stop all work,
// for longer the more there is stored, and several may follow each other.
var serversUpset atomic.Pointer[time.Time]

// waitedFor reports whether a wait has lasted for so long since it began, and since the servers were last upset.
func waitedFor(limit time.Duration, began time.Time) bool {
	upset := serversUpset.Load()
	return time.Since(began) > limit && (upset == nil || time.Since(*upset) > limit)
}

// await calls try until it succeeds, for as long as a test is patient. Faults
// overlap, so no error is final.
func await(ctx context.Context, what string, try func(context.Context) error) error {
	for began := time.Now(); ; {
		attempt, cancel := context.WithTimeout(ctx, requestTimeout)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		if waitedFor(testenv.Patience, began) {
			return fmt.Errorf("timed out waiting for %s: %w", what, err)
		}
		if err := sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// newRig returns once every program is at work.
func newRig(t *testing.T, work *workload, counts []string) *rig {
	t.Helper()
	dir, err := os.MkdirTemp("", "settle-faults-") //nolint:usetesting // the logs of a failed run must outlive it
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() || *keep {
			t.Logf("the logs and the data are in %s", dir)
			return
		}
		require.NoError(t, os.RemoveAll(dir))
	})
	r := &rig{dir: dir, counts: counts, release: firstRelease, nodes: map[string]*devstack.NATS{}, programs: map[string][]*program{}}
	r.startNATS(t)
	r.startPostgres(t)
	r.producer = newProducer(t, r.js, work.commands)

	// All start at once on empty servers, and race to set them up.
	r.app = r.build(t, "./app", "app")
	relay := r.build(t, "../../../cmd/outbox-relay", "outbox-relay")
	for range consumers {
		r.addProgram(t, lease.RoleConsumer, r.app, "--admin-addr=127.0.0.1:0")
	}
	for range relays {
		r.addProgram(t, lease.RoleRelay, relay)
	}
	for _, p := range r.allPrograms() {
		require.NoError(t, r.awaitMember(t.Context(), p))
	}
	require.NoError(t, r.awaitReplicas(t.Context()))
	return r
}

func (r *rig) build(t *testing.T, pkg, name string) (binary string) {
	t.Helper()
	binary = filepath.Join(r.dir, "bin", name)
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binary, pkg).CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", pkg, err, output)
	}
	return binary
}

func (r *rig) startPostgres(t *testing.T) {
	t.Helper()
	r.postgres = r.newPostgres(t, "postgres")
	if *withStandby {
		r.addStandby(t)
	}
	r.databaseURL = r.postgresURL(r.postgresAddrs())
	r.pool = must.Get(postgres.Open(t.Context(), r.databaseURL, "harness"))
	t.Cleanup(r.pool.Close)
}

func (r *rig) newPostgres(t *testing.T, name string) *devstack.Postgres {
	t.Helper()
	settings := map[string]string{"max_connections": "300", "shared_buffers": "512MB"}
	if *withStandby {
		settings["synchronous_standby_names"], settings["wal_keep_size"], settings["wal_retrieve_retry_interval"] = "*", "1GB", "200ms"
	}
	server, err := devstack.StartPostgres(t.Context(), devstack.PostgresOptions{Dir: filepath.Join(r.dir, name), Settings: settings})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Crash()) })
	return server
}

func (r *rig) startNATS(t *testing.T) {
	t.Helper()
	binary := os.Getenv(testenv.NATSServerVariable)
	if binary == "" {
		binary = r.build(t, "github.com/nats-io/nats-server/v2", "nats-server")
	}
	var routes, urls []string
	for range nodes {
		routes = append(routes, fmt.Sprintf("127.0.0.1:%d", must.Get(devstack.FreePort(t.Context()))))
	}
	for i, route := range routes {
		// A node that advertised itself would lead the programs past their proxies.
		name := fmt.Sprintf("nats-%d", i+1)
		config := fmt.Sprintf(`server_name: %s, cluster {name: faults, listen: %q, no_advertise: true, routes: ["nats://%s"]}`,
			name, route, strings.Join(routes, `", "nats://`))
		node, err := devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: filepath.Join(r.dir, name), Config: config, Binary: binary})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, node.Crash()) })
		r.nodes[name], urls = node, append(urls, node.URL())
	}
	r.natsURL = strings.Join(urls, ",")
	r.conn = must.Get(broker.Connect(r.natsURL, "harness", nats.Timeout(testenv.Patience)))
	t.Cleanup(r.conn.Close)
	r.js = must.Get(jetstream.New(r.conn))
}

func (r *rig) streamInfo(ctx context.Context, name string) (*jetstream.StreamInfo, error) {
	stream, err := r.js.Stream(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	info := stream.CachedInfo()
	if info.Cluster == nil || info.Cluster.Leader == "" {
		return nil, errors.New(name + " has no leader")
	}
	return info, nil
}

// awaitReplicas waits until each stream is up to date on every node, so that the
// cluster can again lose one.
func (r *rig) awaitReplicas(ctx context.Context) error {
	for _, name := range streams {
		err := await(ctx, "the replicas of "+name, func(ctx context.Context) error {
			info, err := r.streamInfo(ctx, name)
			if err != nil {
				return err
			}
			current := 1 // the leader
			for _, replica := range info.Cluster.Replicas {
				if replica.Current && !replica.Offline {
					current++
				}
			}
			if current < nodes {
				return fmt.Errorf("%d of %d are current", current, nodes)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
