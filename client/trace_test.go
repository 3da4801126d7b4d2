package client_test

import (
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestTheContextGivesTheTraceparentUnlessAHeaderDoes(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	c := newClient(t, env, env.NATS, client.Options{})
	traced := trace.ContextWithSpanContext(t.Context(),
		trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, TraceFlags: trace.FlagsSampled}))
	own := deposit("a", 1)
	own.Header = nats.Header{"Traceparent": {"own"}}
	must.Get(c.Publish(t.Context(), deposit("a", 1)))
	must.Get(c.Publish(traced, deposit("a", 1)))
	must.Get(c.Publish(traced, own))

	messages := stored(t, env)
	for i, want := range []string{"[] []", "[00-01000000000000000000000000000000-0200000000000000-01] []", "[] [own]"} {
		if got := fmt.Sprint(messages[i].Header["traceparent"], messages[i].Header["Traceparent"]); got != want {
			t.Errorf("command %d has %s, want %s", i, got, want)
		}
	}
}
