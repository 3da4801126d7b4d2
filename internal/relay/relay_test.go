package relay

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

// gather returns the counters and gauges, by name and label values.
func gather(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	t.Helper()
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			name := family.GetName()
			for _, label := range m.GetLabel() {
				name += " " + label.GetValue()
			}
			values[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	return values
}

func value(t *testing.T, c prometheus.Collector) (sum float64) {
	t.Helper()
	registry := prometheus.NewRegistry()
	registry.MustRegister(c)
	for _, v := range gather(t, registry) {
		sum += v
	}
	return sum
}

func TestStandbyTakesOverAndMetricsShowIt(t *testing.T) {
	r := newRig(t)
	leader := r.start()
	first := r.append(2)
	r.wantEvents(first)
	registry := prometheus.NewPedanticRegistry()
	standby := r.startOn(r.Pool, r.NATS, Config{Metrics: registry})
	r.eventually("the standby to be ready", func() bool { return standby.Ready() == nil })
	if standby.Run(t.Context()) == nil {
		t.Error("a second Run was accepted")
	}
	leader.stop()
	r.must(<-leader.done)

	r.wantEvents(first, r.append(3))
	r.addLetters(1, []byte("x"))
	r.enqueue(r.Pool, mail(r.createStream("MAIL"), "a", ""), mail("no..topic", "b", ""))
	r.eventually("the metrics", func() bool {
		m := gather(t, registry)
		return m["settle_relay_leader"] == 1 && m["settle_relay_published_total event"] >= 3 && m["settle_relay_published_total message"] == 1 &&
			m["settle_relay_published_total dead_letter"] == 1 && m["settle_outbox_set_aside"] == 1 &&
			m["settle_outbox_size message"] == 1 && m["settle_outbox_oldest_age_seconds message"] > 0
	})
}

type logBuffer struct {
	mu sync.Mutex
	bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.Buffer.Write(p)
}

func (l *logBuffer) count(phrase string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.String(), phrase)
}

func TestOutagesAreWaitedOut(t *testing.T) {
	r := newRig(t)
	var log logBuffer
	relay, database, natsLink := r.startProxied(Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	topic := r.createStream("MAIL")
	var records []event.Record
	var bodies []string
	for _, outage := range []struct {
		proxy *testenv.Proxy
		code  errors.Code
	}{{database, errors.CodeStorage}, {natsLink, errors.CodeTransport}} {
		outage.proxy.Refuse()
		r.eventually("the relay not to be ready", func() bool { return errors.CodeOf(relay.Ready()) == outage.code })
		records, bodies = append(records, r.append(5)...), append(bodies, string(outage.code))
		r.enqueue(r.Pool, mail(topic, "k", string(outage.code)))
		if outage.proxy == database {
			r.eventually("many failures", func() bool { return value(t, relay.metrics.failures) > 5 })
			if n := log.count("relay is waiting"); n != 1 {
				t.Errorf("the outage was logged %d times", n)
			}
		}
		r.must(relay.Alive())
		outage.proxy.Resume()
		r.wantEvents(records)
		r.wantBodies("MAIL", bodies...)
		r.eventually("the relay to be ready", func() bool { return relay.Ready() == nil })
	}
	relay.conn.Close()
	if relay.Alive() == nil {
		t.Error("the relay is alive with a closed connection")
	}
}

func TestStuckWorkerIsNotAlive(t *testing.T) {
	var term term
	now := time.Now()
	term.addWorker("resting", 0, nil)
	term.addWorker("working", 0, nil).stepping.Store(&now)
	if early, late := term.stuck(now.Add(time.Minute)), term.stuck(now.Add(time.Hour)); early != nil || !strings.Contains(text(late), "working") {
		t.Errorf("after a minute: %v; after an hour: %v", early, late)
	}
}

func TestAbandonedTransactionOfItsOwnDoesNotBlockTheRelay(t *testing.T) {
	r := newRig(t)
	_, err := r.begin().Exec(t.Context(), r.Schema.SQL(`SELECT settle.take_turn('settle.event_log')`))
	r.must(err)
	r.start()
	r.wantEvents(r.append(1))
}

func TestFormerLeaderCannotWrite(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	r.wantEvents(r.append(1))
	former := relay.term.Load()
	relay.stop()
	r.append(1)
	if _, err := former.sequence(t.Context()); errors.CodeOf(err) != errors.CodeLockExpired {
		t.Errorf("got %v, want lock_expired", err)
	}
	err := former.write(t.Context(), "", func(b *pgx.Batch) { b.Queue(r.Schema.SQL(`DELETE FROM settle.event_outbox`)) })
	if err == nil || r.number(`SELECT count(*) FROM settle.event_outbox`) != 1 {
		t.Errorf("a write under an old epoch took effect (%v)", err)
	}
}

func TestEveryQueryModeThatAPoolerNeeds(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"exec", "cache_describe"} {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t)
			separator := "?"
			if strings.Contains(r.DatabaseURL, "?") {
				separator = "&"
			}
			pool, err := postgres.Open(t.Context(), r.DatabaseURL+separator+"default_query_exec_mode="+mode, "test")
			r.must(err)
			t.Cleanup(pool.Close)
			r.enqueue(pool, mail(r.topic("MAIL"), "k", "now"), outgoing.Message{Topic: r.topic("MAIL"), Key: "k", At: time.Now(), Timer: "t"})
			r.addLetters(1, []byte("x"))
			relay := r.startOn(pool, r.NATS, Config{})
			r.wantEvents(r.append(2))
			r.wantLetters("malformed.1 first")
			r.eventually("a hold", func() bool { return r.backlog().HeldKeys == 1 })
			r.createStream("MAIL")
			r.wantBodies("MAIL", "now", "")
			r.eventually("a watermark", func() bool { t := relay.term.Load(); return t != nil && t.eventWatermark.get() > 0 })
			_, err = ReadBacklog(t.Context(), pool, r.JS, r.Namespace)
			r.must(err)
		})
	}
}

