package otlp

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/settle/settle/internal/test/must"
)

// setenv sets "NAME=value" pairs, where a leading _ stands for the exporter's prefix.
func setenv(t *testing.T, pairs string) {
	for pair := range strings.FieldsSeq(pairs) {
		name, value, _ := strings.Cut(pair, "=")
		if name[0] == '_' {
			name = "OTEL_EXPORTER_OTLP" + name
		}
		t.Setenv(name, value)
	}
}

func TestTheVariablesChooseTheProtocol(t *testing.T) {
	for pairs, want := range map[string]string{
		"": "",
		"_ENDPOINT=http://c OTEL_SDK_DISABLED=TRUE":                    "",
		"_ENDPOINT=http://c OTEL_TRACES_EXPORTER=none":                 "",
		"OTEL_TRACES_EXPORTER=otlp":                                    "http/protobuf",
		"_TRACES_ENDPOINT=http://c":                                    "http/protobuf",
		"_ENDPOINT=http://c _PROTOCOL=http/json _TRACES_PROTOCOL=grpc": "grpc",
		"OTEL_TRACES_EXPORTER=zipkin":                                  `OTEL_TRACES_EXPORTER must be otlp or none, not "zipkin"`,
		"_ENDPOINT=http://c _PROTOCOL=udp":                             `OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, http/json or grpc, not "udp"`,
	} {
		t.Run(pairs, func(t *testing.T) {
			setenv(t, pairs)
			got, err := chosenProtocol()
			if err != nil {
				got = err.Error()
			}
			require.Equal(t, want, got)
		})
	}
}

// An upload is what a collector received.
type upload struct{ key, kind, body string }

type grpcCollector struct {
	collector.UnimplementedTraceServiceServer
	uploads chan<- upload
}

func (c grpcCollector) Export(ctx context.Context, r *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	c.uploads <- upload{strings.Join(metadata.ValueFromIncomingContext(ctx, "api-key"), ","), "grpc", r.String()}
	return new(collector.ExportTraceServiceResponse), nil
}

func TestSpansReachTheCollector(t *testing.T) {
	uploads := make(chan upload, 8)
	web := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		uploads <- upload{r.Header.Get("Api-Key"), r.URL.Path + " " + r.Header.Get("Content-Type"), string(must.Get(io.ReadAll(r.Body)))}
	}))
	defer web.Close()
	listener := must.Get(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	server := grpc.NewServer()
	collector.RegisterTraceServiceServer(server, grpcCollector{uploads: uploads})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	for protocol, c := range map[string]struct{ endpoint, kind string }{
		"http/protobuf": {web.URL, "/v1/traces application/x-protobuf"},
		"http/json":     {web.URL, "/v1/traces application/json"},
		"grpc":          {"http://" + listener.Addr().String(), "grpc"},
	} {
		t.Run(protocol, func(t *testing.T) {
			setenv(t, "OTEL_PROPAGATORS=b3multi _HEADERS=api-key=a%20b _TIMEOUT=soon _PROTOCOL="+protocol+" _ENDPOINT="+c.endpoint)
			otel.SetTextMapPropagator(propagation.NewCompositeTextMapPropagator())
			var log bytes.Buffer
			process := Process{Name: "the-service", Logger: slog.New(slog.NewTextHandler(&log, nil))}
			provider := must.Get(process.start(must.Get(chosenProtocol())))
			_, span := otel.Tracer("test").Start(t.Context(), "the-span")
			span.End()
			require.NoError(t, provider.Shutdown(t.Context()))

			require.Len(t, uploads, 1, log.String())
			got := <-uploads
			require.Equal(t, upload{"a b", c.kind, got.body}, got)
			require.Contains(t, got.body, "the-span")
			require.Contains(t, got.body, "the-service")
			require.Contains(t, otel.GetTextMapPropagator().Fields(), "x-b3-traceid")
			require.Contains(t, log.String(), "TIMEOUT", "a bad setting is logged")
		})
	}
}

func TestABadSettingLogsNoSecret(t *testing.T) {
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	setenv(t, "_HEADERS=s3cr3t,key=s3cr3t%zz _ENDPOINT=http://me:s3cr3t@%zz _TRACES_ENDPOINT="+web.URL)
	var log bytes.Buffer
	provider := must.Get(Process{Logger: slog.New(slog.NewTextHandler(&log, nil))}.start("http/protobuf"))
	require.NoError(t, provider.Shutdown(t.Context()))
	require.Contains(t, log.String(), "ENDPOINT")
	require.NotContains(t, log.String(), "s3cr3t")
}
