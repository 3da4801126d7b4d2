package relay

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestEventsHaveTheContractsHeaders(t *testing.T) {
	r := newRig(t)
	records := r.records(1, "zoë.b\r\nX: 1")
	e := &records[0]
	e.SchemaVersion, e.Time, e.Data = 2, time.Date(2030, 1, 2, 3, 4, 5, 6000, time.UTC), json.RawMessage(`{"b": "\u0000", "a": 1}`)
	e.Metadata = event.Metadata{CommandID: "c\n1", CorrelationID: "order 7", CausationID: "cause", Traceparent: "00-1-2-01"}
	r.store(r.Pool, records)
	plain := r.append(1)
	r.start()
	r.wantEvents(records, plain)

	messages := r.contents(r.Namespace.EventStream())
	if want := string(r.Namespace) + ".evt.account.deposited.zoë%2Eb%0D%0AX:%201"; messages[0].Subject != want {
		t.Errorf("subject %q, want %q", messages[0].Subject, want)
	}
	got, id := map[string]string{}, e.ID.String()
	for name, values := range messages[0].Header {
		got[name] = strings.Join(values, ",")
	}
	delete(got, jetstream.ExpectedLastSeqHeader) // some servers keep it
	want := map[string]string{
		"ce-specversion": "1.0", "ce-id": id, "ce-source": "/" + string(r.Namespace), "ce-type": "account.deposited",
		"ce-subject": "zo%C3%AB.b%0D%0AX:%201", "ce-time": "2030-01-02T03:04:05.000006Z", "content-type": "application/json",
		"ce-datacontenttype": "application/json",
		"Nats-Msg-Id":        id, "_watermill_message_uuid": id, "Settle-Aggregate-Version": "1", "Settle-Event-Version": "2",
		"Settle-Command-Id": `c\n1`, "Settle-Correlation-Id": "order 7", "Settle-Causation-Id": "cause", "traceparent": "00-1-2-01",
	}
	if !maps.Equal(got, want) {
		t.Errorf("headers\n got %v\nwant %v", got, want)
	}
	if h := messages[1].Header; h.Get("Settle-Event-Version") != "" || h.Get("traceparent") != "" {
		t.Errorf("the next event took over headers: %v", h)
	}
}

func TestAppendsOfAnySizeKeepTheirOrder(t *testing.T) {
	r := newRig(t)
	large := r.records(12, "dave")
	for i := range large {
		large[i].Data = json.RawMessage(`"` + strings.Repeat("x", 500<<10) + `"`)
	}
	parts := [][]event.Record{r.append(1), r.store(r.Pool, large), r.append(2*eventlog.MaxBatch + 1), r.append(2)}
	r.start()
	r.wantEvents(parts...)

	reader := eventlog.Reader{DB: r.Pool, Schema: r.Schema}
	batch, err := reader.Read(t.Context(), 1, 100, nil)
	if err != nil || len(batch) != 9 {
		t.Errorf("a batch took %d events of 500 KiB (%v), want the 9 that reach the limit", len(batch), err)
	}
}

func TestLowerIDThatCommitsLateIsPublished(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	topic := r.createStream("MAIL")
	slow := r.begin()
	late := r.store(slow, r.records(1, "slow"))
	r.enqueue(slow, mail(topic, "slow", "late"))
	early := r.append(3)
	r.enqueue(r.Pool, mail(topic, "quick", "early"))
	r.wantEvents(early)
	r.wantBodies("MAIL", "early")

	// Give the watermarks every chance to pass the open transaction's rows.
	term := relay.term.Load()
	for _, live := range []*watermark{term.eventWatermark, term.messageWatermark} {
		f := &watermark{table: live.table, lowest: live.lowest}
		f.saw(2)
		for range 3 {
			r.must(term.raise(t.Context(), f))
		}
		if f.get() > 1 {
			t.Fatalf("the watermark of %s rose to %d past an uncommitted row", f.table, f.get())
		}
	}
	r.must(slow.Commit(t.Context()))
	r.wantEvents(early, late)
	r.wantBodies("MAIL", "early", "late")
}

