package follower

import (
	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/outgoing"
)

// wakeUps hears of commits, but only while that is of use: each one costs NATS and this process a delivery.
type wakeUps struct {
	host  *server.Host
	woken chan struct{}
	sub   *nats.Subscription // nil while they are not wanted
}

func newWakeUps(h *server.Host) *wakeUps { return &wakeUps{host: h, woken: make(chan struct{}, 1)} }

// want starts or stops listening. The channel that it returns delivers after a commit, or is nil.
func (w *wakeUps) want(wanted bool) <-chan struct{} {
	switch {
	case wanted && w.sub == nil: // if this fails, polling finds the events a little later
		w.sub, _ = w.host.NATS.Subscribe(outgoing.WakeSubject(w.host.Namespace), func(*nats.Msg) { signal(w.woken) })
	case !wanted && w.sub != nil:
		_ = w.sub.Unsubscribe() // it fails only if the connection has closed
		w.sub = nil
	}
	if !wanted {
		return nil
	}
	return w.woken
}
