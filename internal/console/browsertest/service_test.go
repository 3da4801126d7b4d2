//go:build browser

package browsertest

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	token    = "a-token-for-the-tests"
	patience = 90 * time.Second
)

var consumer string // the program's path

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "settle-browser")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	consumer = filepath.Join(dir, "consumer")
	build := exec.Command("go", "build", "-o", consumer, "./cmd/consumer")
	build.Dir = "../../.."
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A service is `consumer dev` with servers of its own, all on free ports of loopback.
type service struct {
	t   *testing.T
	url string
}

func startService(t *testing.T, flags ...string) service {
	t.Helper()
	dir, err := os.MkdirTemp("", "settle-browser") //nolint:usetesting // As root, PostgreSQL runs as a user who must reach it.
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o755))
	cmd := exec.Command(consumer, append([]string{
		"dev", "--dir", dir, "--admin-addr=127.0.0.1:0", "--ops-addr=127.0.0.1:0", "--postgres-port=0", "--nats-port=0",
		"--database-url=", "--nats-url=", "--max-attempts=2", "--backoff-initial=10ms", "--log-level=error", "--build=v1.4.0",
	}, flags...)...)
	output, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())

	ready, ended := make(chan string, 1), make(chan struct{})
	go func() {
		defer close(ended)
		var address string
		for lines := bufio.NewScanner(output); lines.Scan(); {
			t.Log(lines.Text())
			if rest, ok := strings.CutPrefix(lines.Text(), "Console: "); ok {
				address = rest
			} else if strings.HasPrefix(lines.Text(), "Ready.") {
				ready <- address
			}
		}
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		<-ended
		check(t, cmd.Wait())
	})
	select {
	case address := <-ready:
		return service{t, address}
	case <-ended:
	case <-time.After(patience):
	}
	t.Fatal("dev did not become ready")
	return service{}
}

func (s service) call(method, path, body string, status int) []byte {
	s.t.Helper()
	request, err := http.NewRequest(method, s.url+"/api/v1"+path, strings.NewReader(body))
	check(s.t, err)
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultClient.Do(request)
	check(s.t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	check(s.t, err)
	if response.StatusCode != status {
		s.t.Fatalf("%s %s: status %d, want %d: %s", method, path, response.StatusCode, status, data)
	}
	return data
}

func (s service) send(status int, command, id, body string) {
	s.t.Helper()
	s.call(http.MethodPost, "/commands/account/"+command+"/"+url.PathEscape(id)+"?wait=60s", body, status)
}

func (s service) wantBalance(id string, want int64) {
	s.t.Helper()
	var answer struct{ State struct{ Balance int64 } }
	check(s.t, json.Unmarshal(s.call(http.MethodGet, "/aggregates/account/"+url.PathEscape(id), "", http.StatusOK), &answer))
	if answer.State.Balance != want {
		s.t.Fatalf("%q has %d, want %d", id, answer.State.Balance, want)
	}
}
