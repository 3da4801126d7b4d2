//go:build deploy

package deploy

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
)

func TestRunningOnWhatSomeoneElseProvisioned(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, natsUsers(), nats.UserInfo("admin", "a"))
	r := newRelease(t, map[string]string{
		"settle/DATABASE_URL": "postgres://settle_service:s@" + s.postgres.Addr() + "/postgres", "settle/NATS_URL": "nats://service:s@" + s.nats.Addr(),
	}, "migration.enabled=false")
	if _, ok := r.objects[migration]; ok {
		t.Error("the chart still has its job")
	}
	administer := func(sql string) {
		t.Helper()
		run(t, strings.ReplaceAll(sql, "DATABASE app", "DATABASE postgres"), "psql", "--set=ON_ERROR_STOP=1", "--file=-", s.postgres.URL())
	}
	administer(block(t, "operations.md", "sql", "CREATE ROLE") + `ALTER ROLE settle_service PASSWORD 's'`)
	schema := run(t, "", filepath.Join(bin, "consumer"), "migrate", "--print")
	administer("SET ROLE settle_owner;\n" + schema + read("grants.sql"))
	run(t, "", "env", "NATS_URL=nats://admin:a@"+s.nats.Addr(), "NATS_TIMEOUT=60s", "bash", "-euc", block(t, "operations.md", "sh", "nats stream add"))

	if p := r.launch(consumer); p.exit(t) == nil || !strings.Contains(p.log(), "migrate") {
		t.Fatalf("a consumer does not ask for its read model:\n%s", p.log())
	}
	grants, _, _ := strings.Cut(block(t, "operations.md", "sql", "OWNER TO"), "ALTER TABLE")
	grants, membership, _ := strings.Cut(grants, "GRANT settle_service")
	administer(grants)
	r.complete(consumer, "migrate")
	waiting := r.launch(consumer)
	waiting.await(t, "the missing grant to be named", func() bool { return strings.Contains(waiting.log(), "GRANT that role TO the owner") })
	r.terminate(waiting)
	administer("GRANT settle_service" + membership)

	r.serve(consumer)
	relays := []*pod{r.serve(relay)}
	stop := s.load.start(t)
	s.progress()
	s.roll(r, relay, relays) // a successor reads the stream's last event
	stop()
	s.verify()
	r.complete(consumer, "doctor")
}
