package devstack

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Names inside PostgresOptions.Dir.
const (
	dataName     = "data"
	newDataName  = "data.new"
	passwordName = "password"
	logName      = "postgres.log"
)

// A dataDir is the locked directory of one PostgreSQL server. Every process
// started from it inherits the lock, so holding the lock proves that all the
// processes of an earlier run are gone.
type dataDir struct {
	*os.File
	account *account
}

func (d dataDir) path(names ...string) string {
	return filepath.Join(append([]string{d.Name()}, names...)...)
}

// childPath is path as the server's processes must spell it. Another account
// may be unable to walk down to the directory, through /root for one. On Linux it
// can enter by the descriptor that it inherits, so no permission has to change.
func (d dataDir) childPath(name string) string {
	if d.account != nil && runtime.GOOS == "linux" {
		return "/proc/self/fd/3/" + name
	}
	return d.path(name)
}

// start runs one of PostgreSQL's programs.
func (d dataDir) start(log serverLog, program string, args ...string) (*Process, error) {
	cmd := exec.Command(program, args...) //nolint:noctx // a Process is stopped by its owner
	cmd.Dir = "/"
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PG") }), "LC_ALL=C")
	cmd.Stdout, cmd.Stderr = log.File, log.File
	cmd.ExtraFiles = []*os.File{d.File}
	d.account.run(cmd)
	return StartProcess(cmd, syscall.SIGQUIT)
}

// major returns the version that made the data, or 0 if there is none.
func (d dataDir) major() (int, error) {
	text, err := os.ReadFile(d.path(dataName, "PG_VERSION"))
	if errors.Is(err, os.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	major, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 0, fmt.Errorf("%s holds %q, not a version", d.path(dataName, "PG_VERSION"), text)
	}
	return major, nil
}

// create makes the data under another name first, so that an interrupted run
// leaves nothing that could be taken for a database.
func (d dataDir) create(ctx context.Context, bin string, noSync bool) error {
	err := errors.Join(
		os.RemoveAll(d.path(newDataName)),
		os.WriteFile(d.path(passwordName), []byte(rand.Text()), 0o600),
		d.account.own(d.path(passwordName)),
		d.account.own(d.path()),
	)
	if err != nil {
		return err
	}
	log, err := openLog(d.path(logName))
	if err != nil {
		return err
	}
	defer log.Close()

	args := []string{
		"--pgdata", d.childPath(newDataName), "--pwfile", d.childPath(passwordName),
		"--username", postgresUser, "--auth", "scram-sha-256", "--encoding", "UTF8", "--locale", "C",
	}
	if noSync {
		args = append(args, "--no-sync")
	}
	initdb, err := d.start(log, filepath.Join(bin, "initdb"), args...)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return errors.Join(ctx.Err(), initdb.Stop(syscall.SIGTERM))
	case <-initdb.Done():
	}
	if err := initdb.Wait(); err != nil {
		return fmt.Errorf("initdb: %w: %w", err, log.failure())
	}
	return os.Rename(d.path(newDataName), d.path(dataName))
}

func (d dataDir) password() (string, error) {
	text, err := os.ReadFile(d.path(passwordName))
	if err != nil {
		return "", fmt.Errorf("the database's password is lost (delete %s to start afresh): %w", d.path(), err)
	}
	return strings.TrimSpace(string(text)), nil
}

// Lines of postmaster.pid, from 0.
const (
	pidLine    = 0
	portLine   = 3
	statusLine = 7
)

func (d dataDir) pidFile(line int) string {
	text, _ := os.ReadFile(d.path(dataName, "postmaster.pid")) // a missing file reads as empty
	if lines := strings.Split(string(text), "\n"); line < len(lines) {
		return strings.TrimSpace(lines[line])
	}
	return ""
}

// removeStalePID clears the pid file of a server that died, which PostgreSQL
// would respect if another process had since taken the number. A server started
// by hand holds no lock, and is recognised by its live process and open port.
func (d dataDir) removeStalePID(ctx context.Context) error {
	pid, _ := strconv.Atoi(d.pidFile(pidLine)) // 0 is no process
	if process, err := os.FindProcess(pid); pid > 0 && err == nil && !errors.Is(process.Signal(syscall.Signal(0)), os.ErrProcessDone) {
		if conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(host, d.pidFile(portLine))); err == nil {
			return errors.Join(fmt.Errorf("%s is %w, process %d", d.path(), ErrInUse, pid), conn.Close())
		}
	}
	return os.RemoveAll(d.path(dataName, "postmaster.pid"))
}
