package doctor

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestAClusterWithMissingReplicasAndPermissions(t *testing.T) {
	t.Parallel()
	p := newPatient(t)
	var routes []string
	for range 3 {
		routes = append(routes, fmt.Sprint("127.0.0.1:", must.Get(devstack.FreePort(t.Context()))))
	}
	var url string
	for i, route := range routes {
		node := must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: t.TempDir(), Binary: os.Getenv(testenv.NATSServerVariable), Config: fmt.Sprintf(`
			server_name: n%d, cluster {name: test, listen: %q, routes: ["nats://%s"]}
			authorization {timeout: 60, users: [{user: u, password: p, permissions: {publish: {deny: "*.evt.>"}, subscribe: {deny: "*.inbox.>"}}}]}`,
			i, route, strings.Join(routes, `", "nats://`))}))
		t.Cleanup(func() { must.Get(0, node.Crash()) })
		url = node.URL()
	}
	conn := must.Get(broker.Connect(url, "test", nats.UserInfo("u", "p"), nats.Timeout(testenv.Patience)))
	defer conn.Close()
	js := must.Get(jetstream.New(conn))
	p.target.NATS = func() (*nats.Conn, error) { return conn, nil }
	testenv.Eventually(t, "the streams", func() bool { return broker.Streams{Namespace: p.Namespace, Replicas: 1}.Ensure(t.Context(), js) == nil })

	for _, want := range []string{
		"warning, replicas: stream SETTLE_COMMANDS has 1 of the 3",
		"problem, permissions: this user may not publish to settle.evt.*.*.*\n",
		"problem, permissions: this user may not subscribe to settle.inbox.*",
	} {
		testenv.Eventually(t, want, func() bool { return strings.Contains(p.examine(), want) })
	}
}
