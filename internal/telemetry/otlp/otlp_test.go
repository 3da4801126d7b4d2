package otlp

import (
	"compress/gzip"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/settle/settle/internal/test/must"
)

// variables reads "NAME=value" pairs, where a leading _ stands for the exporter's prefix.
func variables(pairs string) environment {
	return func(name string) string {
		for pair := range strings.FieldsSeq(pairs) {
			if value, ok := strings.CutPrefix(pair, strings.Replace(name, prefix, "_", 1)+"="); ok {
				return value
			}
		}
		return ""
	}
}

func TestSettings(t *testing.T) {
	t.Parallel()
	for pairs, want := range map[string]string{
		"": "off",
		"_ENDPOINT=http://c OTEL_SDK_DISABLED=TRUE":        "off",
		"_ENDPOINT=http://c OTEL_TRACES_EXPORTER=none":     "off",
		"OTEL_TRACES_EXPORTER=otlp":                        "http://localhost:4318/v1/traces",
		"_ENDPOINT=http://c/base/":                         "http://c/base/v1/traces",
		"_ENDPOINT=http://c _TRACES_ENDPOINT=https://d/in": "https://d/in",
		"OTEL_TRACES_EXPORTER=zipkin":                      "must be otlp or none",
		"_ENDPOINT=http://c _PROTOCOL=grpc":                "must be http/protobuf",
		"_ENDPOINT=me:secret@c":                            "ENDPOINT must be like",
		"_ENDPOINT=http://c _HEADERS=secret":               "HEADERS must be like",
		"_ENDPOINT=http://c _TIMEOUT=5s":                   "milliseconds",
		"_ENDPOINT=http://c _COMPRESSION=zstd":             "gzip or none",
		"_ENDPOINT=http://c _CLIENT_KEY=secret":            "belong together",
	} {
		got := "off"
		if c, err := newClient(variables(pairs)); err != nil {
			got = err.Error()
		} else if c != nil {
			got = c.endpoint.String()
		}
		if !strings.Contains(got, want) || strings.Contains(got, "secret") {
			t.Errorf("%q gives %q, want %q", pairs, got, want)
		}
	}
}

func TestAnUploadIsRepeatedOnlyIfThatMayHelp(t *testing.T) {
	t.Parallel()
	answers := []int{http.StatusServiceUnavailable, http.StatusOK, http.StatusBadRequest}
	var requests atomic.Int64
	collector := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var data tracepb.TracesData
		must.Get(0, proto.Unmarshal(must.Get(io.ReadAll(must.Get(gzip.NewReader(r.Body)))), &data))
		if r.URL.Path != "/v1/traces" || r.Header.Get("Api-Key") != "a b=" || data.ResourceSpans[0].SchemaUrl != "mark" {
			t.Errorf("got %s %v %v", r.URL, r.Header, &data)
		}
		w.WriteHeader(answers[requests.Add(1)-1])
	}))
	defer collector.Close()
	authority := filepath.Join(t.TempDir(), "ca.pem")
	must.Get(0, os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: collector.Certificate().Raw}), 0o600))
	c := must.Get(newClient(variables("_TIMEOUT=90000 _COMPRESSION=gzip _HEADERS=api-key=a%20b= _ENDPOINT=" + collector.URL + " _CERTIFICATE=" + authority)))

	spans := []*tracepb.ResourceSpans{{SchemaUrl: "mark"}}
	if err := c.UploadTraces(t.Context(), spans); err != nil || requests.Load() != 2 {
		t.Errorf("past a busy collector: %v after %d requests", err, requests.Load())
	}
	if err := c.UploadTraces(t.Context(), spans); err == nil || requests.Load() != 3 {
		t.Errorf("after a refusal: %v after %d requests", err, requests.Load())
	}
}
