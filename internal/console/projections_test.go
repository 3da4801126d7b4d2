package console

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

func TestARequestWaitsForAnAsyncModel(t *testing.T) {
	t.Parallel()
	m := projection.Async("owners", `CREATE TABLE owners (id text PRIMARY KEY, owner text CHECK (owner <> '<nobody>'))`)
	projection.On(m, func(w *projection.Writer, e event.Of[ledger.Opened]) {
		w.Row("owners", e.AggregateID).Set("owner", e.Data.Owner)
	})
	r := newService(t, func(c *Config) { c.Registry = registryOf(t, ledger.Aggregate(), m) })
	const wait = "/api/v1/projections/owners/wait"
	open := func(id, owner string) (verdict string) {
		return r.post(commandPath("open", id), `{"owner":"`+owner+`"}`).is(http.StatusOK).body
	}

	r.post("/api/v1/pause/owners", "").is(http.StatusOK)
	verdict := open("ann", "Ann")
	r.post(wait+"?wait=0s", verdict).is(http.StatusAccepted, `{"reached":false}`)
	r.get("/api/v1/projections").is(http.StatusOK, `"name":"owners","kind":"async","state":"paused"`, `"behind":1,`)
	r.post("/api/v1/resume/owners", "").is(http.StatusOK)
	r.post(wait+"?wait=60s", verdict).is(http.StatusOK, `{"reached":true}`)
	require.Equal(t, []string{"Ann"}, testenv.Query[string](r.env, `SELECT owner FROM `+r.env.Schema.Name()+`_read.owners`))

	r.post(wait+"?wait=60s", open("bob", "<nobody>")).is(http.StatusConflict, "account/bob@1", "dead letter")
	r.get("/api/v1/projections").is(http.StatusOK, `"held":1,`, "owners_owner_check")

	r.post("/api/v1/projections/others/wait", verdict).is(http.StatusNotFound, "no read model")
	r.post(wait, `{"outcome":"pending"}`).is(http.StatusBadRequest, "is no verdict")
	r.post(wait, `{"outcome":"applied","events":[{"aggregate":"account","aggregate_id":"\u0000","version":1}]}`).is(http.StatusBadRequest)
	r.post(wait+"?wait=1h", verdict).is(http.StatusBadRequest)
}

func TestTheStatusSaysWhyCommandsWaitForAModel(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	r.env.Exec(`
		INSERT INTO settle.members (id, role, name, build, catalog, expires_at)
		VALUES (gen_random_uuid(), 'consumer', 'new', 'b', '{"inline models": "users f", "subscriber users": "f"}', now() + interval '1 hour');
		INSERT INTO settle.subscriptions (name, kind, fingerprint, origin) VALUES ('users', 'inline', 'f', 0);
		INSERT INTO settle.model_copies (name, kind, fingerprint, position, pace) VALUES ('users', 'inline', 'f', 1000, 100);
		INSERT INTO settle.event_log (last_position, streams, versions) VALUES (10000, '{a/b}', '{1}')`)
	const reason = "the new tables of users have read 1000 of 10000 events, and need about 1m30s more"
	r.get("/").is(http.StatusOK, "Waiting for read models", reason)
	r.get("/api/v1/status").is(http.StatusOK, `"standstill":{"since":"2`, reason)
}
