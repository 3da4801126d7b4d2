// Package broker is Settle's adapter to NATS: the connection, the streams, and the classes of NATS errors.
package broker

import (
	"time"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// Connect returns a connection that is fit for running unattended: it
// reconnects for ever, notices a dead link in seconds, and fails a publish
// while disconnected instead of sending it late. Options come after these.
func Connect(url, name string, options ...nats.Option) (*nats.Conn, error) {
	conn, err := nats.Connect(url, append([]nats.Option{
		nats.Name(name),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250 * time.Millisecond),
		nats.ReconnectBufSize(-1),
		nats.PingInterval(2 * time.Second),
		nats.MaxPingsOutstanding(2),
		nats.FlusherTimeout(5 * time.Second),
		// The default handler writes to standard error. Callers learn of a failure
		// from the operation that fails, or pass a handler of their own.
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
	}, options...)...)
	return conn, Classify("connect to NATS", err)
}

// ServiceInbox returns the inbox prefix of the service's own connections. Commands
// are delivered there, so it lies outside _INBOX, where producers subscribe.
func ServiceInbox(namespace wire.Namespace) string { return string(namespace) + ".inbox" }

// MayReadInbox reports whether the server lets conn subscribe to its own inbox.
// If it does not, every request times out with no reason given.
func MayReadInbox(conn *nats.Conn) (bool, error) {
	sub, err := conn.SubscribeSync(conn.NewInbox() + ".*")
	if err == nil {
		err = errors.Join(sub.Unsubscribe(), conn.Flush())
	}
	return !errors.Is(conn.LastError(), nats.ErrPermissionViolation), Classify("subscribe to the inbox", err)
}
