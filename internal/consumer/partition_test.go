package consumer_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/testenv"
)

func TestServerThatIsSlowToCreateConsumersIsWaitedFor(t *testing.T) {
	w := newWorld(t)
	proxy, url := w.ProxyNATS(t)
	proxy.Intercept(func(_ testenv.Direction, chunk []byte) testenv.Action {
		if !bytes.HasPrefix(chunk, []byte("PUB $JS.API.CONSUMER.CREATE.")) {
			return testenv.Pass
		}
		line, body, _ := strings.Cut(strings.TrimSpace(string(chunk)), "\r\n")
		fields := strings.Fields(line)         // PUB, the subject, the reply's subject and the size
		time.AfterFunc(4*time.Second, func() { // longer than a first try waits
			_ = w.NATS.PublishRequest(fields[1], fields[2], []byte(body)) // the test may have ended
		})
		return testenv.Drop
	})
	w.start(setup{parts: []handlers.Part{lists(nil)}, natsURL: url})
	w.add("a", "1")
	w.awaitItems("a", "1")
}
