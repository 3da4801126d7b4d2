//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"

	"github.com/settle/settle/internal/test/must"
)

func TestRulesPassPromtoolAndHaveRunbookEntries(t *testing.T) {
	t.Parallel()
	rendered := render(t, everything)["PrometheusRule/bank"].at("spec").String()
	run(t, "", "promtool", "check", "rules", "chart/files/alerts.yaml", write(filepath.Join(t.TempDir(), "rules"), rendered))
	run(t, "", "promtool", "test", "rules", "alerts_test.yaml")
	for _, rule := range rules(t) {
		if !strings.Contains(read("alerts_test.yaml"), "alertname: "+rule.Alert+"\n") || !strings.Contains(read("../docs/observability.md"), "### "+rule.Alert+"\n") {
			t.Errorf("%s lacks a unit test or a runbook entry", rule.Alert)
		}
	}
}

type rule struct{ Alert, Expr string }

func rules(t *testing.T) []rule {
	var file struct{ Groups [1]struct{ Rules []rule } }
	must.Get(0, yaml.Unmarshal([]byte(read("chart/files/alerts.yaml")), &file))
	if len(file.Groups[0].Rules) == 0 {
		t.Fatal("there are no rules")
	}
	return file.Groups[0].Rules
}

// queries returns each selector of the rules, and each query of the dashboard.
func queries(t *testing.T) (all []string) {
	for _, rule := range rules(t) {
		if strings.Count(rule.Expr, "settle_") != strings.Count(rule.Expr, `{job="settle"`)-strings.Count(rule.Expr, "up{") {
			t.Errorf("%s names a metric without its job", rule.Alert)
		}
		all = append(all, regexp.MustCompile(`\w+\{[^}]*\}`).FindAllString(rule.Expr, -1)...)
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must.Get(0, json.Unmarshal([]byte(read("chart/files/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			all = append(all, strings.NewReplacer("$job", "settle", "$__rate_interval", "5m").Replace(target.Expr))
		}
	}
	return all
}

func TestEveryQueryFindsDataInARealPrometheus(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets(), "consumer.args[0]=--retain-journal=90d")
	r.complete(migration)
	addrs := []any{r.serve(consumer).addr("ops"), r.serve(relay).addr("ops")}
	targets := fmt.Sprintf("[%q, %q]", addrs...)
	for subject, body := range map[string]string{
		"account.open.ann": `{"owner":"Ann"}`, "account.open.zzz": `{"zzz`, "account.deposit.nobody": `{"amount":1}`,
		"account.zzz.a": `{}`, "zzz.open.a": `{}`, "zzz": `{}`,
	} {
		must.Get(s.js.Publish(t.Context(), "settle.cmd."+subject, []byte(body)))
	}
	dir, addr := t.TempDir(), fmt.Sprintf("127.0.0.1:%d", freePort())
	config := write(filepath.Join(dir, "config"), `scrape_configs: [{job_name: settle, scrape_interval: 2s, static_configs: [{targets: `+targets+`}]}]`)
	prometheus := start(t, exec.Command("prometheus", "--config.file="+config, "--storage.tsdb.path="+dir, "--web.listen-address="+addr))

	// The figures that are measured on the servers must also be right.
	figures := []string{
		`settle_dead_letters{status="open"} >= 1`, `settle_partitions == 17`, `settle_leases_held{role="consumer"} == 17`,
		`settle_members{role="relay"} == 1`, `max_over_time(settle_commands_waiting[5m]) >= 1`, `max_over_time(settle_commands_oldest_age_seconds[5m]) > 0`,
		`sum({__name__=~"settle_(verdicts|retries)_total",aggregate="unknown"}) >= 3`,
	}
	for _, query := range append(queries(t), figures...) {
		prometheus.await(t, "data for "+query, func() bool {
			status, body := get("http://" + addr + "/api/v1/query?query=" + url.QueryEscape(query))
			if status == http.StatusBadRequest {
				t.Fatalf("%s: %s", query, body)
			}
			return strings.Contains(body, `"value":`)
		})
	}

	var docs string
	for _, page := range must.Get(filepath.Glob("../docs/*.md")) {
		docs += read(page)
	}
	for _, addr := range addrs {
		_, text := get(fmt.Sprintf("http://%s/metrics", addr))
		run(t, text, "promtool", "check", "metrics")
		if line := regexp.MustCompile(`.*zzz.*`).FindString(text); line != "" {
			t.Errorf("a producer's text is in %s", line)
		}
		for _, match := range regexp.MustCompile(`# TYPE (settle_\w+)`).FindAllStringSubmatch(text, -1) {
			if !regexp.MustCompile("`" + match[1] + "[`{]").MatchString(docs) {
				t.Errorf("the docs do not have %s", match[1])
			}
		}
	}
}

func TestSpansReachTheCollectorBeforeAPodExits(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	got := map[string]string{}
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var data tracepb.TracesData
		must.Get(0, proto.Unmarshal(must.Get(io.ReadAll(r.Body)), &data))
		mu.Lock()
		defer mu.Unlock()
		for _, source := range data.ResourceSpans {
			for _, a := range source.Resource.Attributes {
				for _, span := range source.ScopeSpans[0].Spans {
					if a.Key == "service.name" {
						got[a.Value.GetStringValue()] += fmt.Sprintf("%s %x", span.Name, span.TraceId)
					}
				}
			}
		}
	}))
	defer collector.Close()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets(), "tracing.sampleRatio=0,tracing.endpoint="+collector.URL)
	r.complete(migration)
	pods := []*pod{r.serve(consumer), r.serve(relay)}
	trace := strings.Repeat("ab", 16)
	for id, header := range map[string]nats.Header{"ann": {"traceparent": {"00-" + trace + "-" + trace[:16] + "-01"}}, "bob": nil} {
		must.Get(s.js.PublishMsg(t.Context(), &nats.Msg{Subject: "settle.cmd.account.open." + id, Header: header, Data: []byte(`{"owner":"A"}`)}))
	}
	s.awaitQuiet()
	r.terminate(pods...)
	mu.Lock()
	defer mu.Unlock()
	if want := map[string]string{"bank-consumer": "process account.open " + trace, "bank-relay": "publish account.opened " + trace}; !maps.Equal(got, want) {
		t.Errorf("the collector got %q, want %q", got, want)
	}
}
