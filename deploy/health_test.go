//go:build deploy

package deploy

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// A disk is a small file system that only this test knows of.
type disk struct{ dir string }

// newDisk mounts a tmpfs in the user and mount namespaces of a child, which needs no
// privilege and leaves nothing behind. Other processes reach it through that child's root.
func newDisk(t *testing.T, size string) disk {
	t.Helper()
	dir := t.TempDir()
	cmd := exec.Command("sh", "-c", `mount -t tmpfs -o size="$1" tmpfs "$2" && echo mounted && exec sleep infinity`, "sh", size, dir)
	ids := func(own int) []syscall.SysProcIDMap {
		if os.Geteuid() == 0 {
			return []syscall.SysProcIDMap{{Size: 1 << 16}} // PostgreSQL runs as another user
		}
		return []syscall.SysProcIDMap{{HostID: own, Size: 1}}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS, UidMappings: ids(os.Geteuid()), GidMappings: ids(os.Getegid())}
	holder := start(t, cmd)
	holder.await(t, "a tmpfs, which needs a machine that allows user namespaces", func() bool { return strings.Contains(holder.log(), "mounted\n") })
	return disk{fmt.Sprintf("/proc/%d/root%s", cmd.Process.Pid, dir)}
}

func (d disk) fill(t *testing.T) {
	t.Helper()
	filler := must.Get(os.OpenFile(filepath.Join(d.dir, "filler"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600))
	defer filler.Close()
	var err error
	for block := make([]byte, 1<<20); err == nil; {
		_, err = filler.Write(block)
	}
	require.ErrorIs(t, err, syscall.ENOSPC)
}

func (d disk) free() { must.Get(0, os.Remove(filepath.Join(d.dir, "filler"))) }

// A replica is a consumer or a relay that runs with no chart.
type replica struct {
	*process
	ops string
}

func (s *site) command(databaseURL, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(bin, program), args...)
	cmd.Dir, cmd.Env = s.t.TempDir(), []string{"DATABASE_URL=" + databaseURL, "NATS_URL=" + s.nats.URL(), "SETTLE_ADMIN_ADDR=off"}
	return cmd
}

func (s *site) launch(databaseURL, program string) replica {
	s.t.Helper()
	ops := fmt.Sprint("127.0.0.1:", freePort())
	return replica{start(s.t, s.command(databaseURL, program, "run", "--ops-addr="+ops)), ops}
}

func (s *site) serve(program string) replica {
	s.t.Helper()
	r := s.launch(s.postgres.URL(), program)
	r.awaitReadyz(s.t, `^200`)
	return r
}

// awaitText fails with the last text, unless one comes that matches the pattern.
func awaitText(t *testing.T, what, pattern string, read func() string) {
	t.Helper()
	var last string
	defer func() {
		if t.Failed() {
			t.Logf("%s said:\n%s", what, last)
		}
	}()
	testenv.Eventually(t, what+" to match "+pattern, func() bool {
		last = read()
		return regexp.MustCompile("(?s)" + pattern).MatchString(last)
	})
}

func (r replica) awaitReadyz(t *testing.T, pattern string) {
	t.Helper()
	awaitText(t, "/readyz", pattern, func() string {
		status, body := get("http://" + r.ops + "/readyz")
		return fmt.Sprint(status, " ", body)
	})
}

// awaitTool waits until a subcommand exits with the status, and prints what matches the pattern.
func (s *site) awaitTool(subcommand string, status int, pattern string) {
	s.t.Helper()
	awaitText(s.t, subcommand, fmt.Sprintf(`^exit %d\n.*%s`, status, pattern), func() string {
		cmd := s.command(s.postgres.URL(), "consumer", subcommand)
		output, _ := cmd.CombinedOutput() // the status tells of any failure
		return fmt.Sprintf("exit %d\n%s", cmd.ProcessState.ExitCode(), output)
	})
}

// awaitAgreement waits until status and doctor both fail, and give the cause.
func (s *site) awaitAgreement(cause string) {
	s.t.Helper()
	s.awaitTool("status", 1, cause)
	s.awaitTool("doctor", 1, `problem [^\n]*`+cause)
}

