package rollout

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) {
	testscript.Main(testenv.Suite{M: m}, map[string]func(){"outbox-relay": func() { os.Exit(program.Relay()) }})
}

// TestScripts gives each script a bare namespace, the programs consumer and corrected, and these commands:
//
//	release NAME          later commands run that release
//	start LOG PROGRAM...  run a program in the background, with its output in the file LOG
//	await LOG TEXT        wait until that output has the text
//	halt LOG STATUS       end the program, and require its exit status
//	deploy NAME [PROGRAM] halt the consumer if one runs, then migrate and start the release
//	grant                 run deploy/grants-check.sql
//	sql STATEMENT         run it
//	until CONDITION       wait until the SQL condition holds
//
// READ_ONLY_URL is the database for a role of its own, which has no rights before grant.
func TestScripts(t *testing.T) {
	bin := t.TempDir()
	for name, worth := range map[string]string{"consumer": "1", "corrected": "2"} {
		out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w -X main.tickWorth="+worth, "-o", filepath.Join(bin, name), "./testdata/bank").CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	commands := map[string]func(*testscript.TestScript, bool, []string){}
	for name, command := range map[string]func(*site, []string){
		"release": (*site).release, "start": (*site).start, "await": (*site).await, "halt": (*site).halt,
		"deploy": (*site).deploy, "grant": (*site).grant, "sql": (*site).sql, "until": (*site).until,
	} {
		commands[name] = func(ts *testscript.TestScript, _ bool, args []string) {
			s := ts.Value("site").(*site)
			s.ts = ts
			command(s, args)
		}
	}
	testscript.Run(t, testscript.Params{Dir: "testdata", RequireExplicitExec: true, Cmds: commands, Setup: func(e *testscript.Env) error {
		t := e.T().(testing.TB)
		env := testenv.New(t, testenv.Bare())
		reader := string(env.Namespace) + "_check"
		env.Exec("CREATE ROLE " + reader)
		e.Vars = append(e.Vars, "PATH="+bin+string(os.PathListSeparator)+e.Getenv("PATH"),
			"DATABASE_URL="+env.DatabaseURL, "READ_ONLY_URL="+env.DatabaseURL+"&role="+reader, "NATS_URL="+env.NATSURL,
			"SETTLE_NAMESPACE="+string(env.Namespace), "SETTLE_PARTITIONS=1", "SETTLE_OPS_ADDR=127.0.0.1:0", "SETTLE_ADMIN_ADDR=off")
		e.Values["site"] = &site{t: t, env: env, bin: bin, vars: e.Vars, running: map[string]*devstack.Process{}}
		return nil
	}})
}

type site struct {
	t       testing.TB
	ts      *testscript.TestScript
	env     *testenv.Env
	bin     string
	vars    []string
	running map[string]*devstack.Process // by the name of the log
}

func (s *site) release(args []string) { s.ts.Setenv("SETTLE_BUILD", args[0]) }

func (s *site) start(args []string) {
	log := must.Get(os.Create(s.ts.MkAbs(args[0])))
	defer log.Close()
	path, err := exec.LookPath(args[1])
	if args[1] != "outbox-relay" || err != nil {
		path = filepath.Join(s.bin, args[1])
	}
	cmd := exec.Command(path, args[2:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = slices.Concat(s.vars, []string{"SETTLE_BUILD=" + s.ts.Getenv("SETTLE_BUILD")}), log, log
	p, err := devstack.StartProcess(cmd, syscall.SIGKILL)
	s.ts.Check(err)
	s.running[args[0]] = p
	s.ts.Defer(func() { _ = p.Stop(syscall.SIGTERM) })
}

func (s *site) await(args []string) {
	said := func() bool { return strings.Contains(s.ts.ReadFile(args[0]), args[1]) }
	testenv.Eventually(s.t, args[1], func() bool { return s.running[args[0]].Exited() || said() })
	if !said() {
		s.ts.Fatalf("it ended before it said %s:\n%s", args[1], s.ts.ReadFile(args[0]))
	}
}

func (s *site) halt(args []string) {
	p := s.running[args[0]]
	delete(s.running, args[0])
	p.Signal(syscall.SIGTERM)
	testenv.Receive(s.t, "the end of "+args[0], p.Done())
	if err := p.Wait(); (err == nil) != (args[1] == "0") || err != nil && err.Error() != "exit status "+args[1] {
		s.ts.Fatalf("got %v, want exit status %s:\n%s", err, args[1], s.ts.ReadFile(args[0]))
	}
}

func (s *site) deploy(args []string) {
	if s.running["service"] != nil {
		s.halt([]string{"service", "0"})
	}
	s.release(args)
	name := append(args, "consumer")[1]
	s.ts.Check(s.ts.Exec(name, "migrate"))
	s.start([]string{"service", name, "run"})
	s.await([]string{"service", `"msg":"ready"`})
}

func (s *site) grant([]string) {
	s.env.Exec(strings.ReplaceAll(string(must.Get(os.ReadFile("../../../deploy/grants-check.sql"))), "settle", string(s.env.Namespace)))
}

func (s *site) sql(args []string) { s.env.Exec(args[0]) }

func (s *site) until(args []string) {
	testenv.Eventually(s.t, args[0], func() (holds bool) {
		s.ts.Check(s.env.Pool.QueryRow(s.t.Context(), s.env.Schema.SQL("SELECT "+args[0])).Scan(&holds))
		return holds
	})
}

func TestTheManualShowsWhatIsRun(t *testing.T) {
	t.Parallel()
	var run []byte
	for _, name := range append(must.Get(filepath.Glob("testdata/*.txtar")), "testdata/bank/main.go") {
		run = append(run, must.Get(os.ReadFile(name))...)
	}
	blocks := regexp.MustCompile("(?s)```(?:sh|go)\n(.*?)```").FindAllSubmatch(must.Get(os.ReadFile("../../../docs/releases.md")), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		for line := range bytes.Lines(block[1]) {
			line, _, _ = bytes.Cut(line, []byte(" # "))
			if line = bytes.TrimSpace(line); !bytes.Contains(run, append(line, '\n')) {
				t.Errorf("no test runs %s", line)
			}
		}
	}
}