// A recorder is a destination that keeps "topic key body", unless fail objects.
type recorder struct {
	fail func(Message) error
	mu   sync.Mutex
	got  []string
}

func (p *recorder) publish(_ context.Context, m Message) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fail != nil {
		if err := p.fail(m); err != nil {
			return err
		}
	}
	p.got = append(p.got, m.Topic+" "+m.Key+" "+m.Headers["Settle-Aggregate-Version"]+string(m.Body))
	return nil
}

func (r *rig) wantRecorded(p *recorder, want ...string) {
	r.t.Helper()
	var got []string
	r.eventually("the publisher's messages", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		got = slices.Clone(p.got)
		return len(got) >= len(want)
	})
	if !slices.Equal(got, want) {
		r.t.Fatalf("got %q, want %q", got, want)
	}
}

func TestOtherDestinationWithoutNATS(t *testing.T) {
	r := newRig(t)
	tries := 0
	p := &recorder{fail: func(m Message) error {
		switch string(m.Body) {
		case "never":
			return errors.Transport(errors.Permanent, "", errors.New("no"))
		case "2":
			tries++
			switch tries {
			case 1:
				panic("a bug")
			case 2:
				return errors.New("later")
			}
		}
		return nil
	}}
	r.enqueue(r.Pool, mail("t", "k", "1"), mail("t", "bad", "never"), mail("t", "k", "2"), mail("u", "k", "3"))
	r.startOn(r.Pool, nil, Config{Publisher: p.publish})
	r.wantRecorded(p, "t k 1", "t k 2", "u k 3")
	r.eventually("one to be set aside", func() bool { return r.backlog().SetAside == 1 })
}

func TestOwnSubjectsStayWithNATSAndEventsGoToBoth(t *testing.T) {
	r := newRig(t)
	refused := false
	p := &recorder{fail: func(m Message) error {
		if m.Headers["Settle-Aggregate-Version"] == "2" && !refused {
			refused = true
			return errors.New("later")
		}
		return nil
	}}
	config := Config{Publisher: p.publish, EventTopic: func(e event.Record) string {
		if e.Stream.ID == "private" {
			return ""
		}
		return "events"
	}}
	relay := r.startOn(r.Pool, r.NATS, config)
	r.enqueue(r.Pool, mail(r.Namespace.CommandSubject("account", "open", "a"), "k", "{}"), mail("t", "k", "mine"))
	r.await(r.Namespace.CommandStream(), 1)
	r.wantRecorded(p, "t k mine")
	r.wantEvents(r.store(r.Pool, r.records(6, "a", "private")))
	const data = `{"amount":1}`
	r.wantRecorded(p, "t k mine", "events account/a 1"+data, "events account/a 2"+data, "events account/a 3"+data)
	r.eventually("the cursor to be saved", func() bool { return r.number(`SELECT forwarded FROM settle.relay_state`) == 6 })
	relay.stop()

	successor := &recorder{}
	config.Publisher = successor.publish
	r.startOn(r.Pool, nil, config)
	r.store(r.Pool, r.records(1, "a"))
	r.wantRecorded(successor, "events account/a 4"+data)
}

func TestHangingPublisherDoesNotBlockShutdown(t *testing.T) {
	r := newRig(t)
	called := make(chan struct{}, 1)
	hang, release := context.WithCancel(t.Context())
	defer release()
	r.enqueue(r.Pool, mail("t", "k", "1"))
	relay := r.startOn(r.Pool, nil, Config{Publisher: func(context.Context, Message) error {
		called <- struct{}{}
		<-hang.Done()
		return nil
	}})
	testenv.Receive(t, "the call", called)
	relay.stop()
	if got := r.backlog().Messages.Count; got != 1 {
		t.Errorf("%d messages are left, want the unconfirmed one", got)
	}
}
