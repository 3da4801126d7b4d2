package topology

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// large fits the default max_payload, and does not as base64.
const large = 900_000

var hub = must.Get(broker.ParseAPI(testenv.HubDomain, ""))

func TestReadingStoredMessagesOverALeafLink(t *testing.T) {
	t.Parallel()
	env, leaf := testenv.BehindLeaf(t, nil)
	ctx, conn, name := t.Context(), leaf.Connect(t), env.Namespace.CommandStream()
	js := hub.Open(conn, jetstream.WithDefaultTimeout(testenv.Patience))
	lookUp := func(js jetstream.JetStream) *jetstream.StreamInfo { return must.Get(js.Stream(ctx, name)).CachedInfo() }
	require.False(t, lookUp(env.JS).Config.AllowDirect, "a stream that is not remote needs no direct reads")
	require.NoError(t, broker.Streams{Namespace: env.Namespace}.Ensure(ctx, js))
	info := lookUp(js)

	largest := int(info.Config.MaxMsgSize)
	env.Send("a.b.small", "")
	env.Send("a.b.large", strings.Repeat("x", large), "Twice", "1", "Twice", "2", jetstream.SubjectHeader, "its own")
	env.Send("a.b."+strings.Repeat("y", 3000), strings.Repeat("x", largest))
	_, err := env.JS.PublishMsg(ctx, env.Message("a.b.c", strings.Repeat("x", int(conn.MaxPayload()))))
	require.ErrorContains(t, err, "exceeds maximum", "with a direct read's headers, this one would not fit")

	for seq := uint64(1); seq <= 3; seq++ {
		want := must.Get(broker.GetStored(ctx, env.JS, lookUp(env.JS), seq))
		for _, got := range []broker.Stored{must.Get(broker.GetStored(ctx, js, info, seq)), must.Get(broker.GetNext(ctx, js, info, seq, "*.part.>"))} {
			require.True(t, bytes.Equal(want.Data, got.Data) && want.Time.Equal(got.Time), "message %d", seq)
			require.Equal(t, []any{seq, want.Subject, must.Get(want.Header())}, []any{got.Sequence, got.Subject, must.Get(got.Header())})
		}
	}
	_, err = broker.GetStored(ctx, js, info, 4)
	require.ErrorIs(t, err, jetstream.ErrMsgNotFound)
	require.Zero(t, leaf.Oversized())

	// What all this avoids. NATS 2.10 does not hold a leaf link to max_payload.
	if strings.HasPrefix(conn.ConnectedServerVersion(), "2.10.") {
		return
	}
	require.NoError(t, conn.PublishRequest(hub.Subject("STREAM.MSG.GET."+name), must.Get(conn.SubscribeSync(nats.NewInbox())).Subject, []byte(`{"seq":2}`)))
	testenv.Eventually(t, "the leader's answer to close the link", func() bool { return leaf.Oversized() > 0 })
}

type (
	note struct {
		N int `json:"n"`
	}
	noted note
)

