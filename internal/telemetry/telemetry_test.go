package telemetry_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

var (
	withoutProvider *telemetry.Tracer
	spans           = tracetest.NewSpanRecorder()
)

func TestMain(m *testing.M) {
	withoutProvider = telemetry.Global()
	otel.SetTracerProvider(sdk.NewTracerProvider(sdk.WithSpanProcessor(spans)))
	testenv.Main(m)
}

func TestTracingThatIsOffAllocatesNothing(t *testing.T) {
	ctx, in, record, decision := t.Context(), &engine.Input{}, &event.Record{}, &engine.Decision{}
	allocations := testing.AllocsPerRun(100, func() {
		_, span := withoutProvider.Handle(ctx, nil, in)
		span.End(decision)
		withoutProvider.Publish(record)
	})
	if withoutProvider != nil || allocations != 0 {
		t.Errorf("tracer %v, %v allocations", withoutProvider, allocations)
	}
}

// ancestry names a span and those above it, or as many of them as have ended.
func ancestry(spanID string) string {
	for _, s := range spans.Ended() {
		if s.SpanContext().SpanID().String() == spanID {
			return ancestry(s.Parent().SpanID().String()) + "/" + s.Name()
		}
	}
	return ""
}

func TestOneTraceRunsFromProducerToSubscriber(t *testing.T) {
	env := testenv.New(t)
	log := must.Get(os.Create(filepath.Join(t.TempDir(), "log")))
	defer log.Close()
	running, stop := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() {
		stopped <- settle.Run(running, settle.NewApp(ledger.Aggregate()), settle.Options{
			Pool: env.Pool, NATS: env.NATS, Namespace: string(env.Namespace), Build: "b", Relay: true, Logger: slog.New(slog.NewJSONHandler(log, nil)),
		})
	}()
	defer func() { stop(); must.Get(0, <-stopped) }()

	producer := must.Get(client.New(env.NATS, client.Options{Namespace: string(env.Namespace), VerdictTimeout: testenv.Patience}))
	defer producer.Close()
	open := func(id string) client.Command {
		return client.Command{Aggregate: "account", Name: "open", AggregateID: id, Body: []byte(`{"owner":"private"}`)}
	}
	ctx, request := otel.Tracer("test").Start(t.Context(), "request")
	must.Get(producer.Send(ctx, open("traced")))
	must.Get(producer.Send(t.Context(), open("untraced")))
	if _, err := producer.Send(ctx, client.Command{Aggregate: "account", Name: "open", AggregateID: "bad", Body: []byte(`{"private":1}`)}); err == nil {
		t.Fatal("a bad body was applied")
	}
	request.End()

	subscriber := must.Get(env.JS.OrderedConsumer(t.Context(), env.Namespace.EventStream(), jetstream.OrderedConsumerConfig{}))
	for _, want := range []string{
		"/request/send account.open/process account.open/publish account.opened",
		"/process account.open/publish account.opened",
	} {
		header := must.Get(subscriber.Next(jetstream.FetchMaxWait(testenv.Patience))).Headers().Get("traceparent")
		if parts := strings.Split(header, "-"); len(parts) != 4 || ancestry(parts[2]) != want {
			t.Errorf("an event has traceparent %q, which does not lead to %s", header, want)
		}
	}

	testenv.Eventually(t, "the trace id in the log", func() bool {
		return strings.Contains(string(must.Get(os.ReadFile(log.Name()))), fmt.Sprintf(`"trace_id":"%s"`, request.SpanContext().TraceID()))
	})
	told := string(must.Get(os.ReadFile(log.Name())))
	for _, s := range spans.Ended() {
		told += fmt.Sprintln(s.Name(), s.Status(), s.Events())
		for _, a := range s.Attributes() {
			told += a.Value.AsString()
		}
	}
	if strings.Contains(told, "private") {
		t.Errorf("a body has leaked:\n%s", told)
	}

	replayer := must.Get(replay.New(must.Get(engine.NewRegistry(ledger.Aggregate())), "b", replay.Options{}))
	report := must.Get(replayer.Collect(t.Context(), replay.NewDatabase(env.Pool, env.Schema), replay.Selection{}, 10))
	if !report.OK() || report.ExactMatch < 2 {
		t.Errorf("replay gives %+v", report.Totals)
	}
}
