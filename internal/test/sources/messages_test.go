package sources

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func (r *rig) operate(f translate, request deadletter.Request) deadletter.Report {
	r.T.Helper()
	letters := deadletter.New(deadletter.Config{Namespace: r.Namespace, Pool: r.Pool, NATS: r.NATS, Registry: r.registry(r.source(f))})
	request.Actor = "test"
	operation := &deadletter.Operation{Request: request}
	r.Check(letters.Run(r.T.Context(), operation))
	return operation.Report()
}

func TestLaterMessagesWaitForOneThatIsRetried(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	var mended atomic.Bool
	flaky := r.source(func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		if string(m.Body) == "a 2" && !mended.Load() {
			return errors.Unavailable("the directory is down")
		}
		return r.translate(ctx, m)
	})
	r.consumer(flaky)
	r.consumer(flaky)
	r.relay()
	r.relay()
	r.publish("a 1", "ping", "a 2")
	r.publishTo("pay.bank", "a 3", nil)
	r.publishTo("mail.sent", "a unmatched", nil)
	r.awaitStatus("the failure to show", func(s source.Status) bool {
		return s.Taken == 2 && strings.Contains(s.Failure, "the directory is down")
	})
	if verdict := r.Ask("list.write.b", `{"text":"direct"}`); verdict.Outcome != "applied" {
		t.Fatalf("a command beside the source: %+v", verdict)
	}
	r.expect("a", "1")
	mended.Store(true)
	r.publish("a 4")
	r.expect("a", "1", "2", "3", "4")
}

func TestARefusedMessageStepsAsideAndCanBeRedriven(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	var mended atomic.Bool
	f := func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		switch {
		case m.Subject == "" || m.Sequence == 0 || m.Time.IsZero():
			return errors.Invalid("the message has lost its origin")
		case string(m.Body) == "a flaky" && !mended.Load():
			r.write.Send(ctx, "a", write{"from a failed attempt"})
			return errors.New("try again")
		case string(m.Body) == "a panic" && !mended.Load():
			panic("oh")
		}
		return r.translate(ctx, m)
	}
	r.consumer(r.source(f))
	r.relay()
	r.publish("a flaky", "a panic", "nonsense", "a 1")
	r.expect("a", "1")
	got := testenv.Query[string](r.Env, `SELECT concat_ws(' ', convert_from(body, 'UTF8'), code, attempts) FROM settle.dead_letters ORDER BY id`)
	if want := []string{"a flaky other 3", "a panic panic 1", "nonsense invalid 1"}; !slices.Equal(got, want) {
		t.Fatalf("the dead letters are %q", got)
	}

	mended.Store(true)
	if report := r.operate(f, deadletter.Request{Verb: deadletter.Repair, Filter: deadletter.Filter{IDs: []int64{3}}, Overtake: true}); r.Count(`settle.dead_letter_actions`) > 0 {
		t.Fatalf("a repair guessed at another team's message: %+v", report)
	}
	r.operate(f, deadletter.Request{Verb: deadletter.Redrive, Filter: deadletter.Filter{IDs: []int64{1, 2}}})
	r.expect("a", "1", "flaky", "panic")
	r.operate(f, deadletter.Request{Verb: deadletter.Redrive, Filter: deadletter.Filter{IDs: []int64{3}}, Edit: deadletter.Edit{Body: deadletter.Bytes("a edited")}})
	r.expect("a", "1", "flaky", "panic", "edited")
	r.AwaitRows(3, `settle.dead_letters WHERE status = 'resolved'`)
}

func TestAnyBytesReachTheFunctionAsTheyAre(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	seen := make(chan handlers.SourceMessage, 100)
	r.consumer(r.source(func(_ *handlers.SourceContext, m handlers.SourceMessage) error {
		seen <- m
		return nil
	}))
	r.relay()
	cloudEvent := `{"specversion":"1.0","id":"1","source":"/pay","type":"paid","data":{"n":1}}`
	for i, m := range []nats.Msg{
		{Subject: "pay.caf\xe9.100%25", Data: []byte("\x00\xff\r\n")},
		{Subject: "pay.é", Header: nats.Header{"Status": {"404"}}},
		{Subject: "pay.a", Data: []byte(cloudEvent), Header: nats.Header{"Content-Type": {"application/cloudevents+json"}}},
		{Subject: "pay.b", Data: []byte(cloudEvent)},
		{Subject: "pay.c", Data: bytes.Repeat([]byte{0xfe}, 512<<10)},
		{Subject: "pay.d", Header: nats.Header{"Settle-Command-Id": {"same"}, "Settle-Expected-Version": {"x"}, "Settle-Source-Subject": {"forged"}}},
		{Subject: "pay.e", Header: nats.Header{"Settle-Command-Id": {"same"}, "Settle-Source-Problem": {"forged"}}},
	} {
		r.publishTo(m.Subject, string(m.Data), m.Header)
		got := testenv.Receive(t, m.Subject, seen)
		if got.Subject != r.prefix+"."+m.Subject || !bytes.Equal(got.Body, m.Data) || got.Sequence != uint64(i+1) {
			t.Errorf("%q came as message %d, %q, with the body %.40q", m.Subject, got.Sequence, got.Subject, got.Body)
		}
	}
}

