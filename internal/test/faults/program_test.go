//go:build unix

package faults

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/test/testenv"
)

// A server is one of the two kinds that a program connects to.
type server string

const (
	database   server = "PostgreSQL"
	natsServer server = "NATS"
)

// A program is a consumer or a relay, through all of its restarts. Only the
// fault that has claimed it may start, signal or aim at it.
type program struct {
	name    string
	role    string
	command []string
	env     []string
	log     *os.File
	proxies map[server][]*testenv.Proxy

	release  string
	process  *devstack.Process
	pid      int
	logStart int64 // where its process began to write
}

func (r *rig) addProgram(t *testing.T, role, binary string, flags ...string) {
	t.Helper()
	p := &program{
		name: fmt.Sprintf("%s-%d", role, len(r.programs[role])+1), role: role, release: r.release,
		command: append([]string{binary, "run", "--ops-addr=127.0.0.1:0", "--partitions=" + r.counts[0]}, flags...),
		proxies: map[server][]*testenv.Proxy{},
	}
	var addrs, urls []string
	for _, addr := range r.postgresAddrs() {
		proxy := testenv.NewProxy(t, addr)
		p.proxies[database], addrs = append(p.proxies[database], proxy), append(addrs, proxy.Addr())
	}
	for _, node := range r.nodes {
		proxy := testenv.NewProxy(t, node.Addr())
		p.proxies[natsServer], urls = append(p.proxies[natsServer], proxy), append(urls, "nats://"+proxy.Addr())
	}
	p.env = []string{
		"DATABASE_URL=" + r.postgresURL(addrs),
		"NATS_URL=" + strings.Join(urls, ","),
	}
	var err error
	p.log, err = os.Create(filepath.Join(r.dir, p.name+".log"))
	require.NoError(t, err)
	require.NoError(t, p.start())
	t.Cleanup(func() {
		require.NoError(t, p.process.Stop(os.Kill))
		require.NoError(t, p.log.Close())
		require.NoError(t, p.checkLog())
	})
	r.programs[role] = append(r.programs[role], p)
}

func (r *rig) allPrograms() []*program {
	return slices.Concat(r.programs[lease.RoleConsumer], r.programs[lease.RoleRelay])
}

func (p *program) start() error {
	cmd := exec.Command(p.command[0], p.command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = filepath.Dir(p.log.Name()), p.log, p.log
	cmd.Env = append(slices.Clone(p.env), "RELEASE="+p.release)
	logStart, err := p.log.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	process, err := devstack.StartProcess(cmd, syscall.SIGKILL)
	if err != nil {
		return err
	}
	p.process, p.pid, p.logStart = process, cmd.Process.Pid, logStart
	return nil
}

// alive fails if the program has ended by itself, which no fault may make it do.
func (p *program) alive() error {
	if !p.process.Exited() {
		return nil
	}
	text, _ := os.ReadFile(p.log.Name())
	return fmt.Errorf("%s ended by itself (%w), and its log ends with:\n%s", p.name, p.process.Wait(), text[max(0, len(text)-2000):])
}

// awaitEnd waits until a signal has ended the program, which SIGTERM must do cleanly.
func (p *program) awaitEnd(sig syscall.Signal) error {
	select {
	case <-p.process.Done():
	case <-time.After(testenv.Patience):
		return errors.Join(fmt.Errorf("%s did not end", p.name), p.process.Stop(os.Kill))
	}
	if err := p.process.Wait(); err != nil && sig == syscall.SIGTERM {
		return fmt.Errorf("%s did not end cleanly: %w", p.name, err)
	}
	return nil
}

var opsAddr = regexp.MustCompile(`"ops_addr":"(127\.0\.0\.1:\d+)"`)

// awaitReady waits until the program's /readyz says that it is.
func (p *program) awaitReady(ctx context.Context) error {
	var addr [][]byte
	err := await(ctx, p.name+" to be ready", func(ctx context.Context) error {
		if p.process.Exited() {
			return nil
		}
		if addr == nil {
			text, err := io.ReadAll(io.NewSectionReader(p.log, p.logStart, 1<<20))
			addr = opsAddr.FindSubmatch(text)
			return cmp.Or(err, errors.New("it has only just started"))
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+string(addr[1])+"/readyz", nil)
		if err != nil {
			return err
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		reason, err := io.ReadAll(response.Body)
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", response.Status, reason)
		}
		return err
	})
	return cmp.Or(err, p.alive())
}

var crashReport = regexp.MustCompile(`(?m)^(panic: |fatal error: |WARNING: DATA RACE).*`)

func (p *program) checkLog() error {
	text, err := os.ReadFile(p.log.Name())
	if report := crashReport.Find(text); report != nil {
		return fmt.Errorf("%s logged %q", p.name, report)
	}
	return err
}

// isProcess holds for the live member m whose process id is $1.
const isProcess = `m.name LIKE '%:' || $1::integer AND m.expires_at > now()`

// awaitMember waits until the program has joined the others.
func (r *rig) awaitMember(ctx context.Context, p *program) error {
	err := await(ctx, p.name+" to join", func(ctx context.Context) error {
		if p.process.Exited() {
			return nil
		}
		return r.pool.QueryRow(ctx, `SELECT FROM settle.members m WHERE `+isProcess, p.pid).Scan()
	})
	if err != nil {
		return err
	}
	return p.alive()
}

const (
	// workBytes is more than heartbeats and polls put in one chunk.
	workBytes = 1500
	// aimTimeout is how long a fault waits for work to pass before it strikes anyway.
	aimTimeout = time.Second
)

// aim calls strike while a piece of work is on its way between the program and a
// server, and treats that chunk as the action says. It reports false if the
// program was idle, and strike came at no particular moment.
func (p *program) aim(link server, action testenv.Action, strike func()) (atWork bool) {
	var once sync.Once
	struck := make(chan struct{})
	for _, proxy := range p.proxies[link] {
		proxy.Intercept(func(_ testenv.Direction, chunk []byte) testenv.Action {
			isWork := len(chunk) > workBytes
			if link == natsServer {
				isWork = bytes.Contains(chunk, []byte("\r\nSettle-Command-Id: "))
			}
			result := testenv.Pass
			if isWork {
				once.Do(func() {
					strike()
					atWork, result = true, action
					close(struck)
				})
			}
			return result
		})
		defer proxy.Intercept(nil)
	}
	select {
	case <-struck:
	case <-time.After(aimTimeout):
	}
	once.Do(strike)
	return atWork
}
