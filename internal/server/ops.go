package server

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/wire"
)

const (
	requestTimeout  = 30 * time.Second
	idleTimeout     = 2 * time.Minute
	shutdownTimeout = time.Second
	maxScrapes      = 8
	maxReason       = 1000
)

// opsHandler serves /healthz, /readyz and, unless metrics is nil, /metrics.
func opsHandler(state *Health, metrics prometheus.Gatherer) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { answerProbe(w, state.Alive(), nil) })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { answerProbe(w, state.Ready(), state.serviceProblems()) })
	if metrics == nil {
		return mux
	}
	// One collector that cannot reach its server must not hide the metrics that show the outage.
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	}))
	return mux
}

// answerProbe gives this process's state in the status and the first line, and then a line for each of the service's problems.
func answerProbe(w http.ResponseWriter, failure error, problems status.Problems) {
	code, text := http.StatusOK, "ok\n"
	if failure != nil {
		code, text = http.StatusServiceUnavailable, wire.Printable(oneLine(failure), maxReason)+"\n"
	}
	for _, p := range problems {
		text += fmt.Sprintf("%s: %s\n", p.Level, p.Message)
	}
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = fmt.Fprint(w, text) // the prober may have hung up
}

// serveOps serves handler on addr until stop is called. Port 0 picks a free one.
func serveOps(ctx context.Context, addr string, handler http.Handler, logger *slog.Logger) (stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%w: choose another --ops-addr, where port 0 picks a free one", err)
	}
	server := &http.Server{
		Handler:      handler,
		ReadTimeout:  requestTimeout,
		WriteTimeout: requestTimeout,
		IdleTimeout:  idleTimeout,
		ErrorLog:     slog.NewLogLogger(logger.Handler(), slog.LevelWarn),
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); err != http.ErrServerClosed {
			logger.Error("the ops server has stopped", "error", err)
		}
	}()
	logger.Info("serving /healthz, /readyz and /metrics", "ops_addr", listener.Addr().String())
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close() // nothing more can be done about a listener that will not close
		}
		<-done
	}, nil
}
