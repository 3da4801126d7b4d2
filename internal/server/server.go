// Package server runs a long-lived Settle process. It waits for both servers,
// prepares the schema and the streams, answers probes, and runs the process's
// services until it is told to stop.
package server

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/telemetry/otlp"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const readyPoll = 20 * time.Millisecond

// Config describes a process.
type Config struct {
	Name    string // of the program, as both servers will list it
	Build   string
	Logger  *slog.Logger
	Servers Servers
	Streams broker.Streams // holds the namespace
	Migrate bool           // create the schema and the streams, and not only check them
	OpsAddr string         // empty for no ops server
	Pprof   bool           // serve profiles there too
	Health  *Health        // if set, it is kept current, for probes that the caller serves

	// Metrics takes the process's metrics. Nil makes a registry that also has those of the Go runtime.
	Metrics prometheus.Registerer

	// Admit, if set, may refuse the database before anything in it is changed.
	Admit func(context.Context, *Host) error

	// OnReady, if set, is called the first time that every service is ready.
	OnReady func()

	afresh bool // a missing stream is created as Streams says, and not as it was before
}

// A Host is what the services of a process share.
type Host struct {
	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	NATS      *nats.Conn
	API       broker.API
	Build     string
	Logger    *slog.Logger
	Metrics   prometheus.Registerer

	// EnsureStreams creates a stream that has gone missing. It is nil if the process may not.
	EnsureStreams func(context.Context) error
}

// JetStream returns a handle on the connection to NATS.
func (h *Host) JetStream() jetstream.JetStream { return h.API.Open(h.NATS) }

// A Service is one long-lived part of a process.
type Service interface {
	// Run works until ctx ends, drains, and returns. If it returns sooner, the
	// process stops and fails.
	Run(ctx context.Context) error
	// Alive fails if the service is stuck, and not during an outage.
	Alive() error
	// Ready fails while the service cannot work.
	Ready() error
}

// A Factory makes a service, once the schema and the streams are in place.
type Factory func(ctx context.Context, h *Host) (Service, error)

// Serve runs the services until ctx ends, which is no error, or one of them
// fails. The services stop one by one in reverse order, so each can rely on
// those before it.
func Serve(ctx context.Context, config Config, factories ...Factory) error {
	config.Logger = withoutPayloads(config.Logger)
	state := cmp.Or(config.Health, &Health{})
	metrics, err := config.registry()
	if err != nil {
		return err
	}
	flushSpans := otlp.Install(otlp.Process{Name: config.Name, Build: config.Build, Logger: config.Logger})
	defer flushSpans()
	if config.OpsAddr != "" {
		gatherer, _ := metrics.(prometheus.Gatherer)
		handler := opsHandler(state, gatherer)
		if config.Pprof {
			handler = withProfiles(handler)
		}
		stop, err := serveOps(ctx, config.OpsAddr, handler, config.Logger)
		if err != nil {
			return err
		}
		defer stop()
	}

	h := &Host{Namespace: config.Streams.Namespace, Build: config.Build, Logger: config.Logger, Metrics: metrics}
	if config.Migrate {
		schemaReady := make(chan struct{})
		close(schemaReady)
		h.EnsureStreams = func(ctx context.Context) error { return h.prepareStreams(ctx, config, schemaReady) }
	}
	release, err := h.prepare(ctx, config, state)
	defer release()
	if ctx.Err() != nil {
		return nil // being told to stop while starting is no failure
	}
	if err != nil {
		return err
	}
	gauges, err := newGauges(h)
	if err != nil {
		return err
	}
	defer gauges.close()
	services := make([]Service, len(factories))
	for i, factory := range factories {
		services[i], err = h.makeService(ctx, factory, state)
		if err != nil && ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
	}
	var watcher sync.WaitGroup
	defer watcher.Wait()
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	watcher.Go(func() { h.watch(watching, gauges.js, state) })
	return h.run(ctx, services, state, config.OnReady)
}

func (config Config) registry() (prometheus.Registerer, error) {
	metrics := config.Metrics
	if metrics == nil {
		metrics = prometheus.NewRegistry()
		metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	}
	info := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "settle_build_info", Help: "Always 1. The label names the build.", ConstLabels: prometheus.Labels{"build": config.Build},
	})
	info.Set(1)
	if err := metrics.Register(info); err != nil {
		return nil, fmt.Errorf("register metrics: %w", err)
	}
	return metrics, nil
}

func (h *Host) run(ctx context.Context, services []Service, state *Health, onReady func()) error {
	closed := h.NATS.StatusChanged(nats.CLOSED)
	defer h.NATS.RemoveStatusListener(closed)

	var (
		stops  []func()
		errs   = make([]error, len(services))
		failed = make(chan struct{})
		fail   = sync.OnceFunc(func() { close(failed) })
	)
	for i, service := range services {
		own, cancel := context.WithCancel(context.WithoutCancel(ctx))
		done := make(chan struct{})
		stops = append(stops, func() { cancel(); <-done })
		go func() {
			defer close(done)
			switch err := service.Run(own); {
			case own.Err() == nil && err == nil:
				errs[i] = fmt.Errorf("%T stopped before it was told to", service)
			case own.Err() == nil || !errors.Is(err, context.Canceled):
				errs[i] = err
			}
			fail()
		}()
	}
	state.running(services)

	var lost error
	poll := time.NewTicker(readyPoll)
	defer poll.Stop()
	for stop := false; !stop; {
		select {
		case <-poll.C:
			if state.Ready() == nil {
				poll.Stop()
				h.Logger.Info("ready", "namespace", string(h.Namespace), "build", h.Build)
				if onReady != nil {
					onReady()
				}
			}
		case <-closed:
			lost, stop = errors.Join(errors.New("the NATS connection is closed for good"), h.NATS.LastError()), true
		case <-failed:
			stop = true
		case <-ctx.Done():
			stop = true
		}
	}

	state.stopping()
	h.Logger.Info("draining")
	for _, stop := range slices.Backward(stops) {
		stop()
	}
	h.Logger.Info("stopped")
	return errors.Join(append(errs, lost)...)
}