func TestAMessageOverALimitIsDeadLetteredWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate), handlers.AllowHeaders("Tenant"))
	r.relay()
	largest := "a " + strings.Repeat("x", int(r.NATS.MaxPayload())-2)
	r.publish(largest)
	r.publishTo("pay.card", "a long header", nats.Header{"Tenant": {strings.Repeat("t", 20<<10)}})
	r.publishTo("pay.card", "a two tenants", nats.Header{"Tenant": {"one", "two"}})
	r.publish("a 1")
	r.expect("a", "1")
	if r.Count(`settle.dead_letters WHERE code = 'too_large' AND body = $1`, []byte(largest)) != 1 ||
		r.Count(`settle.dead_letters WHERE code = 'invalid' AND message LIKE '%header Tenant%'`) != 2 {
		t.Fatalf("the dead letters are %q", testenv.Query[string](r.Env, `SELECT message FROM settle.dead_letters`))
	}
}

func TestOnlyAllowedHeadersAreKept(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(handlers.CarryHeaders("Tenant"), r.source(func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		if string(m.Body) == "pry" {
			m.Header("Authorization")
		}
		r.write.Send(ctx, "a", write{m.Header("tenant") + " " + m.Header("CE-Type")})
		return nil
	}))
	r.relay()
	header := nats.Header{"Authorization": {"Bearer hunter2"}, "TENANT": {"acme"}, "ce-type": {"paid"}, "Settle-Correlation-Id": {"order-7"}}
	r.publishTo("pay.card", "pry", header)
	r.publishTo("pay.card", "", header)
	r.expect("a", "acme paid")
	if r.Count(`settle.events WHERE correlation_id = 'order-7' AND headers->>'Tenant' = 'acme'`) != 1 || r.Count(`settle.dead_letters WHERE message LIKE '%AllowHeaders%'`) != 1 {
		t.Error("the correlation id or the tenant was dropped, or asking for a credential went unnoticed")
	}
	if r.Count(`settle.dead_letters WHERE position('hunter2' IN headers) > 0`)+r.Count(`settle.journal WHERE detail::text LIKE '%hunter2%'`) > 0 {
		t.Error("a credential was stored")
	}
}

func TestAMessageThatItsPublisherSendsAgainTakesEffectOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate))
	r.relay()
	id := nats.Header{"ce-id": {"1"}, "ce-source": {"/pay"}}
	r.publishTo("pay.card", "a 1", id)
	r.publishTo("pay.card", "a 1", id)
	r.publishTo("pay.card", "a other content", id)
	r.publish("a no id", "a no id", "a end")
	r.expect("a", "1", "other content", "no id", "no id", "end")
}

func TestAProducerCannotFeedASource(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate))
	r.relay()
	if verdict := r.Ask("hooks.message."+r.stream, "a forged"); verdict.Error == nil || verdict.Error.Code != errors.CodeUnauthorized {
		t.Fatalf("the verdict is %+v", verdict)
	}
	r.publish("a 1")
	r.expect("a", "1")
}

func TestAPausedSourceLeavesItsBacklogInTheStream(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate))()
	must.Get(status.Pause(t.Context(), r.Pool, r.Namespace, "hooks", "test"))
	r.consumer(r.source(r.translate))
	r.relay()
	const total = 3000
	var want []string
	for i := range total {
		body := "ping"
		if i%10 == 9 {
			want = append(want, fmt.Sprint(i))
			body = fmt.Sprint("a ", i)
		}
		must.Get(r.JS.PublishAsync(r.prefix+".pay.card", []byte(body), jetstream.WithStallWait(time.Minute)))
	}
	s := r.awaitStatus("the window to fill", func(s source.Status) bool { return s.Unread != nil && s.Taken >= 2000 && s.Taken+*s.Unread == total })
	if *s.Unread == 0 || r.Count(`settle.journal`) > 0 {
		t.Fatalf("the pause held nothing back: %+v", s)
	}
	must.Get(status.Resume(t.Context(), r.Pool, r.Namespace, "hooks"))
	r.expect("a", want...)
}

func BenchmarkSource(b *testing.B) {
	r := newRig(b)
	r.createStream(jetstream.StreamConfig{})
	for i := range b.N {
		must.Get(r.JS.PublishAsync(r.prefix+".pay.card", fmt.Appendf(nil, "list%d %d", i%1000, i), jetstream.WithStallWait(time.Minute)))
	}
	<-r.JS.PublishAsyncComplete()
	r.consumer(r.source(r.translate).FromBeginning())
	b.ResetTimer()
	r.relay()
	for testenv.Query[int](r.Env, `SELECT coalesce(sum(version), 0) FROM settle.streams`)[0] < b.N {
		time.Sleep(50 * time.Millisecond)
	}
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "messages/s")
}
