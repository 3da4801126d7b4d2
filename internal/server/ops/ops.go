// Package ops serves the endpoints that orchestrators and monitors poll:
// /healthz, /readyz and /metrics.
package ops

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/settle/settle/internal/wire"
)

const (
	requestTimeout  = 30 * time.Second
	idleTimeout     = 2 * time.Minute
	shutdownTimeout = time.Second
	maxScrapes      = 8
	maxReason       = 1000
)

// Checks answer the probes. Each returns at once, with nil or the reason why not.
type Checks struct {
	Alive func() error // false only if a restart would help
	Ready func() error
}

// Handler returns the three endpoints, or the two probes if metrics is nil.
func Handler(checks Checks, metrics prometheus.Gatherer) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(checks.Alive))
	mux.Handle("GET /readyz", probe(checks.Ready))
	if metrics == nil {
		return mux
	}
	// One collector that cannot reach its server must not hide the metrics that show the outage.
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	}))
	return mux
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		if err := check(); err != nil {
			http.Error(w, wire.Printable(err.Error(), maxReason), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok") // the prober may have hung up
	}
}

// A Server is an HTTP server that runs until it is closed.
type Server struct {
	http *http.Server
	addr net.Addr
	done chan struct{}
}

// Listen starts serving handler on addr. Port 0 picks a free one.
func Listen(ctx context.Context, addr string, handler http.Handler, logger *slog.Logger) (*Server, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	s := &Server{addr: listener.Addr(), done: make(chan struct{}), http: &http.Server{
		Handler:      handler,
		ReadTimeout:  requestTimeout,
		WriteTimeout: requestTimeout,
		IdleTimeout:  idleTimeout,
		ErrorLog:     slog.NewLogLogger(logger.Handler(), slog.LevelWarn),
	}}
	go func() {
		defer close(s.done)
		if err := s.http.Serve(listener); err != http.ErrServerClosed {
			logger.Error("the ops server has stopped", "error", err)
		}
	}()
	return s, nil
}

// Addr returns the address that the server listens on.
func (s *Server) Addr() string { return s.addr.String() }

// Close gives requests a moment to finish, and stops the server.
func (s *Server) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		_ = s.http.Close() // nothing more can be done about a listener that will not close
	}
	<-s.done
}
