package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/devstack"
)

// NATSServerVariable names the environment variable that gives a nats-server
// program to test against, in place of the embedded server.
const NATSServerVariable = "SETTLE_TEST_NATS_SERVER"

// Servers is a PostgreSQL and a NATS server.
type Servers struct {
	Postgres *devstack.Postgres
	NATS     *devstack.NATS

	dir string
}

func startServers(ctx context.Context, natsConfig string) (*Servers, error) {
	dir, err := os.MkdirTemp("", "settle-test-")
	if err != nil {
		return nil, err
	}
	s := &Servers{dir: dir}
	s.Postgres, err = devstack.StartPostgres(ctx, devstack.PostgresOptions{
		Dir: filepath.Join(dir, "postgres"), NoSync: true, Settings: map[string]string{"max_connections": "1000"},
	})
	if err == nil {
		s.NATS, err = devstack.StartNATS(ctx, devstack.NATSOptions{
			Dir: filepath.Join(dir, "nats"), Config: natsConfig, Binary: os.Getenv(NATSServerVariable),
		})
	}
	if err == nil {
		err = s.askFirst(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.discard())
	}
	return s, nil
}

// askFirst makes the first JetStream request, alone. NATS sets up its route for
// replies during that one, and drops the reply to any that overtakes it. The
// programs ask again after a time-out, and tests do not.
func (s *Servers) askFirst(ctx context.Context) error {
	conn, err := nats.Connect(s.NATS.URL(), nats.Timeout(Patience))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.RequestWithContext(ctx, "$JS.API.INFO", nil)
	return err
}

func (s *Servers) discard() (err error) {
	if s.NATS != nil {
		err = s.NATS.Crash()
	}
	if s.Postgres != nil {
		err = errors.Join(err, s.Postgres.Crash())
	}
	return errors.Join(err, os.RemoveAll(s.dir))
}

// shared holds the servers of the test binary.
var shared struct {
	sync.Mutex
	managed bool // by a Suite, which will stop them
	servers *Servers
	err     error
}

func sharedServers(ctx context.Context) (*Servers, error) {
	shared.Lock()
	defer shared.Unlock()
	if !shared.managed {
		return nil, errors.New("this package needs: func TestMain(m *testing.M) { testenv.Main(m) }")
	}
	if shared.servers == nil && shared.err == nil {
		shared.servers, shared.err = startServers(ctx, "")
	}
	return shared.servers, shared.err
}

// Main runs a package's tests, stops the servers that they shared, and exits.
func Main(m *testing.M) { os.Exit(Suite{m}.Run()) }

// A Suite is [Main] for a TestMain that hands its tests to another library, as
// in testscript.Main(testenv.Suite{M: m}, commands).
type Suite struct{ M *testing.M }

// Run runs the tests and returns their exit status. It first removes the
// variables that could lead a test, or a program that it starts, to somebody's
// real servers.
func (s Suite) Run() int {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if name == "DATABASE_URL" || name == "NATS_URL" || strings.HasPrefix(name, "PG") {
			_ = os.Unsetenv(name) // cannot fail for a name that is set
		}
	}
	// Under the race detector, each program that a test runs would linger for a second.
	_ = os.Setenv("GORACE", os.Getenv("GORACE")+" atexit_sleep_ms=0")
	shared.Lock()
	shared.managed = true
	shared.Unlock()

	status := s.M.Run()

	shared.Lock()
	defer shared.Unlock()
	if shared.servers != nil {
		if err := shared.servers.discard(); err != nil {
			fmt.Fprintln(os.Stderr, "testenv:", err)
			return 1
		}
	}
	return status
}
