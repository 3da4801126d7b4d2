//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// roll does what the Deployment's strategy says: one more, then one fewer.
func (s *site) roll(r *release, workload string, pods []*pod) {
	for i, old := range pods {
		pods[i] = r.serve(workload)
		s.progress()
		r.terminate(old)
		s.progress()
	}
}

func TestARollingRestartUnderLoadLosesAndReordersNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets())
	r.complete(migration)
	consumers := []*pod{r.serve(consumer), r.serve(consumer), r.serve(consumer)}
	relays := []*pod{r.serve(relay), r.serve(relay)}
	stop := s.load.start(t)
	s.progress()

	r.complete(migration)
	s.roll(r, consumer, consumers)
	s.roll(r, relay, relays)
	stop()
	s.verify()
	if fewest := s.count(`SELECT min(epoch) FROM settle.leases`); fewest < 2 {
		t.Error("some lease never changed hands")
	}
}

func TestStandbysAreReadyAndAnOutageFailsOnlyReadiness(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	secrets := s.secrets()
	secrets["console/token"] = strings.Repeat("s3cret", 6)
	r := newRelease(t, secrets, fmt.Sprint("streams.partitions=1,console.tokenSecret=console,console.port=", freePort()))
	r.complete(migration)
	// There are two leases for three consumers, and one for two relays.
	pods := []*pod{r.serve(consumer), r.serve(consumer), r.serve(consumer), r.serve(relay), r.serve(relay)}
	if status, body := get("http://" + pods[0].addr("console") + "/api/v1/status"); status != http.StatusUnauthorized {
		t.Errorf("without its token, the console answers %d: %s", status, body)
	}
	awaitReadiness := func(want bool) {
		t.Helper()
		for _, p := range pods {
			c := p.spec.Containers[0]
			p.await(t, "readiness to change", func() bool { return p.passes(c.ReadinessProbe) == want })
			if !p.passes(c.LivenessProbe) {
				t.Errorf("%s would be restarted", c.Command)
			}
		}
	}
	awaitMetrics := func(present, absent string) {
		t.Helper()
		testenv.Eventually(t, present+" without "+absent, func() bool {
			_, text := get("http://" + pods[0].addr("ops") + "/metrics")
			return strings.Contains(text, "settle_outage 1") && strings.Contains(text, present) && !strings.Contains(text, absent)
		})
	}
	// A dead letter's error may quote its body.
	must.Get(s.js.Publish(t.Context(), "settle.cmd.account.open.ann", []byte(`{"owner": "s3cret", "currency": "s3cret", "s3cret": 1}`)))
	s.awaitQuiet()
	must.Get(0, s.postgres.Crash())
	awaitReadiness(false)
	awaitMetrics("settle_commands_waiting", "settle_dead_letters")
	must.Get(0, s.postgres.Restart(t.Context()))
	awaitReadiness(true)

	must.Get(0, s.nats.Stop())
	awaitReadiness(false)
	awaitMetrics("settle_dead_letters", "settle_commands_waiting")
	must.Get(0, s.nats.Restart(t.Context()))
	awaitReadiness(true)
	r.terminate(pods...)

	password, _ := must.Get(url.Parse(s.postgres.URL())).User.Password()
	var logs string
	for _, p := range pods {
		logs += p.log()
	}
	for line := range strings.Lines(logs) {
		if !json.Valid([]byte(line)) || strings.Contains(line, "s3cret") || strings.Contains(line, password) {
			t.Errorf("not JSON, or with a body or a secret: %s", line)
		}
	}
	if !strings.Contains(logs, `"aggregate_id":"ann"`) {
		t.Error("the dead letter was not logged")
	}
}
