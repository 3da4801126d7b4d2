package main

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) {
	testscript.Main(testenv.Suite{M: m}, map[string]func(){
		"consumer":     main,
		"outbox-relay": func() { os.Exit(program.Relay()) },
	})
}

// TestScripts gives each script a bare namespace on real servers, and these commands:
//
//	serve PROGRAM ARGS...   start it and wait until it is ready; at the end it must drain and exit 0
//	publish SUBJECT BODY    publish under the namespace, with no headers
//	stream KIND COUNT       wait until the stream has COUNT messages, and print them
//	status N PROGRAM ...    exec, and require the exit status N
//	until CONDITION         wait until "SELECT CONDITION" gives true
func TestScripts(t *testing.T) {
	t.Parallel()
	testscript.Run(t, testscript.Params{
		Dir: "testdata", RequireExplicitExec: true,
		Setup: func(e *testscript.Env) error {
			t := e.T().(testing.TB)
			env := testenv.New(t, testenv.Bare())
			e.Vars = append(e.Vars, "DATABASE_URL="+env.DatabaseURL, "NATS_URL="+env.NATSURL, "SETTLE_NAMESPACE="+string(env.Namespace),
				"SETTLE_PARTITIONS=4", "SETTLE_OPS_ADDR=127.0.0.1:0", "SETTLE_ADMIN_ADDR=127.0.0.1:0")
			e.Values["script"] = &script{t, env, e.Vars}
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"serve": do((*script).serve), "publish": do((*script).publish), "stream": do((*script).stream), "status": do((*script).status),
			"sql": do((*script).sql), "until": do((*script).until),
		},
	})
}

type script struct {
	t    testing.TB
	env  *testenv.Env
	vars []string
}

func do(command func(*script, *testscript.TestScript, []string)) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, _ bool, args []string) {
		command(ts.Value("script").(*script), ts, args)
	}
}

func (s *script) serve(ts *testscript.TestScript, args []string) {
	p := start(s.t, ts.MkAbs("."), s.vars, args...)
	p.await(`"msg":"ready"`)
	_, addr, _ := strings.Cut(p.output(), `"ops_addr":"`)
	addr, _, _ = strings.Cut(addr, `"`)
	ts.Setenv("SERVED_OPS_ADDR", addr)
	ts.Defer(p.drain)
}

// sql runs a statement that is written for the namespace "settle".
func (s *script) sql(_ *testscript.TestScript, args []string) {
	s.env.Exec(strings.ReplaceAll(args[0], "settle_read.", s.env.Schema.Name()+"_read."))
}

func (s *script) until(_ *testscript.TestScript, args []string) {
	testenv.Eventually(s.t, args[0], func() bool {
		return testenv.Query[bool](s.env, "SELECT (SELECT "+args[0]+") IS TRUE")[0]
	})
}

func (s *script) publish(ts *testscript.TestScript, args []string) {
	_, err := s.env.JS.Publish(s.t.Context(), string(s.env.Namespace)+"."+args[0], []byte(args[1]))
	ts.Check(err)
}

func (s *script) stream(ts *testscript.TestScript, args []string) {
	stream, err := s.env.JS.Stream(s.t.Context(), strings.ToUpper(string(s.env.Namespace))+"_"+args[0])
	ts.Check(err)
	count, err := strconv.ParseUint(args[1], 10, 64)
	ts.Check(err)
	var info *jetstream.StreamInfo
	testenv.Eventually(s.t, args[1]+" messages in "+args[0], func() bool {
		info, err = stream.Info(s.t.Context())
		return err == nil && info.State.Msgs == count
	})
	for seq := max(info.State.FirstSeq, 1); seq <= info.State.LastSeq; seq++ {
		if msg, err := stream.GetMsg(s.t.Context(), seq); err == nil {
			line := fmt.Sprintf("%s %s", msg.Subject, msg.Data)
			for _, name := range slices.Sorted(maps.Keys(msg.Header)) {
				line += " " + name + "=" + msg.Header.Get(name)
			}
			_, _ = fmt.Fprintln(ts.Stdout(), line)
		}
	}
}

func (s *script) status(ts *testscript.TestScript, args []string) {
	if err := ts.Exec(args[1], args[2:]...); err == nil || err.Error() != "exit status "+args[0] {
		ts.Fatalf("got %v, want exit status %s", err, args[0])
	}
}

// A process is a program that runs beside a test, and ends with it at the latest.
type process struct {
	*devstack.Process
	t    testing.TB
	mu   sync.Mutex
	text strings.Builder
}

func start(t testing.TB, dir string, vars []string, args ...string) *process {
	t.Helper()
	p := &process{t: t}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, vars, p, p
	var err error
	p.Process, err = devstack.StartProcess(cmd, syscall.SIGKILL)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = p.Stop(syscall.SIGTERM)
		if t.Failed() {
			t.Logf("%v:\n%s", args, p.output())
		}
	})
	return p
}

func (p *process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.Write(text)
}

func (p *process) output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.String()
}

func (p *process) await(text string) {
	p.t.Helper()
	testenv.Eventually(p.t, text, func() bool { return p.Exited() || strings.Contains(p.output(), text) })
	if !strings.Contains(p.output(), text) {
		p.t.Fatalf("it ended before it said %s", text)
	}
}

func (p *process) drain() {
	p.Signal(syscall.SIGTERM)
	testenv.Receive(p.t, "the drain", p.Done())
	if err := p.Wait(); err != nil {
		p.t.Errorf("after SIGTERM: %v", err)
	}
}
