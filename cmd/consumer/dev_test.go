package main

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/settle/settle/internal/test/testenv"
)

// A desk is a working directory, with a list of running devs that no other test sees.
type desk struct {
	t    *testing.T
	dir  string
	vars []string
}

func newDesk(t *testing.T, vars ...string) desk {
	dir := t.TempDir()
	if err := os.Chmod(filepath.Dir(dir), 0o755); err != nil {
		t.Fatal(err)
	}
	return desk{t, dir, slices.Concat(os.Environ(), []string{
		"XDG_CACHE_HOME=" + dir, "SETTLE_PARTITIONS=2", "SETTLE_OPS_ADDR=127.0.0.1:0", "SETTLE_ADMIN_ADDR=127.0.0.1:0",
		"SETTLE_DEV_POSTGRES_PORT=0", "SETTLE_DEV_NATS_PORT=0",
	}, vars)}
}

func (d desk) start(args ...string) *process {
	return start(d.t, d.dir, d.vars, append([]string{"consumer"}, args...)...)
}

func (d desk) expect(succeeds bool, want string, args ...string) {
	d.t.Helper()
	p := d.start(args...)
	testenv.Receive(d.t, "the end", p.Done())
	if err := p.Wait(); (err == nil) != succeeds || !strings.Contains(p.output(), want) {
		d.t.Fatalf("%v: %v, and want %q in its output", args, err, want)
	}
}

func (d desk) postgresRuns() func() bool {
	files, _ := filepath.Glob(filepath.Join(d.dir, ".settle", "postgres", "*", "postmaster.pid"))
	if len(files) != 1 {
		d.t.Fatalf("PostgreSQL's process id is in %v", files)
	}
	text, _ := os.ReadFile(files[0])
	pid, err := strconv.Atoi(strings.Fields(string(text))[0])
	if err != nil {
		d.t.Fatal(err)
	}
	return func() bool {
		// An orphan stays listed until somebody reaps it, so its file counts too.
		_, err := os.Stat(files[0])
		server, _ := os.FindProcess(pid)
		return err == nil && server.Signal(syscall.Signal(0)) == nil
	}
}

func TestDevKeepsItsDataAndLeavesNoProcess(t *testing.T) {
	t.Parallel()
	taken, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = taken.Close() })
	_, port, _ := net.SplitHostPort(taken.Addr().String())
	d := newDesk(t)

	dev := d.start("dev", "--postgres-port", port, "--nats-port", port)
	dev.await("DATABASE_URL=postgres")
	runs := d.postgresRuns()
	try := regexp.MustCompile(`consumer (send \S+ \S+ \S+) '(.*)'`).FindStringSubmatch(dev.output())
	if try == nil || !strings.Contains(dev.output(), "NATS_URL=nats://") {
		t.Fatal("dev printed no NATS_URL, or no command to try")
	}
	d.expect(true, "applied", append(strings.Fields(try[1]), try[2])...)
	d.expect(false, "another dev", "dev")
	elsewhere := desk{t, t.TempDir(), d.vars}
	elsewhere.expect(true, "opened", "events", "account", "demo")
	dev.drain()
	if runs() {
		t.Error("PostgreSQL outlived SIGTERM")
	}

	dev = d.start("dev")
	dev.await("DATABASE_URL=postgres")
	d.expect(true, "version 2", "send", "account", "deposit", "demo", `{"amount":1}`)
	runs = d.postgresRuns()
	dev.Signal(syscall.SIGKILL)
	testenv.Eventually(t, "PostgreSQL to follow", func() bool { return !runs() && dev.Exited() })
	d.expect(false, "no dev is running", "events", "account", "demo")
}

func TestDevUsesTheServersThatAreSet(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	d := newDesk(t)
	dev := d.start("dev", "--database-url", env.DatabaseURL, "--nats-url", env.NATSURL, "--namespace", string(env.Namespace))
	dev.await("NATS_URL=" + env.NATSURL)
	d.expect(true, "applied", "send", "account", "open", "a", `{"owner":"A"}`)
	d.expect(true, `CREATE TABLE "settle".events`, "migrate", "--print") // and not the namespace of the dev
	d.expect(false, "other servers", "send", "account", "close", "a", "--database-url", env.DatabaseURL+"&application_name=other")
	if _, err := os.Stat(filepath.Join(d.dir, ".settle", "postgres")); err == nil {
		t.Error("dev started a PostgreSQL of its own")
	}
	dev.drain()
}

func TestSIGTERMWhileWaitingForAServerIsNoFailure(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	proxy, url := env.ProxyDatabase(t)
	proxy.Refuse()
	p := newDesk(t, "DATABASE_URL="+url, "NATS_URL="+env.NATSURL, "SETTLE_NAMESPACE="+string(env.Namespace)).start()
	p.await("cannot reach PostgreSQL")
	p.drain()
}

func TestASecondSignalExitsAtOnce(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	proxy, url := env.ProxyDatabase(t)
	d := newDesk(t, "DATABASE_URL="+url, "NATS_URL="+env.NATSURL, "SETTLE_NAMESPACE="+string(env.Namespace))
	p := start(t, d.dir, d.vars, "outbox-relay", "--partitions=4")
	p.await(`"msg":"ready"`)
	proxy.Stall() // so that the drain cannot finish
	testenv.Eventually(t, "the end", func() bool {
		p.Signal(syscall.SIGTERM)
		return p.Exited()
	})
	if p.Wait() == nil || !strings.Contains(p.output(), "second signal") {
		t.Errorf("it ended with %v", p.Wait())
	}
}
