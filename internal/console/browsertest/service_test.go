//go:build browser

package browsertest

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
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

var programs string // the directory that holds them

func TestMain(m *testing.M) {
	var err error
	programs, err = os.MkdirTemp("", "settle-browser")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(programs)
	build := exec.Command("go", "build", "-o", programs, "./cmd/consumer", "./examples/orders", "./internal/test/faulty")
	build.Dir = "../../.."
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	if m.Run() == 0 && flag.Lookup("test.run").Value.String() == "" && len(unseenPages()) > 0 {
		panic(fmt.Sprint("no test looks at ", unseenPages()))
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A service is a program's `dev` with servers of its own, all on free ports of loopback.
type service struct {
	t       *testing.T
	program string
	flags   []string
	env     []string
	dir     string

	url    string        // of the console
	public string        // of the console for a browser, if that is behind a proxy
	ended  chan struct{} // closed once the process has
}

func newService(t *testing.T, program string, flags ...string) *service {
	t.Helper()
	dir, err := os.MkdirTemp("", "settle-browser") //nolint:usetesting // As root, PostgreSQL runs as a user who must reach it.
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o755))
	return &service{t: t, program: program, flags: flags, dir: dir, env: []string{"FIX=" + filepath.Join(dir, "fix")}}
}

// fix ends the faults of the program faulty.
func (s *service) fix() { check(s.t, os.WriteFile(filepath.Join(s.dir, "fix"), nil, 0o644)) }

func (s *service) start() *service {
	s.t.Helper()
	if !s.launch() {
		s.t.Fatal("dev ended before it was ready")
	}
	return s
}

// launch returns once the process is ready, or has ended.
func (s *service) launch() (isReady bool) {
	t := s.t
	t.Helper()
	cmd := exec.Command(filepath.Join(programs, s.program), append([]string{
		"dev", "--dir", s.dir, "--admin-addr=127.0.0.1:0", "--ops-addr=127.0.0.1:0", "--postgres-port=0", "--nats-port=0",
		"--database-url=", "--nats-url=", "--max-attempts=2", "--backoff-initial=10ms", "--log-level=error", "--build=v1.4.0",
	}, s.flags...)...)
	cmd.Env = append(os.Environ(), s.env...)
	output, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())

	ready, ended := make(chan string, 1), make(chan struct{})
	s.ended = ended
	var exit error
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
		exit = cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		<-ended
		if s.ended == ended { // a test may have made earlier ones crash
			check(t, exit)
		}
	})
	select {
	case s.url = <-ready:
		return true
	case <-ended:
	case <-time.After(patience):
		t.Fatal("dev did not become ready")
	}
	return false
}

const proxyPrefix = "/tools/settle"

// startBehindProxy serves the console with a token, through a proxy that speaks TLS, under proxyPrefix.
// Proxies differ, so this one either passes requests as they are, or strips the prefix and replaces Host.
func (s *service) startBehindProxy(rewrite bool) *service {
	s.t.Helper()
	proxy := httptest.NewUnstartedServer(nil)
	s.t.Cleanup(proxy.Close)
	s.public = "https://" + proxy.Listener.Addr().String() + proxyPrefix
	s.flags = append(s.flags, "--admin-token", token, "--admin-url", s.public)
	console, err := url.Parse(strings.TrimSuffix(s.start().url, proxyPrefix))
	check(s.t, err)

	var forward http.Handler = &httputil.ReverseProxy{ErrorLog: log.New(io.Discard, "", 0), Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(console)
		if !rewrite {
			r.Out.Host = r.In.Host
		}
	}}
	if rewrite {
		forward = http.StripPrefix(proxyPrefix, forward)
	}
	routes := http.NewServeMux()
	routes.Handle(proxyPrefix+"/", forward)
	routes.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if cookie := r.Header.Get("Cookie"); r.URL.Path != "/neighbour" || cookie != "" {
			s.t.Errorf("the browser has left the prefix for %s, with the cookie %q", r.URL, cookie)
		}
		fmt.Fprint(w, `<!doctype html><link rel="icon" href="data:,"><main>Another application</main>`)
	})
	proxy.Config.Handler, proxy.Config.ErrorLog = routes, log.New(io.Discard, "", 0)
	proxy.StartTLS()
	return s
}

func (s *service) call(method, path, body string, status int) []byte {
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

func (s *service) send(status int, command, id, body string) {
	s.t.Helper()
	s.sendTo("account", status, command, id, body)
}

func (s *service) sendTo(aggregate string, status int, command, id, body string) {
	s.t.Helper()
	s.call(http.MethodPost, "/commands/"+aggregate+"/"+command+"/"+url.PathEscape(id)+"?wait=60s", body, status)
}

func (s *service) wantBalance(id string, want int64) {
	s.t.Helper()
	var answer struct{ State struct{ Balance int64 } }
	check(s.t, json.Unmarshal(s.call(http.MethodGet, "/aggregates/account/"+url.PathEscape(id), "", http.StatusOK), &answer))
	if answer.State.Balance != want {
		s.t.Fatalf("%q has %d, want %d", id, answer.State.Balance, want)
	}
}
