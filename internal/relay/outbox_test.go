package relay

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/test/testenv"
)

func mail(topic, key, body string) outgoing.Message {
	return outgoing.Message{Topic: topic, Key: key, Body: []byte(body)}
}

func (r *rig) topic(stream string) string { return "app." + string(r.Namespace) + "." + stream }

func (r *rig) streamName(stream string) string { return string(r.Namespace) + "_" + stream }

// createStream creates an application's stream, and returns its subject.
func (r *rig) createStream(stream string) string {
	r.t.Helper()
	_, err := r.JS.CreateStream(r.t.Context(), jetstream.StreamConfig{Name: r.streamName(stream), Subjects: []string{r.topic(stream)}})
	r.must(err)
	return r.topic(stream)
}

func (r *rig) bodies(stream string, count int) (bodies []string) {
	r.t.Helper()
	for _, m := range r.await(r.streamName(stream), count) {
		bodies = append(bodies, string(m.Data))
	}
	return bodies
}

func (r *rig) wantBodies(stream string, want ...string) {
	r.t.Helper()
	if got := r.bodies(stream, len(want)); !slices.Equal(got, want) {
		r.t.Fatalf("%s holds %.40q, want %.40q", stream, got, want)
	}
}

func (r *rig) awaitDrained() {
	r.t.Helper()
	r.eventually("the outbox to drain", func() bool { return r.backlog() == Backlog{} })
}

func TestKeysKeepTheirOrderThroughAFullStream(t *testing.T) {
	r := newRig(t)
	topic := r.createStream("MAIL")
	r.reconfigure(r.streamName("MAIL"), func(c *jetstream.StreamConfig) { c.MaxMsgs, c.Discard = 100, jetstream.DiscardNew })
	const keys, each = 3, 400
	var messages []outgoing.Message
	for i := range keys * each {
		messages = append(messages, mail(topic, fmt.Sprint(i%keys), fmt.Sprint(i%keys, " ", i/keys)))
	}
	r.enqueue(r.Pool, messages[:900]...)
	r.start()
	r.eventually("every key to be held", func() bool { return r.backlog().HeldKeys == keys })
	r.reconfigure(r.streamName("MAIL"), func(c *jetstream.StreamConfig) { c.MaxMsgs = -1 })
	for part := range slices.Chunk(messages[900:], 10) {
		r.enqueue(r.Pool, part...)
	}
	r.awaitDrained()

	next := map[int]int{}
	for _, body := range r.bodies("MAIL", keys*each) {
		var key, n int
		if _, err := fmt.Sscan(body, &key, &n); err != nil || n != next[key] {
			t.Fatalf("got %q where number %d of key %d was due", body, next[key], key)
		}
		next[key]++
	}
}

func TestKeyWithNoStreamWaitsAlone(t *testing.T) {
	r := newRig(t)
	topic := r.createStream("MAIL")
	stuck := []outgoing.Message{mail(r.topic("LATER"), "a", "a1")}
	for range 2 * maxMessagesPerBatch {
		stuck = append(stuck, mail(r.topic("LATER"), "crowd", ""))
	}
	r.enqueue(r.Pool, append(stuck, mail(topic, "a", "a2"), mail(topic, "b", "b1"))...)
	relay := r.start()
	r.wantBodies("MAIL", "b1")
	r.wantEvents(r.append(1))
	r.eventually("retries", func() bool {
		return r.number(`SELECT count(*) FROM settle.outbox_holds WHERE attempts > 2 AND error LIKE '%no stream%'`) == 2
	})
	r.must(relay.Ready())

	relay.stop()
	r.start()
	r.createStream("LATER")
	r.wantBodies("MAIL", "b1", "a2")
	r.awaitDrained()
}

func TestPlainSubscriberIsNoConfirmation(t *testing.T) {
	r := newRig(t)
	_, err := r.NATS.SubscribeSync(r.topic("CORE"))
	r.must(err)
	r.enqueue(r.Pool, mail(r.topic("CORE"), "a", "a1"))
	r.start()
	r.eventually("the key to be held", func() bool { return r.backlog().HeldKeys == 1 })
}

func TestImpossibleMessageIsSetAside(t *testing.T) {
	r := newRig(t)
	topic, large := r.createStream("MAIL"), strings.Repeat("x", 5000)
	r.reconfigure(r.streamName("MAIL"), func(c *jetstream.StreamConfig) { c.MaxMsgSize = 1000 })
	r.enqueue(r.Pool,
		mail(topic, "retry", large), mail(topic, "retry", "after retry"),
		mail(topic, "drop", strings.Repeat("x", 2<<20)), mail(topic, "drop", "after drop"),
		mail(large, "subject", "would close the connection"), mail(topic, "fine", "fine"))
	r.exec(`INSERT INTO settle.outbox (message_id, topic, key, headers, body) VALUES ('id', $1, 'headers', '[1]', '')`, topic)
	r.start()
	r.eventually("four to be set aside", func() bool { return r.backlog().SetAside == 4 })
	r.wantBodies("MAIL", "fine")
	if b := r.backlog(); b.Messages.Count != 6 || b.HeldKeys != 0 {
		t.Errorf("backlog %+v, want 6 messages and no key that is retried", b)
	}

	r.exec(`SELECT settle.outbox_drop(outbox_id) FROM settle.outbox_holds WHERE key <> 'retry'`)
	r.wantBodies("MAIL", "fine", "after drop")
	r.reconfigure(r.streamName("MAIL"), func(c *jetstream.StreamConfig) { c.MaxMsgSize = -1 })
	r.exec(`SELECT settle.outbox_retry(outbox_id) FROM settle.outbox_holds`)
	r.wantBodies("MAIL", "fine", "after drop", large, "after retry")
	r.awaitDrained()
}

