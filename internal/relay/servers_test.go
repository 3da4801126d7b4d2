package relay

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func (r *rig) startNATS(dir, config string) *devstack.NATS {
	r.t.Helper()
	server, err := devstack.StartNATS(r.t.Context(), devstack.NATSOptions{Dir: dir, Config: config, Binary: os.Getenv(testenv.NATSServerVariable)})
	r.must(err)
	r.t.Cleanup(func() { _ = server.Stop() })
	return server
}

// moveTo points the rig at a NATS of its own, and creates the streams there.
func (r *rig) moveTo(server *devstack.NATS) {
	r.t.Helper()
	conn, err := broker.Connect("nats://"+server.Addr(), "test")
	r.must(err)
	r.t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	r.must(err)
	env := *r.Env
	env.NATS, env.JS, r.Env = conn, js, &env
	r.eventually("the streams", func() bool {
		ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
		defer cancel()
		return broker.Streams{Namespace: r.Namespace}.Ensure(ctx, js) == nil
	})
}

func TestNATSThatComesBackWithOlderFilesIsCaughtUp(t *testing.T) {
	r := newRig(t)
	dir, older := t.TempDir(), t.TempDir()
	server := r.startNATS(dir, "")
	restart := func(whileDown func()) {
		r.must(server.Stop())
		r.eventually("the link to drop", func() bool { return !r.NATS.IsConnected() })
		whileDown()
		r.must(server.Restart(t.Context()))
		r.eventually("the link", r.NATS.IsConnected)
	}
	r.moveTo(server)
	r.start()
	kept := r.append(10)
	r.addLetters(2, []byte("x"))
	r.wantEvents(kept)
	r.awaitDrained()
	restart(func() { r.must(os.CopyFS(older, os.DirFS(dir))) })

	lost := r.append(10)
	r.addLetters(1, []byte("x"))
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded' WHERE id = 1`)
	r.wantEvents(kept, lost)
	r.awaitDrained()
	restart(func() {
		r.must(os.RemoveAll(dir))
		r.must(os.CopyFS(dir, os.DirFS(older)))
	})
	r.wantEvents(kept, lost)
	r.wantLetters("malformed.2 first", "malformed.3 first")
}

func (r *rig) startCluster() {
	r.t.Helper()
	var listeners [3]net.Listener
	var routes []string
	for i := range listeners {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		r.must(err)
		listeners[i], routes = l, append(routes, "nats://"+l.Addr().String())
	}
	var server *devstack.NATS
	for i, l := range listeners {
		r.must(l.Close())
		server = r.startNATS(r.t.TempDir(), fmt.Sprintf("server_name: n%d\ncluster { name: test, listen: %q, routes: [%s] }",
			i, l.Addr().String(), strings.Join(routes, ", ")))
	}
	r.moveTo(server)
}

func TestReplicatedStreamsThroughLeaderChangesAndRefusals(t *testing.T) {
	r := newRig(t)
	r.startCluster()
	for _, name := range []string{r.Namespace.CommandStream(), r.Namespace.EventStream(), r.Namespace.DeadLetterStream()} {
		if replicas := r.handle(name).CachedInfo().Config.Replicas; replicas != 3 {
			t.Errorf("by default, %s has %d replicas", name, replicas)
		}
	}
	_, err := r.JS.CreateStream(t.Context(), jetstream.StreamConfig{
		Name: r.streamName("MAIL"), Subjects: []string{r.topic("MAIL")}, Replicas: 3, MaxMsgs: 5, Discard: jetstream.DiscardNew,
		Duplicates: 5 * time.Second, // NATS 2.10 takes a message that it has refused for a duplicate, for this long
	})
	r.must(err)
	var bodies []string
	var messages []outgoing.Message
	for i := range 20 {
		bodies, messages = append(bodies, strconv.Itoa(i)), append(messages, mail(r.topic("MAIL"), "k", strconv.Itoa(i)))
	}
	r.enqueue(r.Pool, messages...)
	relay := r.start()
	r.eventually("a refusal", func() bool { return r.number(`SELECT count(*) FROM settle.outbox_holds WHERE attempts > 1`) == 1 })
	r.reconfigure(r.streamName("MAIL"), func(c *jetstream.StreamConfig) { c.MaxMsgs = -1 })

	var records []event.Record
	for range 2 {
		published := value(t, relay.metrics.events)
		records = append(records, r.append(1500)...)
		r.eventually("publishing to begin", func() bool { return value(t, relay.metrics.events) > published })
		r.eventually("the leader to step down", func() bool {
			reply, err := r.NATS.Request("$JS.API.STREAM.LEADER.STEPDOWN."+r.Namespace.EventStream(), nil, time.Second)
			return err == nil && strings.Contains(string(reply.Data), `"success":true`)
		})
	}
	r.wantEvents(records)
	r.wantBodies("MAIL", bodies...)
}
