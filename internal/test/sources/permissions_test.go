package sources

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// The relay may use, of the stream X, only the subjects that the comment in the permissions file lists.
func TestTheDocumentedPermissionsAreEnough(t *testing.T) {
	t.Parallel()
	listed := regexp.MustCompile(`"\$JS[^"]*\.X[^"]*"`).FindAllString(string(must.Get(os.ReadFile("../../../deploy/nats-permissions.conf"))), -1)
	const own = `"$JS.API.STREAM.INFO.*", "*.cmd.>", "*.evt.>"`
	r := newRig(t, testenv.NATSConfig(`no_auth_user: test, authorization {timeout: 60, users: [{user: test, password: p}
		{user: relay, password: p, permissions: {publish: [`+strings.Join(listed, ", ")+`, `+own+`]}}]}`))
	r.stream = "X"
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate))
	conn := must.Get(broker.Connect(r.NATSURL, "relay", nats.UserInfo("relay", "p")))
	t.Cleanup(conn.Close)
	for i, body := range []string{"ping", "ping"} { // the second relay looks the place up, and replaces the consumer
		r.publish(body)
		stop := r.relayOn(conn)
		r.awaitStatus("the message to be taken", func(s source.Status) bool { return s.Sequence == int64(i+1) })
		testenv.Eventually(t, "the ack", func() bool {
			for info := range must.Get(r.JS.Stream(t.Context(), "X")).ListConsumers(t.Context()).Info() {
				return info.AckFloor.Stream == uint64(i+1)
			}
			return false
		})
		stop()
	}
}