func TestStreamThatRefusesWritesMidBatch(t *testing.T) {
	r := newRig(t)
	name := r.Namespace.EventStream()
	// The limit is in bytes, so the small events behind the large one would fit.
	r.reconfigure(name, func(c *jetstream.StreamConfig) { c.MaxBytes, c.Discard = 100<<10, jetstream.DiscardNew })
	records := r.records(50, "alice", "bob")
	records[20].Data = json.RawMessage(`"` + strings.Repeat("x", 200<<10) + `"`)
	r.store(r.Pool, records)
	relay := r.start()
	r.eventually("the refusal to show", func() bool { return strings.Contains(text(relay.Ready()), "maximum bytes") })
	r.wantEvents(records[:20])
	if got := r.backlog().Events; got.Count != 30 || got.OldestSeconds <= 0 || relay.Alive() != nil {
		t.Errorf("backlog %+v, alive %v; want 30 events and a live relay", got, relay.Alive())
	}
	r.enqueue(r.Pool, mail(r.createStream("MAIL"), "k", "flows"))
	r.wantBodies("MAIL", "flows")

	r.reconfigure(name, func(c *jetstream.StreamConfig) { c.MaxBytes = -1 })
	r.wantEvents(records)
	r.eventually("the relay to be ready", func() bool { return relay.Ready() == nil })
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// forgetIDs shortens the duplicate window to the least that NATS allows.
func (r *rig) forgetIDs() {
	r.reconfigure(r.Namespace.EventStream(), func(c *jetstream.StreamConfig) { c.Duplicates = 100 * time.Millisecond })
}

func TestRelayThatDiesAfterPublishingCausesNoDuplicates(t *testing.T) {
	r := newRig(t)
	r.forgetIDs()
	dying, database, natsLink := r.startProxied(Config{})
	natsLink.Intercept(func(d testenv.Direction, chunk []byte) testenv.Action {
		if d == testenv.ToClient && bytes.Contains(chunk, []byte(`"seq":`)) && !bytes.Contains(chunk, []byte(`"seq":1}`)) { // the first goes alone
			return testenv.Drop
		}
		return testenv.Pass
	})
	first := r.append(30)
	r.wantEvents(first)
	database.Refuse()
	natsLink.Refuse()
	dying.stop() // it cannot give the lease up, so its successor waits far longer than the window

	second := r.append(30)
	r.start()
	r.wantEvents(first, second)
}

// freezeAt stops a relay's traffic from its first publish under a subject
// prefix. Thaw delivers that traffic, and returns when NATS has processed it.
func (r *rig) freezeAt(prefix string) (frozen <-chan struct{}, thaw func()) {
	relay, database, natsLink := r.startProxied(Config{})
	reached := make(chan struct{})
	thawed, release := context.WithCancel(r.t.Context())
	var once atomic.Bool
	natsLink.Intercept(func(d testenv.Direction, chunk []byte) testenv.Action {
		if d == testenv.ToServer && bytes.HasPrefix(chunk, []byte("HPUB "+string(r.Namespace)+prefix)) && !once.Swap(true) {
			database.Stall()
			close(reached)
			<-thawed.Done()
		}
		return testenv.Pass
	})
	return reached, func() {
		release()
		database.Resume()
		r.must(relay.conn.FlushTimeout(testenv.Patience))
		r.eventually("the thawed relay to stand by", func() bool { return relay.term.Load() == nil })
		relay.stop()
	}
}

func TestRelayFrozenBeforePublishingAddsNothingWhenItThaws(t *testing.T) {
	r := newRig(t)
	r.forgetIDs()
	frozen, thaw := r.freezeAt(".evt.")
	first := r.append(30)
	testenv.Receive(t, "the freeze", frozen)
	r.start()
	second := r.append(30)
	r.wantEvents(first, second)
	thaw()
	r.wantEvents(first, second, r.append(1))
}

func TestLostPublishAndLostCommitAnswer(t *testing.T) {
	r := newRig(t)
	_, database, natsLink := r.startProxied(Config{})
	first := r.append(1)
	r.wantEvents(first)
	records := r.records(20, "alice")
	dropped := natsLink.Once(testenv.ToServer, records[10].ID.String(), testenv.Drop)
	cut := database.Once(testenv.ToClient, "COMMIT", testenv.CutBefore)
	r.store(r.Pool, records)
	testenv.Receive(t, "the cut", cut)
	testenv.Receive(t, "the drop", dropped)
	r.wantEvents(first, records)
}

func TestLostTailIsPublishedAgain(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	records := r.append(40)
	r.wantEvents(records)
	relay.stop()

	// A stream that starts at 26 and is empty is one that ends at 25.
	config := broker.Streams{Namespace: r.Namespace}.Events()
	config.FirstSeq = 26
	r.must(r.JS.DeleteStream(t.Context(), config.Name))
	_, err := r.JS.CreateStream(t.Context(), config)
	r.must(err)
	r.start()
	for i, m := range r.await(config.Name, 15) {
		if m.Sequence != uint64(26+i) || m.Header.Get("ce-id") != records[25+i].ID.String() {
			t.Fatalf("sequence %d holds %v", m.Sequence, m.Header)
		}
	}
	r.recreate(config.Name)
	r.wantEvents(records)
}

func TestDeletedStreamIsCreatedIfAllowed(t *testing.T) {
	r := newRig(t)
	r.startOn(r.Pool, r.NATS, Config{EnsureStreams: func(ctx context.Context) error {
		return broker.Streams{Namespace: r.Namespace}.Ensure(ctx, r.JS)
	}})
	records := r.append(5)
	r.wantEvents(records)
	r.must(r.JS.DeleteStream(t.Context(), r.Namespace.EventStream()))
	r.wantEvents(records)
}

func TestStreamsAreNeededOnlyOnceUsed(t *testing.T) {
	r := newRig(t)
	r.must(r.JS.DeleteStream(t.Context(), r.Namespace.EventStream()))
	r.must(r.JS.DeleteStream(t.Context(), r.Namespace.DeadLetterStream()))
	relay := r.start()
	r.enqueue(r.Pool, mail(r.createStream("MAIL"), "k", "hello"))
	r.wantBodies("MAIL", "hello")
	r.eventually("the relay to be ready", func() bool { return relay.Ready() == nil })
	records := r.append(1)
	r.eventually("advice", func() bool { return strings.Contains(text(relay.Ready()), "consumer migrate") })
	r.must(broker.Streams{Namespace: r.Namespace}.Ensure(t.Context(), r.JS))
	r.wantEvents(records)
}

func TestEventsThatShareAnIDDoNotBlockTheStream(t *testing.T) {
	r := newRig(t)
	records := r.records(5, "alice")
	records[3].ID = records[1].ID
	r.store(r.Pool, records)
	r.start()
	r.wantEvents(records)
}

func (r *rig) wantHalt(relay *running, phrase string) {
	r.t.Helper()
	for _, err := range []error{testenv.Receive(r.t, "the relay to stop", relay.done), CheckNotAhead(r.t.Context(), r.Pool, r.JS, r.Namespace)} {
		if errors.CodeOf(err) != errors.CodeInvalidState || !strings.Contains(err.Error(), phrase) || !strings.Contains(err.Error(), "consumer reconcile") {
			r.t.Fatalf("got %v, want invalid_state with %q and advice", err, phrase)
		}
	}
}

func TestALeaseThatTheDatabaseHasLostStopsTheRelay(t *testing.T) {
	r := newRig(t)
	_, err := r.handle(r.Namespace.CommandStream()).CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "p0_e7_ABCD"})
	r.must(err)
	_, err = r.JS.Publish(t.Context(), r.Namespace.DeadLetterSubject("rejected", 1), nil)
	r.must(err)
	r.wantHalt(r.start(), "is ahead of PostgreSQL")
	r.wantLetters("rejected.1 ") // the only record of a letter that PostgreSQL has lost
}

