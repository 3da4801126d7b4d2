package console

import (
	"encoding/base64"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func TestPlainCommandsGetTheirVerdicts(t *testing.T) {
	t.Parallel()
	r := newService(t)
	const id = "a/b c.é%"
	r.open(id)
	first := r.apply("deposit", id, `{"amount": 9007199254740993}`, "Idempotency-Key", "pay-1", "Settle-Correlation-Id", "order-7")
	again := r.apply("deposit", id, `{"amount": 9007199254740993}`, "Settle-Command-Id", "pay-1")
	require.Equal(t, []any{id, false, true, int64(2)}, []any{first.AggregateID, first.Duplicate, again.Duplicate, again.Version})

	r.post(commandPath("close", id), "").is(422, `"outcome":"rejected"`)
	r.post(commandPath("deposit", id), `{"amount":`).is(422, `"code":"malformed"`)
	r.post(commandPath("deposit", id), `{"amount":1}`, "Settle-Expected-Version", "1").is(422, `"code":"version_mismatch"`)
	r.post(commandPath("deposit", id), `{"amount":1}`, "Settle-Expected-Version", "x").is(400, "whole number")
	r.post(commandPath("deposit", id), `{"amount":1}`, "Settle-Command-Id", "x", "Idempotency-Key", "y").is(400, "more than one")
	r.post(commandPath("depo.sit", id), `{}`).is(400, "command name")
	r.post("/api/v1/commands/account/deposit", `{}`).is(400, "id is empty")
	r.post("/api/v1/commands/account/deposit/a?wait=2h", `{}`).is(400, "wait must")
	r.post("/api/v1/commands", `{}`).is(400, "CloudEvent")
	require.Equal(t, int64(9007199254740993), r.balance(id))
	r.get("/api/v1/aggregates/account/a%2Fb%20c.%C3%A9%25/timeline").is(200, `"correlation_id":"order-7"`)
}

func TestAPathIsNeverReadAsAnotherID(t *testing.T) {
	t.Parallel()
	r := newService(t)
	for _, id := range []string{"carol/", "/carol", "a//b", "a/b", "a/../b", "./a", "a/.", "..", ""} {
		r.post("/api/v1/commands/account/open/"+id, `{"owner":"o"}`).is(400, "%2F")
	}
	for _, path := range []string{"/api/v1/aggregates/account/a/", "/api/v1/aggregates/account//a", "/api/v1/aggregates/account/a/../b"} {
		r.get(path).is(400, "%2F")
	}
	r.post("/api/v1//pause", "").is(400)
	r.post("/api/v1/dead-letters/./discard", `{"filter":{"all":true}}`).is(400)

	// net/http decodes every %2F of a path that also has a byte which should have been escaped.
	halfEscaped := &http.Request{URL: &url.URL{Scheme: "http", Host: r.config.Listener.Addr().String(), Opaque: "/api/v1/aggregates/account/é%2Ftimeline"}}
	response, err := r.browser.Do(halfEscaped)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, 400, response.StatusCode)
	r.get("/api/v1/status").is(200, `"paused":false`, `"received":0`)

	for spelling, id := range map[string]string{"carol%2F": "carol/", "a%2F%2Fb": "a//b", "%2E%2E": "..", "%2F": "/"} {
		require.Equal(t, id, as[client.Verdict](r.post("/api/v1/commands/account/open/"+spelling+"?wait=60s", `{"owner":"o"}`).is(200)).AggregateID)
	}
}