// The streams are made on the hub with no direct reads, as the first release made them.
func TestAnEmbeddedServiceBehindALeaf(t *testing.T) {
	t.Parallel()
	env, leaf := testenv.BehindLeaf(t, nil)
	ctx := t.Context()
	hooks := must.Get(env.JS.CreateStream(ctx, jetstream.StreamConfig{Name: "HOOKS", Subjects: []string{"hooks"}}))

	var blocked atomic.Bool
	lists := handlers.NewAggregate[struct{}]("list")
	handlers.On[struct{}, noted](lists, "noted", nil)
	add := handlers.CreateOrHandle(lists, "note", func(_ *handlers.Context, _ struct{}, c note) (handlers.Events, error) {
		if blocked.Load() {
			return nil, errors.Unavailable("not yet")
		}
		return handlers.Events{noted(c)}, nil
	})
	source := handlers.NewSource("hooks", "HOOKS", "", func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		add.Send(ctx, "hooked", note{len(m.Body)})
		return nil
	}).FromBeginning()
	serve := func() (stop func()) {
		service := must.Get(settle.New(settle.NewApp(lists, source), settle.Options{
			Pool: env.Pool, NATSURL: leaf.URL(), NATSDomain: testenv.HubDomain, Namespace: string(env.Namespace), Relay: true, Logger: env.Logger,
			MaxBody: large, MaxAttempts: 100_000, BackoffMax: 200 * time.Millisecond,
		}))
		stop = testenv.Serve(t, service.Run)
		testenv.Eventually(t, "readiness", func() bool { return service.Ready() == nil })
		return stop
	}
	notes := func(list string) []string {
		return testenv.Query[string](env, `SELECT data->>'n' FROM settle.events WHERE stream = $1 ORDER BY version`, "list/"+list)
	}

	// More large commands wait behind a failing one than a replica holds in memory.
	stop := serve()
	blocked.Store(true)
	fetches := must.Get(env.NATS.SubscribeSync("$JS.API.DIRECT.GET." + env.Namespace.CommandStream()))
	var want []string
	for n := range 42 {
		want = append(want, strconv.Itoa(n))
		env.Send("list.note.parked", fmt.Sprintf(`{"n":%d}%*s`, n, large-20, ""))
	}
	testenv.Eventually(t, "every delivery", func() bool { return unacked(ctx, env) == len(want) })
	blocked.Store(false)
	env.Drain()
	require.Equal(t, want, notes("parked"))
	fetched, _, _ := fetches.Pending()
	require.Positive(t, fetched, "no command was parked")

	// After a restart, the relay looks at a large stray and at a source's last message, which is large too.
	must.Get(env.JS.Publish(ctx, "hooks", make([]byte, large)))
	env.AwaitRows(1, `settle.events WHERE stream = 'list/hooked'`)
	stop()
	must.Get(env.JS.Publish(ctx, string(env.Namespace)+".evt.stray", make([]byte, large)))
	must.Get(env.JS.Publish(ctx, "hooks", make([]byte, 1)))
	serve()
	env.AwaitRows(2, `settle.events WHERE stream = 'list/hooked'`)
	env.AwaitRows(1, `settle.stray_events`)
	events := must.Get(env.JS.Stream(ctx, env.Namespace.EventStream()))
	testenv.Eventually(t, "the last event", func() bool {
		last, err := events.GetLastMsgForSubject(ctx, string(env.Namespace)+".evt.list.noted.hooked")
		return err == nil && string(last.Data) == `{"n":1}`
	})
	require.Equal(t, []string{strconv.Itoa(large), "1"}, notes("hooked"))
	require.False(t, must.Get(hooks.Info(ctx)).Config.AllowDirect, "a stream that is not Settle's was changed")
	require.Zero(t, leaf.Oversized())
}

func unacked(ctx context.Context, env *testenv.Env) (count int) {
	for info := range must.Get(env.JS.Stream(ctx, env.Namespace.CommandStream())).ListConsumers(ctx).Info() {
		count += info.NumAckPending
	}
	return count
}

func TestADomainOrAPrefixIsChecked(t *testing.T) {
	t.Parallel()
	for given, want := range map[[2]string]string{
		{"", ""}: "$JS.API.INFO", {"hub", ""}: "$JS.hub.API.INFO", {"", "JS.acme.API"}: "JS.acme.API.INFO", {"", "js."}: "js.INFO",
		{"hub", "js"}: "not both", {"a.b", ""}: "one word", {"a\r\nPUB", ""}: "one word", {"*", ""}: "one word",
		{"", "js.>"}: "no space or wildcard", {"", "."}: "no space or wildcard", {"", "a..b"}: "no space or wildcard", {"", "a b"}: "no space or wildcard",
	} {
		api, err := broker.ParseAPI(given[0], given[1])
		if strings.HasSuffix(want, "INFO") {
			require.NoError(t, err)
			require.Equal(t, want, api.Subject("INFO"))
		} else {
			require.ErrorContains(t, err, want, "%q", given)
		}
	}
}