func TestRestoredDatabaseStopsTheRelay(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	kept := r.append(3)
	r.wantEvents(kept, r.append(3))
	r.must(CheckNotAhead(t.Context(), r.Pool, r.JS, r.Namespace))
	r.must(r.handle(r.Namespace.EventStream()).Purge(t.Context())) // no last message is left to give it away

	r.exec(`DELETE FROM settle.event_log WHERE last_position > 3`)
	later := r.append(10)
	r.wantHalt(relay, "is ahead of PostgreSQL")
	_, err := r.JS.Publish(t.Context(), r.Namespace.DeadLetterSubject("rejected", 1), nil)
	r.must(err)
	r.wantHalt(r.start(), "is ahead of PostgreSQL")
	r.wantLetters("rejected.1 ") // the only record of a letter that PostgreSQL has lost

	r.recreate(r.Namespace.EventStream())
	r.start()
	r.wantEvents(kept, later)
}

// wantEventsAmongStrays is wantEvents for a stream that has other messages too, on the subjects that end in "stray".
func (r *rig) wantEventsAmongStrays(parts ...[]event.Record) {
	r.t.Helper()
	want := postgres.Column(slices.Concat(parts...), func(e *event.Record) string { return e.ID.String() })
	r.eventually("each event once and in order", func() bool {
		var got []string
		for _, m := range r.contents(r.Namespace.EventStream()) {
			if !strings.HasSuffix(m.Subject, "stray") {
				got = append(got, m.Header.Get("ce-id"))
			}
		}
		return slices.Equal(got, want)
	})
}

func (r *rig) publishStray(header nats.Header) error {
	_, err := r.JS.PublishMsg(r.t.Context(), &nats.Msg{Subject: string(r.Namespace) + ".evt.account.opened.stray", Header: header, Data: []byte("{}")})
	return err
}