// awaitRecovery waits until nothing complains, and checks that nothing was lost.
func (s *site) awaitRecovery(replicas ...replica) {
	s.t.Helper()
	for _, r := range replicas {
		r.awaitReadyz(s.t, `^200 ok\n$`)
	}
	s.awaitTool("status", 0, `Namespace`)
	s.awaitTool("doctor", 0, `Problems: 0`)
	s.verify()
}

func (s *site) sendRounds(n int) {
	for i := range n * accounts {
		must.Get(0, s.load.send(s.t.Context(), i%accounts))
	}
}

func TestAFullDiskUnderPostgreSQLIsNamedEverywhere(t *testing.T) {
	t.Parallel()
	small := newDisk(t, "160m")
	s := newSiteIn(t, filepath.Join(small.dir, "postgres"), t.TempDir(), nil, "")
	consumer, relay := s.serve("consumer"), s.serve("outbox-relay")
	s.sendRounds(3)
	s.awaitRecovery(consumer, relay)

	must.Get(s.pool.Exec(t.Context(), `SELECT pg_switch_wal(); CREATE TABLE scratch ()`)) // so that the tables run out of room before the log does
	small.fill(t)
	const full = `PostgreSQL's disk is full`
	s.awaitAgreement(full) // before any command has met it
	s.sendRounds(30)
	consumer.awaitReadyz(t, `^503 [^\n]*`+full)
	relay.awaitReadyz(t, full)
	s.awaitTool("status", 1, `consumer \S+ cannot work: [^\n]*`+full)
	small.free()
	s.awaitRecovery(consumer, relay)

	// With no room for its log, the server stops.
	small.fill(t)
	testenv.Eventually(t, "PostgreSQL to run out of room for its log", func() bool {
		_, err := s.pool.Exec(t.Context(), `SELECT pg_logical_emit_message(true, 'filler', repeat('x', 8000000))`)
		return err != nil
	})
	s.sendRounds(10)
	consumer.awaitReadyz(t, `^503 [^\n]*PostgreSQL`)
	relay.awaitReadyz(t, `^503 [^\n]*PostgreSQL`)
	s.awaitAgreement(`PostgreSQL`)
	small.free()
	must.Get(0, s.postgres.Restart(t.Context()))
	s.pool.Reset()
	s.awaitRecovery(consumer, relay)
}

