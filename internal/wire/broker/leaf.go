package broker

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// A leaf node closes its link when a message over max_payload arrives on it. A stream's
// leader answers a read in base64, so its answer can be that large though the message
// is not. A direct read returns the message as it is, but any replica may answer it.

// IsRemote reports whether a stream lies outside the cluster that conn is connected to,
// so that its answers may cross a leaf link.
func IsRemote(conn *nats.Conn, info *jetstream.StreamInfo) bool {
	server, there := conn.ConnectedServerName(), info.Cluster
	return server != "" && there != nil && there.Leader != server && (there.Name == "" || there.Name != conn.ConnectedClusterName())
}

// IsLarge reports whether a message of this size might not fit max_payload as base64 in JSON.
func IsLarge(conn *nats.Conn, size int) bool { return int64(size) > conn.MaxPayload()*2/3 }

// ForLeaf returns a stream's configuration as it must be for any of its messages to be read
// over a leaf link, and whether that is a change. A direct read adds headers, which need room.
func ForLeaf(conn *nats.Conn, config jetstream.StreamConfig) (_ jetstream.StreamConfig, changed bool) {
	largest := int32(max(conn.MaxPayload()-wire.HeaderRoom, conn.MaxPayload()*3/4))
	changed, config.AllowDirect = !config.AllowDirect, true
	if config.MaxMsgSize <= 0 || config.MaxMsgSize > largest {
		changed, config.MaxMsgSize = true, largest
	}
	return config, changed
}

// fitForLeaf gives a remote stream the configuration of [ForLeaf].
func fitForLeaf(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo) error {
	config, changed := ForLeaf(js.Conn(), info.Config)
	if !changed || !IsRemote(js.Conn(), info) {
		return nil
	}
	ctx, cancel := oneRequest(ctx, js)
	defer cancel()
	_, err := js.UpdateStream(ctx, config)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w (may this user publish to %s? If not, run `consumer migrate` as one that may)", err, APIOf(js).Subject("STREAM.UPDATE."+config.Name))
	}
	return Classify("allow direct reads of stream "+config.Name+", which is in another cluster", err)
}
