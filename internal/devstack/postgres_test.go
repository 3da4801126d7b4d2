//go:build unix

package devstack

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one that says %q", err, part)
		}
	}
}

func startPostgres(t *testing.T, options PostgresOptions) *Postgres {
	t.Helper()
	p, err := StartPostgres(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Crash()) })
	return p
}

// query runs statements, and returns the first value of the last one.
func query(t *testing.T, p *Postgres, sql string) string {
	t.Helper()
	conn, err := pgconn.Connect(t.Context(), p.URL())
	require.NoError(t, err)
	defer conn.Close(t.Context())
	results, err := conn.Exec(t.Context(), sql).ReadAll()
	require.NoError(t, err)
	if rows := results[len(results)-1].Rows; len(rows) > 0 {
		return string(rows[0][0])
	}
	return ""
}

func occupy(t *testing.T, addr string) (port int) {
	t.Helper()
	listener, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().(*net.TCPAddr).Port
}

func TestPostgresIsPrivateAndDurableByDefault(t *testing.T) {
	t.Parallel()
	// Like a home directory, the parent is closed to the user that root runs the server as.
	parent := t.TempDir()
	require.NoError(t, os.Chmod(parent, 0o700))
	p := startPostgres(t, PostgresOptions{Dir: filepath.Join(parent, "it's a dir")})

	for setting, want := range map[string]string{
		"server_encoding": "UTF8", "fsync": "on", "listen_addresses": "127.0.0.1", "unix_socket_directories": "",
	} {
		if got := query(t, p, "SHOW "+setting); got != want {
			t.Errorf("%s = %q, want %q", setting, got, want)
		}
	}
	if info, err := os.Stat(parent); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the parent directory was changed: %v, %v", info.Mode(), err)
	}
	wrong, err := url.Parse(p.URL())
	require.NoError(t, err)
	wrong.User = url.UserPassword(postgresUser, "wrong")
	_, err = pgx.Connect(t.Context(), wrong.String())
	wantError(t, err, "28P01")
}

func TestPostgresKeepsItsDataWhateverTheLastRunLeft(t *testing.T) {
	t.Parallel()
	options := PostgresOptions{Dir: t.TempDir(), NoSync: true}
	require.NoError(t, os.MkdirAll(filepath.Join(options.Dir, newDataName, "of an interrupted initdb"), 0o700))
	p := startPostgres(t, options)
	query(t, p, "CREATE TABLE kept AS SELECT 'yes'; CREATE UNLOGGED TABLE volatile AS SELECT 1")
	const state = "SELECT (TABLE kept) || count(*) FROM volatile" // recovery empties an unlogged table

	require.NoError(t, p.Restart(t.Context()))
	if got := query(t, p, state); got != "yes1" {
		t.Errorf("after a restart: %q, want everything kept", got)
	}
	require.NoError(t, p.Crash())
	<-p.Done()
	require.NoError(t, p.Restart(t.Context()))
	if got := query(t, p, state); got != "yes0" {
		t.Errorf("after a crash: %q, want committed data kept by a recovery", got)
	}

	require.NoError(t, p.Stop())
	options.Port = occupy(t, p.Addr())
	wantError(t, p.Restart(t.Context()), p.Addr(), "the port is taken")
	again := startPostgres(t, options)
	if again.Addr() == p.Addr() || query(t, again, state) != "yes0" {
		t.Errorf("with %s taken, the server at %s lacks the data", p.Addr(), again.Addr())
	}

	// The pid in a stale file now belongs to a live process of the server's user.
	require.NoError(t, again.Stop())
	pidFile := filepath.Join(options.Dir, dataName, "postmaster.pid")
	stranger := startSleeper(t)
	require.NoError(t, os.WriteFile(pidFile, fmt.Appendf(nil, "%d\n/data\n1\n%d\n\n127.0.0.1\n\nready\n", stranger, again.port), 0o644))
	options.Port = again.port
	if last := startPostgres(t, options); last.URL() != again.URL() || query(t, last, state) != "yes0" {
		t.Errorf("after a stale pid file, the server at %s is not the one from %s", last.Addr(), again.Addr())
	}
}

func TestADirectoryHasOneServer(t *testing.T) {
	t.Parallel()
	options := PostgresOptions{Dir: t.TempDir(), NoSync: true}
	p := startPostgres(t, options)
	if _, err := StartPostgres(t.Context(), options); !errors.Is(err, ErrInUse) {
		t.Errorf("second start: %v, want ErrInUse", err)
	}
	// A server that was started by hand holds no lock, so only the pid file tells of it.
	dir, err := os.Open(options.Dir)
	require.NoError(t, err)
	defer dir.Close()
	if err := (dataDir{File: dir}).removeStalePID(t.Context()); !errors.Is(err, ErrInUse) {
		t.Errorf("removing a live pid file: %v, want ErrInUse", err)
	}
	if got := query(t, p, "SELECT 'unharmed'"); got != "unharmed" {
		t.Errorf("the first server answers %q", got)
	}
}

func TestPostgresSaysWhyItCannotStart(t *testing.T) {
	t.Parallel()
	_, err := StartPostgres(t.Context(), PostgresOptions{})
	wantError(t, err, "no directory")

	dir := t.TempDir()
	_, err = StartPostgres(t.Context(), PostgresOptions{Dir: dir, NoSync: true, Settings: map[string]string{"work_mem": "plenty"}})
	wantError(t, err, logName, `invalid value for parameter "work_mem"`)
	_, err = StartPostgres(t.Context(), PostgresOptions{Dir: dir, Port: 70000})
	wantError(t, err, "port 70000")

	require.NoError(t, os.Remove(filepath.Join(dir, passwordName)))
	_, err = StartPostgres(t.Context(), PostgresOptions{Dir: dir})
	wantError(t, err, "password is lost")
}
