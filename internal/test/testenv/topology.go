package testenv

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/wire/broker"
)

// HubDomain is the JetStream domain of the hub that [BehindLeaf] starts.
const HubDomain = "hub"

// A Node is a further NATS server, which ends with the test.
type Node struct {
	*devstack.NATS
	dir string
}

// StartNode starts a NATS server with further text for its configuration file.
func StartNode(t testing.TB, config string) Node {
	t.Helper()
	dir := t.TempDir()
	server := must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: dir, Config: config, Binary: os.Getenv(NATSServerVariable)}))
	t.Cleanup(func() { must.Get(0, server.Crash()) })
	return Node{server, dir}
}

// Logged counts how often the server has logged a text.
func (n Node) Logged(text string) int {
	return strings.Count(string(must.Get(os.ReadFile(filepath.Join(n.dir, "nats.log")))), text)
}

// Oversized counts the links that the server has closed for a message over max_payload.
func (n Node) Oversized() int { return n.Logged("maximum payload exceeded") }

// Connect returns a connection that ends with the test.
func (n Node) Connect(t testing.TB, options ...nats.Option) *nats.Conn {
	t.Helper()
	conn := must.Get(broker.Connect(n.URL(), "test", append(options, nats.Timeout(Patience))...))
	t.Cleanup(conn.Close)
	return conn
}

// Hub returns the configuration of a server that takes leaf nodes on a free port, and that of such a leaf.
func Hub(t testing.TB) (hub, leaf string) {
	addr := fmt.Sprint("127.0.0.1:", must.Get(devstack.FreePort(t.Context())))
	return fmt.Sprintf("jetstream {domain: %s}\nleafnodes {listen: %q, authorization {timeout: 60}}\n", HubDomain, addr),
		fmt.Sprintf("jetstream {domain: leaf}\nleafnodes {remotes: [{url: %q}]}\n", "nats://"+addr)
}

// BehindLeaf returns an [Env] on a hub, and a leaf node of it that has a JetStream of its own.
// The leaf's configuration may be added to, and the options then log in to it.
func BehindLeaf(t testing.TB, more func(*Env) string, login ...nats.Option) (*Env, Node) {
	t.Helper()
	hubConfig, leafConfig := Hub(t)
	env := New(t, NATSConfig(hubConfig), Partitions(2))
	if more != nil {
		leafConfig += more(env)
	}
	leaf := StartNode(t, leafConfig)
	js := must.Get(broker.ParseAPI(HubDomain, "")).Open(leaf.Connect(t, login...))
	Eventually(t, "the leaf's link", func() bool {
		_, err := js.AccountInfo(t.Context())
		return err == nil
	})
	return env, leaf
}
