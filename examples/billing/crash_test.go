package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/settletest"
)

// TestMain lets the test binary stand in for the program.
func TestMain(m *testing.M) {
	if os.Getenv("BILLING_TEST_AS_MAIN") == "" {
		os.Exit(m.Run())
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1) // the test has gone
	}()
	main()
}

// A testProvider charges once for each key.
type testProvider struct {
	down    atomic.Bool
	refused atomic.Int64
	keys    sync.Map // from a key to "tenant invoice"
}

func (p *testProvider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if p.down.Load() {
		p.refused.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	p.keys.Store(r.FormValue("key"), r.FormValue("tenant")+" "+r.FormValue("invoice"))
}

func (p *testProvider) charged() (invoices []string) {
	for _, invoice := range p.keys.Range {
		invoices = append(invoices, invoice.(string))
	}
	return invoices
}

// A replica is one process of `billing serve`.
type replica struct {
	t    *testing.T
	addr string
	kill func()
}

func startReplica(t *testing.T, s *settletest.Stack, providerURL string) replica {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, port.Close())
	cmd := exec.Command(os.Args[0], "serve")
	cmd.Env = []string{
		"BILLING_TEST_AS_MAIN=1", "ADDR=" + port.Addr().String(), "STAFF_PASSWORD=secret", "PROVIDER_URL=" + providerURL,
		"DATABASE_URL=" + s.DatabaseURL, "NATS_URL=" + s.NATSURL, "SETTLE_NAMESPACE=" + s.Namespace,
	}
	cmd.Stderr = t.Output()
	_, err = cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	r := replica{t: t, addr: port.Addr().String(), kill: func() { _, _ = cmd.Process.Kill(), cmd.Wait() }}
	t.Cleanup(r.kill)
	eventually(t, "a ready replica", func() bool { return strings.HasPrefix(r.ask(http.MethodGet, "/readyz", ""), "200") })
	return r
}

// ask returns the status and the body of the answer, or the error.
func (r replica) ask(method, path, password string) string {
	request, err := http.NewRequestWithContext(r.t.Context(), method, "http://"+r.addr+path, nil)
	require.NoError(r.t, err)
	request.SetBasicAuth("clerk", password)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprintf("%d %s", response.StatusCode, body)
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 90*time.Second, 20*time.Millisecond, what)
}

func TestTwoReplicasThroughAKillAnOutageAndAnErasure(t *testing.T) {
	t.Parallel()
	const customers = 30 // of each tenant
	tenants := []string{"acme", "zenith"}
	s, provider := settletest.NewStack(t), &testProvider{}
	server := httptest.NewServer(provider)
	t.Cleanup(server.Close)
	js, err := jetstream.New(s.NATS)
	require.NoError(t, err)
	_, err = js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "WEBHOOKS", Subjects: []string{"webhooks.>"}})
	require.NoError(t, err)
	first, second := startReplica(t, s, server.URL), startReplica(t, s, server.URL)

	// The first replica, which is also the relay, dies while the provider is down and subscriptions are starting.
	provider.down.Store(true)
	for i := range customers {
		for _, owner := range tenants {
			id := fmt.Sprint(owner, i)
			send(t, s, commandOf(owner, "customer", "register", id, Register{Name: "Person " + id + ".", Email: fmt.Sprintf("p%d@example.com", i)}))
		}
	}
	for i := range customers {
		for _, owner := range tenants {
			id := fmt.Sprint(owner, i)
			_, err := s.Client.Publish(t.Context(), commandOf(owner, "subscription", "start", id, Start{Customer: id, Cents: 900}))
			require.NoError(t, err)
		}
		if i == customers/2 {
			eventually(t, "a charge to be refused", func() bool { return provider.refused.Load() > 0 })
		}
	}
	first.kill()
	count := func(where string) int {
		return settletest.Query[int](s, `SELECT count(*) FROM invoices WHERE `+where)[0]
	}
	eventually(t, "the first invoices", func() bool { return count(`NOT paid`) == 2*customers })
	provider.down.Store(false)
	first = startReplica(t, s, server.URL)
	s.Wait()

	// The renewals fall due, and the provider's webhooks arrive: one twice, and one that is broken.
	s.FireTimers()
	const hook = `{"type": "dispute", "tenant": "acme", "invoice": "acme-7"}`
	for _, body := range []string{hook, `<html>`, hook, strings.ReplaceAll(hook, "acme", "zenith")} {
		_, err := js.Publish(t.Context(), "webhooks.payments.x", []byte(body))
		require.NoError(t, err)
	}
	eventually(t, "the renewals and the disputes", func() bool { return count(`paid`) == 4*customers && count(`disputed`) == 2 })

	// One customer is forgotten, and their address is free again.
	require.Contains(t, first.ask(http.MethodGet, "/customers/acme3", "secret"), "Person acme3.")
	require.Regexp(t, "^401", second.ask(http.MethodDelete, "/customers/acme3", "guess"))
	require.Regexp(t, "^200", second.ask(http.MethodDelete, "/customers/acme3", "secret"))
	require.Contains(t, first.ask(http.MethodGet, "/customers/acme3", "secret"), `"name":"erased-`)
	send(t, s, commandOf("acme", "customer", "register", "newcomer", Register{Name: "Newcomer", Email: "p3@example.com"}))
	s.FireTimers()
	eventually(t, "the next renewals", func() bool { return count(`paid`) == 6*customers })
	s.Wait()
	require.Equal(t, 0, count(`bill_to = 'Person acme3.'`))
	require.Equal(t, 3, count(`bill_to LIKE 'erased-%' AND cents = 900`))

	// Numbers have no gaps, and each invoice was charged once, for its tenant.
	var want []string
	for _, owner := range tenants {
		for number := range 3 * customers {
			want = append(want, fmt.Sprintf("%s %s-%d", owner, owner, number+1))
		}
	}
	require.ElementsMatch(t, want, settletest.Query[string](s, `SELECT tenant || ' ' || tenant || '-' || number FROM invoices`))
	require.ElementsMatch(t, want, provider.charged())
	require.Equal(t, []string{"<html>"}, settletest.Query[string](s, `SELECT convert_from(j.body, 'UTF8') FROM `+s.Namespace+`.dead_letters j`))
	require.Contains(t, second.ask(http.MethodGet, "/admin/api/v1/dead-letters", "secret"), "not a webhook")
}
