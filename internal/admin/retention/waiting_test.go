package retention

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/journal"
)

// watched is a JetStream that acts just before each look at a stream.
type watched struct {
	jetstream.JetStream
	before func()
}

func (w watched) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	w.before()
	return w.JetStream.Stream(ctx, name)
}

// After a long outage the relay, a feeder or a forwarder may store a command
// again, which gives that old command a new time.
func TestAFreshCopyOfAnOldCommandKeepsItsVerdict(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.decide(100, journal.Applied, "a:1")
	stream, err := r.JS.Stream(t.Context(), r.Namespace.CommandStream())
	r.Check(err)
	subject := r.Namespace.CommandSubject("a", "c", "1")
	publish := func() {
		_, err := r.JS.Publish(t.Context(), subject, nil)
		r.Check(err)
	}
	p := r.pruner(Policy{Journal: month})
	refused := func(p Pruner, where string) {
		t.Helper()
		p.waitTimeout = time.Millisecond
		if report, err := p.Prune(t.Context()); err == nil || !strings.Contains(err.Error(), "still waits in "+where) || report.Commands > 0 {
			t.Fatalf("with a copy in %s: %+v, %v", where, report, err)
		}
	}
	r.Exec(`SELECT settle.enqueue($1::text, '')`, subject)
	refused(p, "the outbox")
	r.Exec(`
		WITH moved AS (DELETE FROM settle.outbox RETURNING *)
		INSERT INTO settle.obligations (created_at, lane, message_id, topic, headers, body) SELECT created_at, 'a.1', message_id, topic, headers, body FROM moved`)
	refused(p, "the obligations")
	r.Exec(`DELETE FROM settle.obligations`)
	publish()
	refused(p, "NATS")

	looks := 0
	p.JetStream = watched{r.JS, func() {
		// At the third look it is forwarded. At the sixth it is acked, and a new command comes.
		looks++
		if looks == 3 || looks == 6 {
			r.Check(stream.Purge(t.Context()))
			publish()
		}
	}}
	if report, err := p.Prune(t.Context()); err != nil || report.Commands != 1 || looks != 6 {
		t.Errorf("after %d looks at NATS, of which the first 5 show a waiting copy: %+v, %v", looks, report, err)
	}
}
