package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	oldestNATS  = "2.10.27" // the oldest version on which the tests have passed
	nearlyFull  = 0.8
	quorumSize  = 3
	streamCount = 3
)

func (e *exam) connectNATS(context.Context) (string, error) {
	conn, err := e.NATS()
	if err != nil {
		e.found(Problem, "Check NATS_URL and the credentials, and that the server is up.", "%v", err)
		return "", nil
	}
	version, upgrade := conn.ConnectedServerVersion(), "Upgrade NATS to "+oldestNATS+" or later."
	switch {
	case isOlder(version, "2.10.0"):
		e.found(Problem, upgrade, "NATS %s cannot partition a stream", version)
	case isOlder(version, oldestNATS):
		e.found(Warning, upgrade, "this build has not been tested on NATS %s", version)
	}
	if need := int64(e.MaxBody + 2*wire.HeaderRoom); conn.MaxPayload() < need {
		e.found(Warning, fmt.Sprintf("Raise max_payload to %d, or lower --max-body.", need),
			"max_payload is %d bytes, too little for a body of %d with its headers", conn.MaxPayload(), e.MaxBody)
	}
	if _, err := conn.TLSConnectionState(); err != nil && isRemote(conn.ConnectedAddr()) {
		e.found(Warning, "Use a tls:// URL, unless the network encrypts it.", "the connection is not encrypted")
	}
	e.js = e.API.Open(conn)
	return "NATS " + version, nil
}

func isOlder(version, than string) bool {
	parse := func(text string) []int {
		v := make([]int, 3)
		_, _ = fmt.Sscanf(text, "%d.%d.%d", &v[0], &v[1], &v[2]) // a missing part is 0
		return v
	}
	return slices.Compare(parse(version), parse(than)) < 0
}

func (e *exam) streamSettings(ctx context.Context) (string, error) {
	streams := broker.Streams{Namespace: e.Namespace}
	for _, want := range []jetstream.StreamConfig{streams.Commands(), streams.Events(), streams.DeadLetters()} {
		stream, err := e.js.Stream(ctx, want.Name)
		switch {
		case errors.Is(err, jetstream.ErrStreamNotFound):
			e.found(Problem, "Run `consumer migrate`, or check --namespace, --nats-domain and NATS_URL.", "stream %s does not exist", want.Name)
		case err != nil:
			return "", fmt.Errorf("stream %s (is JetStream enabled for this account, and is --nats-domain right?): %w", want.Name, err)
		default:
			e.streams = append(e.streams, stream.CachedInfo())
			e.judgeStream(stream.CachedInfo(), want)
		}
	}
	return "all three are set up as they must be", nil
}

func (e *exam) judgeStream(info *jetstream.StreamInfo, want jetstream.StreamConfig) {
	c, name := info.Config, want.Name
	edit := func(flags string) string { return fmt.Sprintf("Run `nats stream edit %s %s`.", name, flags) }
	const recreate = "Stop the consumers and relays, and create the stream again with `consumer migrate`; docs/operations.md says how to lose nothing."
	if err := (broker.Streams{Namespace: e.Namespace}).CheckConfig(c); err != nil {
		e.found(Problem, "Correct it with `nats stream edit`, if NATS allows that. Otherwise: "+recreate, "%v", err)
	}
	if !slices.Contains(c.Subjects, want.Subjects[0]) {
		e.found(Problem, edit("--subjects '"+want.Subjects[0]+"'"), "stream %s does not take %s", name, want.Subjects[0])
	}
	if c.Storage != jetstream.FileStorage {
		e.found(Problem, recreate, "stream %s is kept in memory, and a restart empties it", name)
	}
	if c.PersistMode == jetstream.AsyncPersistMode {
		e.found(Problem, recreate, "stream %s confirms messages before it has written them", name)
	}
	if c.Sealed || c.NoAck {
		e.found(Problem, recreate, "stream %s is sealed, or confirms nothing", name)
	}
	if c.MaxMsgSize > 0 && int(c.MaxMsgSize) < e.MaxBody+2*wire.HeaderRoom {
		e.found(Warning, edit(fmt.Sprint("--max-msg-size=", e.MaxBody+2*wire.HeaderRoom)), "stream %s refuses messages over %d bytes", name, c.MaxMsgSize)
	}
	full := c.MaxMsgs > 0 && float64(info.State.Msgs) > nearlyFull*float64(c.MaxMsgs) ||
		c.MaxBytes > 0 && float64(info.State.Bytes) > nearlyFull*float64(c.MaxBytes)
	if full {
		consequence := "drop its oldest messages early"
		if c.Discard == jetstream.DiscardNew {
			consequence = "refuse new messages"
		}
		e.found(Warning, "Raise its limits with `nats stream edit`.", "stream %s is over 80%% full, and will %s", name, consequence)
	}
	if name != e.Namespace.CommandStream() && c.Retention != jetstream.LimitsPolicy {
		e.found(Problem, recreate, "stream %s has %s retention, so one reader's ack removes a message for all", name, c.Retention)
	}
	if fit, changed := broker.ForLeaf(e.js.Conn(), c); changed && broker.IsRemote(e.js.Conn(), info) {
		e.found(Problem, fmt.Sprintf("Run `consumer migrate` from here, or `nats stream edit %s --allow-direct --max-msg-size=%d`.", name, fit.MaxMsgSize),
			"stream %s is in another cluster, and reading back a large message would close a leaf link on the way", name)
	}
	if name == e.Namespace.DeadLetterStream() && (c.MaxAge > 0 || c.MaxMsgs > 0 || c.MaxMsgsPerSubject != 1 || c.DenyPurge || c.DenyDelete) {
		e.found(Problem, edit("--max-age=0 --max-msgs=-1 --max-msgs-per-subject=1")+" If it denies purges or deletes: "+recreate,
			"stream %s cannot hold exactly the unresolved dead letters", name)
	}
}

func (e *exam) replicas(context.Context) (string, error) {
	if cluster := e.streams[0].Cluster; cluster == nil || cluster.Name == "" {
		e.found(Warning, "Run three servers, or set sync_interval: always, which a client cannot see.",
			"NATS is one server: by default it syncs every two minutes, so a power cut can lose commands that it has confirmed")
		return "", nil
	}
	for _, info := range e.streams {
		name := info.Config.Name
		if info.Config.Replicas < quorumSize {
			e.found(Warning, fmt.Sprintf("Run `nats stream edit %s --replicas=%d`.", name, quorumSize),
				"stream %s has %d of the %d replicas that outlast the loss of a server", name, info.Config.Replicas, quorumSize)
		}
		if info.Cluster == nil {
			continue
		}
		for _, peer := range info.Cluster.Replicas {
			if peer.Offline || !peer.Current {
				e.found(Warning, "See that the server is up and catches up before you stop another.", "the replica of %s on %s is offline or behind", name, peer.Name)
			}
		}
	}
	return "each stream outlasts the loss of a server", nil
}