func TestStraysAreKeptAndStopNothing(t *testing.T) {
	r := newRig(t)
	r.must(r.publishStray(nil))
	relay := r.start()
	first := r.append(3)
	r.wantEventsAmongStrays(first)
	copied := r.contents(r.Namespace.EventStream())[1].Header
	copied.Del(jetstream.ExpectedLastSeqHeader)
	copied.Del(jetstream.MsgIDHeader)
	r.must(r.publishStray(copied))
	second := r.append(3)
	r.wantEventsAmongStrays(first, second)

	relay.stop()
	r.must(errors.Join(r.publishStray(nil), r.publishStray(nats.Header{"ce-id": {"x"}})))
	r.must(CheckNotAhead(t.Context(), r.Pool, r.JS, r.Namespace))
	third := r.append(3)
	r.start()
	r.wantEventsAmongStrays(first, second, third)
	if kept, waiting := r.number(`SELECT count(*) FROM settle.stray_events WHERE body = '{}'`), r.backlog().Events.Count; kept != 4 || waiting != 0 {
		t.Errorf("%d strays are kept and %d events wait, want 4 and 0", kept, waiting)
	}
	if last := lastSequence(r.handle(r.Namespace.EventStream())); last != 9+4 {
		t.Errorf("the stream ends at %d: an event was stored twice", last)
	}

	r.must(r.JS.DeleteStream(t.Context(), r.Namespace.EventStream()))
	r.wantEvents(first, second, third)
}

func TestStrayInsideABatchDisplacesNoEvent(t *testing.T) {
	r := newRig(t)
	_, _, natsLink := r.startProxied(Config{})
	records := r.records(10, "alice")
	for i := range records { // so large that the proxy passes them one by one
		records[i].Data = json.RawMessage(`"` + strings.Repeat("x", 100<<10) + `"`)
	}
	var once sync.Once
	natsLink.Intercept(func(d testenv.Direction, chunk []byte) testenv.Action {
		if d == testenv.ToServer && bytes.Contains(chunk, []byte(records[5].ID.String())) {
			once.Do(func() {
				if err := r.publishStray(nil); err != nil {
					t.Error(err)
				}
			})
		}
		return testenv.Pass
	})
	r.store(r.Pool, records)
	r.wantEventsAmongStrays(records, r.append(2))
}

func TestDeletedStraySwallowsNoEvent(t *testing.T) {
	r := newRig(t)
	relay, stream := r.start(), r.handle(r.Namespace.EventStream())
	first := r.append(3)
	r.wantEvents(first)
	relay.stop()

	// The gaps at 1, which has an event behind it, and at 3, which an erasure explains, are events. That at 4 is not.
	r.exec(`
		WITH erasure AS (INSERT INTO settle.erasures (subject, actor, finished_at) VALUES ('account/carol', 'test', now()) RETURNING id)
		INSERT INTO settle.erased_streams (erasure, stream, version, events) SELECT id, 'account/carol', 1, '{}' FROM erasure`)
	second := r.append(2)
	r.exec(`WITH claimed AS (DELETE FROM settle.event_outbox RETURNING *)
		INSERT INTO settle.event_log (last_position, streams, versions) SELECT 5, streams, versions FROM claimed`)
	r.must(r.publishStray(nil))
	for _, sequence := range []uint64{1, 3, 4} {
		r.must(stream.DeleteMsg(t.Context(), sequence))
	}
	r.start()
	r.wantEventsAmongStrays(first[1:2], second)
}

func TestRestoredDatabaseIsNoticedBehindAStray(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	r.wantEvents(r.append(3), r.append(3))
	relay.stop()
	r.must(r.publishStray(nil))
	r.exec(`DELETE FROM settle.event_log WHERE last_position > 3; DELETE FROM settle.events WHERE version > 1`)
	r.wantHalt(r.start(), "is ahead of PostgreSQL")
}

// Any replica may answer a direct read, and one that lags would pass for a stream
// whose message has aged out.
func TestTheCheckOfTheStreamAsksItsLeader(t *testing.T) {
	r := newRig(t)
	name := r.Namespace.EventStream()
	r.reconfigure(name, func(c *jetstream.StreamConfig) { c.AllowDirect = true })
	r.start()
	r.wantEvents(r.append(1))
	direct, err := r.NATS.SubscribeSync("$JS.API.DIRECT.GET." + name)
	r.must(err)
	r.must(CheckNotAhead(t.Context(), r.Pool, r.JS, r.Namespace))
	r.must(r.NATS.Flush())
	if reads, _, _ := direct.Pending(); reads > 0 {
		t.Errorf("the check made %d direct reads", reads)
	}
}

func TestWakeUpSendsAnEventWithoutPolling(t *testing.T) {
	r := newRig(t)
	r.startWithoutPolling()
	records := r.append(1)
	r.wantEvents(records)
	for _, body := range []string{"", "events", "events -1", "anything else"} {
		records = append(records, r.append(1)...)
		r.must(r.NATS.Publish(outgoing.WakeSubject(r.Namespace), []byte(body)))
		r.wantEvents(records)
	}
}
