package broker

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// leastRoom is about what a small command or event takes in a stream.
const leastRoom = 512

// diskFailures are the operating system's words for a disk that takes no writes.
var diskFailures = []string{"no space left on device", "disk quota exceeded", "read-only file system", "input/output error"}

// DiskFailure returns why a stream's disk has refused a write, or "" if it has not or NATS does not say.
//
// After such a failure a stream looks healthy, and drops every publish unanswered until its
// server is restarted. Only a delete is told the reason, so this deletes a sequence that no
// stream reaches. A replicated stream is not asked: it gives up its leader instead.
func DiskFailure(ctx context.Context, stream jetstream.Stream) string {
	if stream.CachedInfo().Config.Replicas > 1 {
		return ""
	}
	return diskFailureIn(stream.DeleteMsg(ctx, math.MaxInt64))
}

func diskFailureIn(err error) string {
	for _, failure := range diskFailures {
		if err != nil && strings.Contains(err.Error(), failure) {
			return failure
		}
	}
	return ""
}

// StreamLimit returns the limit that keeps a stream from taking a message like those it has, or "".
func StreamLimit(info *jetstream.StreamInfo) string {
	switch c, state := info.Config, info.State; {
	case c.Discard != jetstream.DiscardNew:
		return ""
	case c.MaxMsgs > 0 && state.Msgs >= uint64(c.MaxMsgs):
		return fmt.Sprintf("max_msgs is %d", c.MaxMsgs)
	case c.MaxBytes > 0 && state.Bytes+usualSize(state) > uint64(c.MaxBytes):
		return fmt.Sprintf("max_bytes is %d", c.MaxBytes)
	}
	return ""
}

// AccountLimit is [StreamLimit] for the storage of the stream's account.
func AccountLimit(account *jetstream.AccountInfo, info *jetstream.StreamInfo) string {
	replicas := max(info.Config.Replicas, 1)
	tier, tiered := account.Tiers[fmt.Sprint("R", replicas)]
	limit := tier.Limits.MaxStore * int64(replicas) // a tier's limit is for one replica, and its use for all
	if !tiered {
		tier, limit = account.Tier, account.Limits.MaxStore
	}
	if limit > 0 && tier.Store+max(usualSize(info.State), leastRoom)*uint64(replicas) > uint64(limit) {
		return fmt.Sprintf("it has used %d of its %d bytes", tier.Store, limit)
	}
	return ""
}

func usualSize(state jetstream.StreamState) uint64 { return state.Bytes / max(state.Msgs, 1) }
