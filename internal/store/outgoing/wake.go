package outgoing

import (
	"strconv"
	"strings"

	"github.com/settle/settle/internal/wire"
)

// WakeSubject is where an empty core NATS message tells the relay that there is
// work. It is only a hint: the relay also polls.
func WakeSubject(namespace wire.Namespace) string { return string(namespace) + ".wake" }

// A WakeUp tells the relay what a commit has left for it. Its zero value is the
// empty message, which makes the relay look at every queue.
type WakeUp struct {
	Reason Reason

	// Placed is the last position of the commit's events, if they did not go through the outbox. It is
	// sent only after the commit has succeeded, and so says that a synchronous standby has the log that far.
	Placed int64
}

// A Reason says where the relay has to look.
type Reason string

// The reasons.
const (
	WakeForAll    Reason = ""
	WakeForEvents Reason = "events" // the commit has queued nothing else
	WakeForLoss   Reason = "loss"   // an obligation has arrived out of turn, so NATS may have lost an earlier one
)

// Body returns the wake-up as a message.
func (w WakeUp) Body() []byte {
	if w.Placed == 0 {
		return []byte(w.Reason)
	}
	return strconv.AppendInt([]byte(w.Reason+" "), w.Placed, 10)
}

// ParseWakeUp is the inverse of [WakeUp.Body]. Any other text has the effect of an empty message.
func ParseWakeUp(body []byte) WakeUp {
	reason, position, _ := strings.Cut(string(body), " ")
	placed, err := strconv.ParseUint(position, 10, 63)
	if err != nil {
		placed = 0
	}
	return WakeUp{Reason: Reason(reason), Placed: int64(placed)}
}
