//go:build unix

package devstack

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"
)

func startNATS(t *testing.T, options NATSOptions) *NATS {
	t.Helper()
	n, err := StartNATS(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, n.Stop()) })
	return n
}

// store adds a message to a stream, and returns its sequence.
func store(t *testing.T, n *NATS) uint64 {
	t.Helper()
	conn, err := nats.Connect(n.URL(), nats.Timeout(time.Minute))
	require.NoError(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(time.Minute))
	require.NoError(t, err)
	_, err = js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "kept"})
	require.NoError(t, err)
	ack, err := js.Publish(t.Context(), "kept", nil)
	require.NoError(t, err)
	return ack.Sequence
}

func TestNATSKeepsItsStreams(t *testing.T) {
	t.Parallel()
	options := NATSOptions{Dir: t.TempDir()}
	n := startNATS(t, options)
	store(t, n)
	require.NoError(t, n.Restart(t.Context()))
	if got := store(t, n); got != 2 {
		t.Errorf("after a restart, the next sequence is %d, want 2", got)
	}

	require.NoError(t, n.Stop())
	options.Port = occupy(t, n.Addr())
	wantError(t, n.Restart(t.Context()), n.Addr(), "the port is taken")
	again := startNATS(t, options)
	if got := store(t, again); got != 3 {
		t.Errorf("on another port, the next sequence is %d, want 3", got)
	}
	if _, err := StartNATS(t.Context(), options); !errors.Is(err, ErrInUse) {
		t.Errorf("second start: %v, want ErrInUse", err)
	}
}

func TestNATSSaysWhyItCannotStart(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	_, err := StartNATS(t.Context(), NATSOptions{Dir: dir, Config: "no_such_setting: 1"})
	wantError(t, err, "no_such_setting")
	_, err = StartNATS(t.Context(), NATSOptions{Dir: dir, Binary: "/no/such/nats-server"})
	wantError(t, err, "/no/such/nats-server")
	// The server takes this one for fatal, which must not end our process.
	_, err = StartNATS(t.Context(), NATSOptions{Dir: dir, Config: fmt.Sprintf("pid_file: %q", dir+"/missing/pid")})
	wantError(t, err, "nats.log", "missing/pid")
}

func TestNoPortIsGivenOutTwice(t *testing.T) {
	t.Parallel()
	given := map[int]bool{}
	for range 500 {
		port, err := FreePort(t.Context())
		if err != nil || given[port] {
			t.Fatalf("after %d ports, got %d and %v", len(given), port, err)
		}
		given[port] = true
	}
}
