package testenv_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/testenv"
)

func connect(t *testing.T, url string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close(t.Context()) })
	return conn
}

func TestACutAroundCommitDecidesWhetherItCounts(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	proxy, url := env.ProxyDatabase(t)
	for action, want := range map[testenv.Action]bool{testenv.CutBefore: false, testenv.CutAfter: true} {
		conn := connect(t, url)
		table, backend := fmt.Sprintf("%s_%d", env.Namespace, action), conn.PgConn().PID()
		hit := proxy.Once(testenv.ToServer, "commit", action)
		err := pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
			_, err := tx.Exec(t.Context(), "CREATE TABLE "+table+" ()")
			return err
		})
		if err == nil {
			t.Errorf("action %d: the client heard of its commit", action)
		}
		testenv.Receive(t, "the cut", hit)
		holds := func(sql string, arg any) (is bool) {
			require.NoError(t, env.Pool.QueryRow(t.Context(), sql, arg).Scan(&is))
			return is
		}
		testenv.Eventually(t, "the backend to end", func() bool {
			return holds("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1)", backend)
		})
		if got := holds("SELECT to_regclass($1) IS NOT NULL", table); got != want {
			t.Errorf("action %d: committed = %t, want %t", action, got, want)
		}
	}
}

func TestDropLosesOneDelivery(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	proxy, url := env.ProxyNATS(t)
	conn, err := nats.Connect(url, nats.Timeout(testenv.Patience))
	require.NoError(t, err)
	defer conn.Close()
	subject, deliveries := nats.NewInbox(), make(chan *nats.Msg, 3)
	_, err = conn.ChanSubscribe(subject, deliveries)
	require.NoError(t, err)
	require.NoError(t, conn.FlushTimeout(testenv.Patience))

	proxy.Once(testenv.ToClient, "second", testenv.Drop)
	first := "first\r\nMSG like a control line 5\r\n"
	for _, body := range []string{first, "second" + string(make([]byte, 200_000)), "third"} {
		require.NoError(t, env.NATS.PublishMsg(&nats.Msg{Subject: subject, Header: nats.Header{"A": {"b"}}, Data: []byte(body)}))
	}
	for _, want := range []string{first, "third"} {
		if got := string(testenv.Receive(t, want, deliveries).Data); got != want {
			t.Errorf("got %.40q, want %q", got, want)
		}
	}
}

func TestCutAndRefuse(t *testing.T) {
	t.Parallel()
	proxy, url := testenv.New(t, testenv.Bare()).ProxyDatabase(t)
	for _, breakIt := range []func(){proxy.Cut, proxy.Refuse} {
		conn := connect(t, url)
		breakIt()
		if conn.Ping(t.Context()) == nil {
			t.Error("the connection survived")
		}
	}
	if _, err := pgx.Connect(t.Context(), url); err == nil {
		t.Error("a refusing proxy took a connection")
	}
	proxy.Resume()
	require.NoError(t, connect(t, url).Ping(t.Context()))
}

func TestStallAndDelayHoldTrafficBack(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	proxy, url := env.ProxyDatabase(t)
	conn := connect(t, url)

	proxy.Stall()
	answered := make(chan error, 1)
	go func() { answered <- conn.Ping(t.Context()) }()
	for range 50 {
		require.NoError(t, env.Pool.Ping(t.Context()))
	}
	if len(answered) > 0 {
		t.Fatal("a ping got through the stall")
	}
	proxy.Resume()
	require.NoError(t, testenv.Receive(t, "the stalled ping", answered))

	const delay = 20 * time.Millisecond
	proxy.Delay(delay)
	start := time.Now()
	require.NoError(t, conn.Ping(t.Context()))
	if took := time.Since(start); took < 2*delay {
		t.Errorf("a round trip took %s, less than both delays", took)
	}
}
