//go:build unix

package devstack

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// parentVariable makes the test binary a program that starts a server in the
// given directory, prints its address, and waits to be killed.
const parentVariable = "DEVSTACK_TEST_PARENT"

func TestMain(m *testing.M) {
	dir := os.Getenv(parentVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	p, err := StartPostgres(context.Background(), PostgresOptions{Dir: dir, NoSync: true})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(p.Addr())
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// startSleeper returns the pid of a process of the user that PostgreSQL runs as.
func startSleeper(t *testing.T) int {
	t.Helper()
	cmd := exec.Command("sleep", "3600")
	cmd.Dir = "/"
	serverAccount().run(cmd)
	p, err := StartProcess(cmd, syscall.SIGKILL)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Stop(os.Kill)) })
	return cmd.Process.Pid
}

func TestNoProcessOutlivesAKilledParent(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	self, err := os.Executable()
	require.NoError(t, err)
	parent := exec.Command(self)
	parent.Env, parent.Stderr = append(os.Environ(), parentVariable+"="+dir), os.Stderr
	_, err = parent.StdinPipe()
	require.NoError(t, err)
	output, err := parent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	addr, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)

	// Every process of the server holds the directory's lock.
	lock, err := os.Open(dir)
	require.NoError(t, err)
	defer lock.Close()
	if free, err := tryLock(lock); free || err != nil {
		t.Fatalf("the running server does not hold the lock: %v", err)
	}
	require.NoError(t, parent.Process.Kill())
	wantError(t, parent.Wait(), "killed")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := poll(ctx, func() (bool, error) { return tryLock(lock) }); err != nil {
		t.Fatalf("a process of the server is left: %v", err)
	}
	if conn, err := net.Dial("tcp", strings.TrimSpace(addr)); err == nil {
		conn.Close()
		t.Errorf("something still listens on %s", addr)
	}
}

func TestProcessReportsHowItEnded(t *testing.T) {
	t.Parallel()
	p, err := StartProcess(exec.Command("/bin/sh", "-c", "exit 3"), syscall.SIGKILL)
	require.NoError(t, err)
	wantError(t, p.Wait(), "exit status 3")
	require.NoError(t, p.Stop(os.Kill))

	_, err = StartProcess(exec.Command("/no/such/program"), syscall.SIGKILL)
	wantError(t, err, "/no/such/program")
}
