package settletest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/settle/settle/internal/devstack"
)

// servers are shared by the tests that run at one time, and stop with the last
// of them, so a package needs no TestMain.
type servers struct {
	mu         sync.Mutex
	users      int
	namespaces int
	dir        string
	postgres   *devstack.Postgres
	nats       *devstack.NATS
}

var shared servers

// join gives a test a namespace on the servers until the test ends.
func (s *servers) join(t testing.TB) (namespace, databaseURL, natsURL string) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		if err := s.start(t.Context()); err != nil {
			t.Fatalf("start the servers: %v", errors.Join(err, s.stop()))
		}
	}
	s.users++
	s.namespaces++
	t.Cleanup(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.users--
		if s.users > 0 {
			return
		}
		if err := s.stop(); err != nil {
			t.Errorf("stop the servers: %v", err)
		}
	})
	return fmt.Sprintf("test%d", s.namespaces), s.postgres.URL(), s.nats.URL()
}

func (s *servers) start(ctx context.Context) (err error) {
	s.dir, err = os.MkdirTemp("", "settletest-")
	if err != nil {
		return err
	}
	s.postgres, err = devstack.StartPostgres(ctx, devstack.PostgresOptions{
		Dir: filepath.Join(s.dir, "postgres"), NoSync: true, Settings: map[string]string{"max_connections": "1000"},
	})
	if err != nil {
		return err
	}
	s.nats, err = devstack.StartNATS(ctx, devstack.NATSOptions{Dir: filepath.Join(s.dir, "nats")})
	return err
}

func (s *servers) stop() (err error) {
	if s.nats != nil {
		err = s.nats.Crash()
	}
	if s.postgres != nil {
		err = errors.Join(err, s.postgres.Crash())
	}
	s.nats, s.postgres = nil, nil
	return errors.Join(err, os.RemoveAll(s.dir))
}