func TestMessageHeaders(t *testing.T) {
	r := newRig(t)
	command := outgoing.Message{ID: "c1", Topic: r.Namespace.CommandSubject("account", "open", "alice"), Headers: map[string]string{
		"Nats-Expected-Last-Sequence": "99", "nats-rollup": "all", "Nats-Msg-Id": "theirs", "Tenant": "zoë",
	}}
	named := command
	named.Headers = map[string]string{"settle-command-id": "mine"}
	r.enqueue(r.Pool, command, command, named)
	r.start()
	got := r.await(r.Namespace.CommandStream(), 3) // rows that share an id are not repeats of each other
	h := got[0].Header
	if len(h) != 4 || h.Get("Tenant") != "zoë" || h.Get("Settle-Command-Id") != "c1" || h.Get("_watermill_message_uuid") != "c1" ||
		h.Get("Settle-Obligation") == "" {
		t.Errorf("headers %v", h)
	}
	if h := got[2].Header; h.Get("Settle-Command-Id") != "" || h.Get("settle-command-id") != "mine" {
		t.Errorf("the sender's command id was not kept: %v", h)
	}
}

func TestScheduledMessages(t *testing.T) {
	r := newRig(t)
	topic := r.createStream("MAIL")
	timer := func(name string, in time.Duration, body string) outgoing.Message {
		return outgoing.Message{Topic: topic, Timer: name, At: time.Now().Add(in), Body: []byte(body)}
	}
	cancel := func(name string) outgoing.Message { return outgoing.Message{Timer: name, Cancel: true} }
	r.enqueue(r.Pool, timer("far", time.Hour, "far"), timer("moved", time.Hour, "old"), timer("gone", -time.Hour, "gone"),
		timer("locked", 0, "locked"), timer("now", time.Hour, "old"))
	r.enqueue(r.Pool, cancel("gone"), cancel("unknown"), timer("moved", -time.Minute, "new"), timer("", -24*time.Hour, "overdue"),
		timer("brief", 0, "brief"), cancel("brief"), cancel("back"), timer("back", time.Second, "back"),
		outgoing.Message{Topic: topic, Timer: "now", Body: []byte("now")})
	undecided := r.begin()
	r.enqueue(undecided, cancel("locked"))
	r.start()
	r.wantBodies("MAIL", "now", "overdue", "new", "back")
	r.must(undecided.Rollback(t.Context()))
	r.enqueue(r.Pool, timer("", -24*time.Hour, "from before the watermark"))
	r.wantBodies("MAIL", "now", "overdue", "new", "back", "locked", "from before the watermark")
	if got := r.backlog().Scheduled; got != 1 {
		t.Errorf("%d messages are still scheduled, want 1", got)
	}
}

func (r *rig) command(key, body string) outgoing.Message {
	return mail(r.Namespace.CommandSubject("order", "pay", key), key, body)
}

func (r *rig) awaitOwed(want int64) {
	r.t.Helper()
	r.eventually(fmt.Sprint(want, " obligations"), func() bool { return r.number(`SELECT count(*) FROM settle.obligations`) == want })
}

func TestARefusedMessageHoldsUpNoCommandOfItsKey(t *testing.T) {
	r := newRig(t)
	topic, large := r.createStream("MAIL"), strings.Repeat("x", 2<<20)
	r.enqueue(r.Pool, mail(r.topic("NOWHERE"), "held", ""), r.command("held", "1"), mail(topic, "aside", large), r.command("aside", "1"))
	r.start()
	r.eventually("both keys to wait", func() bool { b := r.backlog(); return b.HeldKeys == 1 && b.SetAside == 1 })
	r.enqueue(r.Pool, r.command("held", "2"), r.command("aside", "2"))
	r.awaitOwed(4)

	// A command that is set aside holds up the later commands of its key, and nothing else.
	r.enqueue(r.Pool, r.command("c", large), r.command("c", "1"), mail(topic, "c", "c1"))
	r.wantBodies("MAIL", "c1")
	r.enqueue(r.Pool, r.command("c", "2"), mail(topic, "c", "c2"))
	r.wantBodies("MAIL", "c1", "c2")
	r.awaitOwed(4)
	r.exec(`SELECT settle.outbox_drop(outbox_id) FROM settle.outbox_holds WHERE key LIKE '% c'`)
	r.awaitOwed(6)
	if r.number(`SELECT count(*) FROM (SELECT FROM settle.obligations GROUP BY lane HAVING string_agg(body, '' ORDER BY id) = '12') ordered`) != 3 {
		t.Error("commands have changed places")
	}
}

func TestAHangingPublisherHoldsUpNoCommand(t *testing.T) {
	r := newRig(t)
	called := make(chan struct{}, 1)
	r.enqueue(r.Pool, mail("t", "k", "1"), r.command("a", "1"))
	r.startOn(r.Pool, r.NATS, Config{Publisher: func(context.Context, Message) error {
		called <- struct{}{}
		<-t.Context().Done()
		return nil
	}})
	testenv.Receive(t, "the call", called)
	r.enqueue(r.Pool, r.command("b", "1"))
	r.awaitOwed(2)
	if r.backlog().HeldKeys != 0 {
		t.Error("the commands waited until the relay gave up on the call")
	}
}
