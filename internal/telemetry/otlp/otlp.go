// Package otlp sets up OpenTelemetry's SDK and exporters, which read the standard
// OTEL_ variables themselves.
package otlp

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/contrib/propagators/autoprop"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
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
// A bad setting is logged and stops nothing: commands matter more than spans.
func Install(process Process) (flush func()) {
	install.Do(func() {
		if telemetry.Global() != nil {
			return
		}
		protocol, err := chosenProtocol()
		if protocol != "" {
			provider, err = process.start(protocol)
		}
		if err != nil {
			process.Logger.Error("tracing is off", "error", err)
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

// setting returns a variable of the OTLP exporter. The one for traces wins.
func setting(name string) string {
	return strings.TrimSpace(cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name)))
}

// chosenProtocol returns the OTLP protocol to export with, or "" if tracing is off.
func chosenProtocol() (string, error) {
	exporter := strings.ToLower(os.Getenv("OTEL_TRACES_EXPORTER"))
	protocol := cmp.Or(setting("PROTOCOL"), "http/protobuf")
	switch {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), exporter == "none", exporter == "" && setting("ENDPOINT") == "":
		return "", nil
	case exporter != "" && exporter != "otlp":
		return "", fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %q", exporter)
	case protocol != "http/protobuf" && protocol != "http/json" && protocol != "grpc":
		return "", fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, http/json or grpc, not %q", protocol)
	}
	return protocol, nil
}

func newExporter(protocol string) (sdk.SpanExporter, error) {
	if protocol == "grpc" {
		return otlptracegrpc.New(context.Background())
	}
	return otlptracehttp.New(context.Background())
}

func (p Process) start(protocol string) (*sdk.TracerProvider, error) {
	otel.SetLogger(logr.FromSlogHandler(p.Logger.Handler())) // the exporters report bad settings here
	sometimes := &rate.Sometimes{Interval: logEvery}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		sometimes.Do(func() { p.Logger.Warn("trouble with tracing", "error", err) })
	}))
	exporter, err := newExporter(protocol)
	if err != nil {
		return nil, err
	}
	source, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", p.Name), attribute.String("service.version", p.Build)),
		resource.WithTelemetrySDK(), resource.WithHost(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err) // the resource has whatever could be read
	}
	// The SDK reads the variables for the sampler, the batches and the limits.
	provider := sdk.NewTracerProvider(sdk.WithResource(source), sdk.WithBatcher(exporter))
	otel.SetTracerProvider(provider)
	if len(otel.GetTextMapPropagator().Fields()) == 0 {
		otel.SetTextMapPropagator(autoprop.NewTextMapPropagator(propagation.TraceContext{})) // for the instrumented clients that lookups use
	}
	p.Logger.Info("exporting traces", "protocol", protocol)
	return provider, nil
}