func TestCloudEventsInBothModesAreOneCommand(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("zoë")
	const path = "/api/v1/commands?wait=60s"
	structured := func(members string) answer {
		return r.post(path, `{"specversion":"1.0","source":"/shop","type":"com.example.account.deposit","subject":"zoë",`+members+`}`,
			"Content-Type", "application/cloudevents+json; charset=utf-8")
	}
	binary := []string{"ce-specversion", "1.0", "ce-source", "/shop", "ce-id", "1", "ce-type", "account.deposit", "ce-subject", "zo%C3%AB"}

	first := r.post(path, `{"amount":5}`, binary...).is(200, `"command_id":"/shop 1"`, `"duplicate":false`)
	structured(`"id":"1","data":{"amount":5}`).is(200, `"duplicate":true`)
	structured(`"id":"2","expectedversion":2,"data":null,"data_base64":"` + base64.StdEncoding.EncodeToString([]byte(`{"amount":20}`)) + `"`).is(200)
	structured(`"id":"3","expectedversion":2,"data":{"amount":1}`).is(422, "version_mismatch")
	r.post("/api/v1/commands/account/withdraw?wait=60s", `{"amount":1}`,
		"ce-specversion", "1.0", "ce-source", "/shop", "ce-id", "4", "ce-type", "refund", "ce-subject", "zo%C3%AB").is(200)

	structured(`"data":{}`).is(400, "has no id")
	structured(`"id":"5","specversion":"0.3"`).is(400, "specversion")
	structured(`"id":"5","type":"deposit"`).is(400, "AGGREGATE.COMMAND")
	structured(`"id":"5","subject":null`).is(400, "no subject")
	structured(`"id":"5","data":{},"data_base64":""`).is(400, "both")
	structured(`"id":`).is(400, "not a JSON object")
	r.post(path, `[]`, "Content-Type", "application/cloudevents-batch+json").is(415)

	var echo []string // as a broker would send the answer on
	for _, name := range []string{"ce-specversion", "ce-source", "ce-id", "ce-type"} {
		echo = append(echo, name, first.header.Get(name))
	}
	r.post(commandPath("deposit", "zoë"), first.body, echo...).is(http.StatusNoContent)
	require.Equal(t, int64(24), r.balance("zoë"))
}

func TestAStoredCommandWithNoVerdictIsAccepted(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	r.post("/api/v1/commands/account/open/a?wait=0", `{"owner":"o"}`).is(202, `"outcome":"pending"`)
	id := r.post("/api/v1/commands/account/deposit/a?wait=1ns", `{"amount":1}`).is(202).header.Get(wire.HeaderCommandID)
	r.post("/api/v1/commands/account/deposit/a?wait=50ms", `{"amount":1}`, wire.HeaderCommandID, id).is(202)

	r.consume()
	require.Equal(t, client.Applied, r.apply("deposit", "a", `{"amount":1}`, wire.HeaderCommandID, id).Outcome)
	require.Equal(t, int64(2), as[timeline.State](r.get("/api/v1/aggregates/account/a")).Version)
}

func TestAStopAnswersTheCommandsThatWait(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	answered := make(chan answer, 1)
	go func() { answered <- r.post(commandPath("open", "a"), `{"owner":"o"}`) }()
	testenv.Eventually(t, "the command to be stored", func() bool {
		stream, err := r.env.JS.Stream(t.Context(), r.env.Namespace.CommandStream())
		return err == nil && stream.CachedInfo().State.Msgs > 0
	})
	r.stop()
	testenv.Receive(t, "the answer", answered).is(202)
}

func TestACommandThatCannotBeStoredIsUnavailable(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	require.NoError(t, r.env.JS.DeleteStream(t.Context(), r.env.Namespace.CommandStream()))
	a := r.post(commandPath("open", "a"), `{"owner":"o"}`).is(503, "same id")
	require.NotEmpty(t, a.header.Get("Retry-After"))
	require.NotEmpty(t, a.header.Get(wire.HeaderCommandID))
	r.get("/").is(200, "NATS lacks a stream")
}

func TestVerdictsArriveUnderACustomInboxPrefix(t *testing.T) {
	t.Parallel()
	r := newService(t, func(c *Config) { c.InboxPrefix = "replies.bank." })
	require.Equal(t, client.Applied, r.apply("open", "a", `{"owner":"o"}`).Outcome)
}