func TestAFullDiskUnderNATSIsNamedEverywhere(t *testing.T) {
	t.Parallel()
	small := newDisk(t, "32m")
	s := newSiteIn(t, t.TempDir(), filepath.Join(small.dir, "nats"), nil, "")
	consumer := s.serve("consumer")
	s.sendRounds(1)
	relay := s.serve("outbox-relay")
	s.awaitRecovery(consumer, relay)
	mend := func() {
		small.free()
		must.Get(0, s.nats.Restart(t.Context()))
		s.awaitRecovery(consumer, relay)
	}
	agree := func(stream string) {
		full := `NATS cannot write stream ` + stream + ` to its disk: no space left on device`
		consumer.awaitReadyz(t, `^503 `+full)
		relay.awaitReadyz(t, `^503 `+full)
		s.awaitAgreement(full)
	}

	// The disk fills in the middle of a batch of events.
	must.Get(0, relay.Stop(syscall.SIGTERM))
	s.sendRounds(10)
	testenv.Eventually(t, "the commands to be decided", func() bool { return s.stored("SETTLE_COMMANDS") == 0 })
	small.fill(t)
	relay = s.launch(s.postgres.URL(), "outbox-relay")
	agree("SETTLE_EVENTS")
	awaitText(t, "the relay's log", `relay is waiting[^\n]*NATS did not answer in time`, relay.log)
	require.NotContains(t, relay.log(), "wrong last sequence")
	mend()

	// Only a producer meets it, and gets no answer.
	small.fill(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := s.js.Publish(ctx, "settle.cmd.account.open.large", bytes.Repeat([]byte(" "), 64<<10))
	require.Error(t, err)
	agree("SETTLE_COMMANDS")
	mend()
}

func TestWhatHoldsTheServiceUpIsNamedEverywhere(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, `accounts {A: {jetstream: {max_file: 4MB}, users: [{user: a, password: a}]}}, no_auth_user: a`)

	// A missing relay or consumer must not stall the other's rollout.
	relay := s.serve("outbox-relay")
	relay.awaitReadyz(t, `^200 ok\noutage: no consumer is running`)
	s.awaitTool("status", 0, `outage: no consumer is running`)
	s.awaitTool("doctor", 1, `problem [^\n]*no consumer is running`)
	consumer := s.serve("consumer")
	must.Get(0, relay.Stop(syscall.SIGTERM))
	consumer.awaitReadyz(t, `^200 ok\noutage: no relay is running`)
	s.awaitTool("status", 0, `outage: no relay is running`)
	s.awaitTool("doctor", 1, `problem [^\n]*no relay is running`)
	relay = s.serve("outbox-relay")
	s.sendRounds(1)
	s.awaitRecovery(consumer, relay)

	events := must.Get(s.js.Stream(t.Context(), "SETTLE_EVENTS")).CachedInfo().Config
	limited := events
	limited.Discard, limited.MaxMsgs = jetstream.DiscardNew, accounts+5
	must.Get(s.js.UpdateStream(t.Context(), limited))
	s.sendRounds(1)
	const streamFull = `NATS refuses new messages, since stream SETTLE_EVENTS is full`
	relay.awaitReadyz(t, `^503 .*`+streamFull)
	consumer.awaitReadyz(t, `^200 .*`+streamFull)
	s.awaitAgreement(streamFull)
	must.Get(s.js.UpdateStream(t.Context(), events))
	s.awaitRecovery(consumer, relay)

	must.Get(s.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "NEIGHBOUR"}))
	for size := 512 << 10; size >= 16; {
		if _, err := s.js.Publish(t.Context(), "NEIGHBOUR", make([]byte, size)); err != nil {
			size /= 2
		}
	}
	const accountFull = `NATS refuses new messages, since the account is full`
	consumer.awaitReadyz(t, accountFull)
	relay.awaitReadyz(t, accountFull)
	s.awaitAgreement(accountFull)
	must.Get(0, s.js.DeleteStream(t.Context(), "NEIGHBOUR"))
	s.awaitRecovery(consumer, relay)

	configure := func(setting string) {
		must.Get(s.pool.Exec(t.Context(), `ALTER SYSTEM `+setting))
		must.Get(s.pool.Exec(t.Context(), `SELECT pg_reload_conf()`))
	}
	for _, c := range []struct{ harm, cause string }{
		{`default_transaction_read_only = on`, `PostgreSQL is read-only`},
		{`synchronous_standby_names = 'absent'`, `PostgreSQL's commits wait for a synchronous standby`},
	} {
		configure(`SET ` + c.harm)
		s.sendRounds(1)
		consumer.awaitReadyz(t, `^503 .*`+c.cause)
		relay.awaitReadyz(t, c.cause)
		s.awaitAgreement(c.cause)
		configure(`RESET ALL`)
		s.awaitRecovery(consumer, relay)
	}
}

func TestToolsThatOnlyReadWorkOnAStandbyAndTheServiceWaitsForAPrimary(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	consumer, relay := s.serve("consumer"), s.serve("outbox-relay")
	s.sendRounds(2)
	s.awaitRecovery(consumer, relay)
	standby := must.Get(devstack.StartPostgres(t.Context(), devstack.PostgresOptions{Dir: t.TempDir()}))
	t.Cleanup(func() { must.Get(0, standby.Crash()) })
	must.Get(0, standby.Follow(t.Context(), s.postgres))

	for _, command := range []string{"replay", "check", "status", "events account a1", "dlq list", "projections"} {
		output, err := s.command(standby.URL(), "consumer", strings.Fields(command)...).CombinedOutput()
		require.NoError(t, err, "%s: %s", command, output)
	}
	output, err := s.command(standby.URL(), "consumer", "pause").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "PostgreSQL is read-only")
	both := strings.Replace(standby.URL(), standby.Addr(), standby.Addr()+","+s.postgres.Addr(), 1)
	output, err = s.command(both, "consumer", "pause").CombinedOutput()
	require.NoError(t, err, "%s", output)

	s.launch(standby.URL(), "consumer").awaitReadyz(t, `^503 waiting for PostgreSQL[^\n]*is read-only`)
}
