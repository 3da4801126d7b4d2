//go:build deploy

package deploy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// bin stands for the image: it has both programs, and one of a user's.
var bin string

func TestMain(m *testing.M) {
	for _, tool := range []string{"helm", "kubectl", "kube-apiserver", "etcd", "prometheus", "promtool", "pgbouncer", "nats", "pg_dump", "psql"} {
		if _, err := exec.LookPath(tool); err != nil {
			fmt.Fprintf(os.Stderr, "%s is not on PATH: run these tests with .ci/deploy\n", tool)
			os.Exit(1)
		}
	}
	bin = must.Get(os.MkdirTemp("", "settle-image-"))
	build := exec.Command("go", "build", "-buildvcs=false", "-o", bin, "../cmd/consumer", "../cmd/outbox-relay", "../examples/orders")
	build.Stderr = os.Stderr
	status := 1
	if build.Run() == nil {
		status = testenv.Suite{M: m}.Run()
	}
	os.RemoveAll(bin)
	os.Exit(status)
}

func freePort() int { return must.Get(devstack.FreePort(context.Background())) }

func read(path string) string { return string(must.Get(os.ReadFile(path))) }

func write(path, text string) string {
	must.Get(0, os.MkdirAll(filepath.Dir(path), 0o755))
	must.Get(0, os.WriteFile(path, []byte(text), 0o644))
	return path
}

// block returns the code block of a page in docs that is in the language and has the text.
func block(t *testing.T, page, language, text string) string {
	t.Helper()
	for _, rest := range strings.Split(read("../docs/"+page), "```"+language+"\n")[1:] {
		if code, _, _ := strings.Cut(rest, "```"); strings.Contains(code, text) {
			return code
		}
	}
	t.Fatalf("%s has no %s with %q", page, language, text)
	return ""
}

// try runs a tool, and returns its standard output, or an error with all that it said.
func try(stdin string, command ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + bin, "KUBECONFIG=" + os.DevNull} // so that no tool finds a real cluster
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", command[0], err, out, &stderr)
	}
	return string(out), nil
}

func run(t *testing.T, stdin string, command ...string) string {
	t.Helper()
	out, err := try(stdin, command...)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func get(url string) (status int, body string) {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testenv.Patience}).Get(url)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	data, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(data)
}

// A process runs until its test ends. If that fails, the end of its log is shown.
type process struct {
	*devstack.Process
	logFile string
}

func start(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	log := must.Get(os.Create(filepath.Join(t.TempDir(), "log")))
	cmd.Stdout, cmd.Stderr = log, log
	p := &process{must.Get(devstack.StartProcess(cmd, syscall.SIGKILL)), log.Name()}
	t.Cleanup(func() {
		must.Get(0, p.Stop(os.Kill))
		log.Close()
		if text := p.log(); t.Failed() {
			t.Logf("%s:\n%s", cmd, text[max(0, len(text)-1500):])
		}
	})
	return p
}

func (p *process) log() string { return read(p.logFile) }

// await is Eventually, and gives up at once if the process ends.
func (p *process) await(t *testing.T, what string, condition func() bool) {
	t.Helper()
	testenv.Eventually(t, what, func() bool {
		if p.Exited() {
			t.Fatalf("waiting for %s, the process ended: %v", what, p.Wait())
		}
		return condition()
	})
}

func (p *process) exit(t *testing.T) error {
	t.Helper()
	testenv.Receive(t, "a process to end", p.Done())
	return p.Wait()
}
