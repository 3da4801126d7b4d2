package outbox_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A service has an outbox, a running relay, and a stream under topic.
type service struct {
	*testenv.Env
	box    *outbox.Outbox
	topic  string
	stream jetstream.Stream
}

func newService(t *testing.T) *service {
	t.Helper()
	t.Parallel()
	env := testenv.New(t)
	namespace := string(env.Namespace)
	box, err := outbox.New(outbox.Options{Namespace: namespace})
	require.NoError(t, err)
	s := &service{Env: env, box: box, topic: "app." + namespace}
	s.stream, err = env.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: namespace, Subjects: []string{s.topic, s.topic + ".>"}})
	require.NoError(t, err)
	relay := start.Relay(env)
	testenv.Eventually(t, "the relay", func() bool { return relay.Ready() == nil && relay.Alive() == nil })
	return s
}

func (s *service) begin(t *testing.T) pgx.Tx {
	t.Helper()
	tx, err := s.Pool.Begin(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

// want waits for the message at a sequence, and checks its body.
func (s *service) want(t *testing.T, sequence uint64, body string) (m *jetstream.RawStreamMsg) {
	t.Helper()
	testenv.Eventually(t, "the message "+body, func() bool {
		var err error
		m, err = s.stream.GetMsg(t.Context(), sequence)
		return err == nil
	})
	if string(m.Data) != body {
		t.Fatalf("message %d is %q, want %q", sequence, m.Data, body)
	}
	return m
}

func TestOnlyCommittedMessagesArePublished(t *testing.T) {
	s, ctx := newService(t), t.Context()
	tx := s.begin(t)
	require.NoError(t, s.box.Enqueue(ctx, tx, outbox.Message{Topic: s.topic, Body: []byte("rolled back")}))
	require.NoError(t, tx.Rollback(ctx))

	tx = s.begin(t)
	require.NoError(t, s.box.Enqueue(ctx, tx))
	require.NoError(t, s.box.Enqueue(ctx, tx,
		outbox.Message{Topic: s.topic, Body: []byte("withdrawn"), At: time.Now(), Timer: "t"},
		outbox.Message{Topic: s.topic, Body: []byte("\x00\xff"), ID: "one", Headers: map[string]string{"A": "\x00é"}}))
	require.NoError(t, s.box.Cancel(ctx, tx, "t"))
	publisher := s.box.Publisher(ctx, tx)
	require.NoError(t, publisher.Publish(s.topic, message.NewMessage("two", nil)))
	require.NoError(t, publisher.Close())
	if publisher.Publish(s.topic, message.NewMessage("closed", nil)) == nil {
		t.Error("a closed publisher took a message")
	}
	_, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.enqueue($1, 'later', due_at => now())`), s.topic)
	require.NoError(t, err)
	_, err = tx.Exec(ctx, s.Schema.SQL(`SELECT settle.enqueue($1, 'from SQL', headers => '{"B": "b"}', id => 'three')`), s.topic)
	require.NoError(t, err)
	require.NoError(t, tx.Commit(ctx))

	first, second, third := s.want(t, 1, "\x00\xff").Header, s.want(t, 2, "").Header, s.want(t, 3, "from SQL").Header
	const id = "_watermill_message_uuid"
	if first.Get(id) != "one" || first.Get("A") != "\x00é" || second.Get(id) != "two" || third.Get(id) != "three" || third.Get("B") != "b" {
		t.Errorf("headers %v, %v, %v", first, second, third)
	}
	s.want(t, 4, "later")
}

func TestGoAndSQLRefuseTheSameMessages(t *testing.T) {
	s, ctx := newService(t), t.Context()
	own, long := string(s.Namespace), strings.Repeat("x", 1025)
	header := func(name, value string) outbox.Message {
		return outbox.Message{Topic: s.topic, Headers: map[string]string{name: value}}
	}
	tx := s.begin(t)
	for cause, messages := range map[string][]outbox.Message{
		"tokens":   {{}, {Topic: "a..b"}, {Topic: ".a"}, {Topic: "a."}, {Topic: "a.*"}, {Topic: ">"}, {Topic: "a b"}, {Topic: "a\r\nPUB x"}},
		"reserved": {{Topic: "$JS.API.STREAM.DELETE.X"}, {Topic: own + ".evt.a"}, {Topic: own + ".dlq.a"}, {Topic: own + ".part.1"}, {Topic: own + ".wake"}},
		"1024":     {{Topic: long}, {Topic: "a", Key: long}},
		"id":       {{Topic: "a", ID: long}, {Topic: "a", ID: "a\nb"}},
		"header":   {header("", ""), header("a:b", ""), header("é", ""), header("a", strings.Repeat(long, 64))},
		"":         {{Topic: own + ".cmd.a.b.zoë"}, {Topic: own + ".evtx.a"}, {Topic: "a*.$b"}, header("ce-id_~", "é")},
	} {
		for _, m := range messages {
			err := s.box.Enqueue(ctx, tx, outbox.Message{Topic: s.topic}, m)
			if cause == "" && err != nil || cause != "" && (errors.Describe(err).Class != errors.Permanent || !strings.Contains(err.Error(), cause)) {
				t.Errorf("Enqueue(%.60v): %v; want %q", m, err, cause)
			}
			err = pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, s.Schema.SQL(`SELECT settle.enqueue($1, NULL, $2, $3, $4)`), m.Topic, m.Key, m.Headers, m.ID)
				return err
			})
			refusal, ok := errors.AsType[*pgconn.PgError](err)
			if cause == "" && err != nil || cause != "" && (!ok || refusal.Code != "22023" || !strings.Contains(refusal.Message, cause)) {
				t.Errorf("enqueue(%.60v): %v; want %q", m, err, cause)
			}
		}
	}
	for _, m := range []outbox.Message{
		{Topic: "a", Body: make([]byte, 1<<20)},
		{Topic: "a\xff"},
		{Topic: "a", Key: "\x00"},
		{Topic: "a", Timer: long},
		{Topic: "a", At: time.Now().AddDate(9000, 0, 0)},
		header("a", "\xff"),
	} {
		if err := s.box.Enqueue(ctx, tx, m); errors.CodeOf(err) != errors.CodeTransport {
			t.Errorf("Enqueue(%.60q): %v", m.Topic, err)
		}
	}
	var stored int
	require.NoError(t, tx.QueryRow(ctx, s.Schema.SQL(`SELECT count(*) FROM settle.outbox`)).Scan(&stored))
	if stored != 4*3 {
		t.Errorf("%d rows are stored, want three for each of the four good messages", stored)
	}
}

func TestWrongOptionsAreRefused(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	relayError := func(_ *outbox.Relay, err error) error { return err }
	outboxError := func(_ *outbox.Outbox, err error) error { return err }
	for cause, err := range map[string]error{
		"pool":            relayError(outbox.NewRelay(nil, env.NATS, outbox.RelayOptions{})),
		"NATS connection": relayError(outbox.NewRelay(env.Pool, nil, outbox.RelayOptions{})),
		`"No"`:            relayError(outbox.NewRelay(env.Pool, env.NATS, outbox.RelayOptions{Namespace: "No"})),
		"EventTopic":      relayError(outbox.NewRelay(env.Pool, env.NATS, outbox.RelayOptions{EventTopic: func(event.Record) string { return "" }})),
		`"a.b"`:           outboxError(outbox.New(outbox.Options{Namespace: "a.b"})),
		"MaxPayload":      outboxError(outbox.New(outbox.Options{MaxPayload: -1})),
	} {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error about %s", err, cause)
		}
	}
}
