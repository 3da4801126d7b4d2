// Package otlp exports a process's spans as the standard OTEL_ variables say.
//
// It speaks OTLP over HTTP through a client of its own, because the official
// HTTP exporter links gRPC into every user's program.
package otlp

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/time/rate"

	"github.com/settle/settle/internal/telemetry"
)

const (
	flushTimeout = 2 * time.Second
	logEvery     = time.Minute
)

// A Process is the source of the spans.
type Process struct {
	Name, Build string
	Logger      *slog.Logger
}

// A global provider can be installed only once, and lasts as long as the process.
var (
	install  sync.Once
	provider *sdk.TracerProvider
)

// Install gives the process a global tracer provider, if the environment asks
// for one and the application has installed none. Call flush before exiting.
// Bad settings are logged and leave tracing off: commands matter more than spans.
func Install(process Process) (flush func()) {
	install.Do(func() {
		if telemetry.Global() != nil {
			return
		}
		switch client, err := newClient(os.Getenv); {
		case err != nil:
			process.Logger.Error("tracing is off", "error", err)
		case client != nil:
			provider = process.start(client)
		}
	})
	return func() {
		if provider == nil {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := provider.ForceFlush(ctx); err != nil {
			otel.Handle(err)
		}
	}
}

func (p Process) start(client *client) *sdk.TracerProvider {
	sometimes := &rate.Sometimes{Interval: logEvery}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		sometimes.Do(func() { p.Logger.Warn("trouble with tracing", "error", err) })
	}))
	source, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", p.Name), attribute.String("service.version", p.Build)),
		resource.WithTelemetrySDK(), resource.WithHost(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err) // the resource has whatever could be read
	}
	// The SDK reads the variables for the sampler, the batches and the limits.
	provider := sdk.NewTracerProvider(sdk.WithResource(source), sdk.WithBatcher(otlptrace.NewUnstarted(client)))
	otel.SetTracerProvider(provider)
	if len(otel.GetTextMapPropagator().Fields()) == 0 {
		otel.SetTextMapPropagator(propagation.TraceContext{}) // for the instrumented clients that lookups use
	}
	p.Logger.Info("exporting traces", "collector", client.endpoint.Host)
	return provider
}
