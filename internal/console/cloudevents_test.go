package console

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/wire"
)

var structuredMode = []string{"Content-Type", "application/cloudevents+json"}

// publish sends a command over NATS, with headers as pairs of name and value, and returns its verdict.
func (r *rig) publish(address, body string, headers ...string) (verdict client.Verdict) {
	r.t.Helper()
	inbox, err := r.env.NATS.SubscribeSync(nats.NewInbox())
	require.NoError(r.t, err)
	m := &nats.Msg{Subject: string(r.env.Namespace) + ".cmd." + address, Data: []byte(body), Header: nats.Header{wire.HeaderReplyTo: {inbox.Subject}}}
	for pair := range slices.Chunk(headers, 2) {
		m.Header.Add(pair[0], pair[1])
	}
	_, err = r.env.JS.PublishMsg(r.t.Context(), m)
	require.NoError(r.t, err)
	reply, err := inbox.NextMsg(time.Minute)
	require.NoError(r.t, err)
	require.NoError(r.t, json.Unmarshal(reply.Data, &verdict))
	return verdict
}

func depositEvent(source, id, members string) string {
	return fmt.Sprintf(`{"specversion": "1.0", "type": "account.deposit", "source": %q, "id": %q, %s}`, source, id, members)
}

func TestACloudEventIsAppliedOnceHoweverItIsSent(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	const data = `{"amount":1}`
	events := []struct{ source, id, escapedSource, escapedID string }{
		{"/shop", "order 42", "/shop", "order%2042"},
		{"/shops/north%20side", "1", "/shops/north%2520side", "1"},
		{"/shops/a%2Fb/zo%C3%AB?off=10%25", "100%", "/shops/a%252Fb/zo%25C3%25AB?off=10%2525", "100%25"},
		{"urn:shop", `zoë "x"`, `"urn:shop"`, `"zo%C3%AB \"x\""`},
	}
	for _, e := range events {
		binary := func(source, id string) []string {
			return []string{"ce-specversion", "1.0", "ce-type", "account.deposit", "ce-source", source, "ce-id", id}
		}
		structured := depositEvent(e.source, e.id, `"data": `+data)
		first := r.apply("deposit", "a", data, binary(e.escapedSource, e.escapedID)...)
		require.False(t, first.Duplicate)
		// The Go SDK escapes no header, and sends none with a structured event over NATS.
		for way, verdict := range map[string]client.Verdict{
			"HTTP, binary, Go SDK":     r.apply("deposit", "a", data, binary(e.source, e.id)...),
			"HTTP, structured":         r.apply("deposit", "a", structured, structuredMode...),
			"NATS, binary":             r.publish("account.deposit.a", data, binary(e.escapedSource, e.escapedID)...),
			"NATS, binary, Go SDK":     r.publish("account.deposit.a", data, binary(e.source, e.id)...),
			"NATS, structured":         r.publish("account.deposit.a", structured, structuredMode...),
			"NATS, structured, Go SDK": r.publish("account.deposit.a", structured),
			"NATS, forwarded":          r.publish("account.deposit.%61", structured),
		} {
			require.Equal(t, []any{first.CommandID, client.Applied, true}, []any{verdict.CommandID, verdict.Outcome, verdict.Duplicate}, way)
		}
	}
	require.Equal(t, int64(len(events)), r.balance("a"))
}

func TestACloudEventsExtensionsCountOverNATS(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	for _, verdict := range []client.Verdict{
		r.publish("account.deposit.a", `{"amount":1}`, "ce-specversion", "1.0", "ce-source", "/s", "ce-id", "1", "ce-expectedversion", "7"),
		r.publish("account.deposit.a", depositEvent("/s", "2", `"expectedversion": 7, "data": {"amount":1}`)),
	} {
		require.NotNil(t, verdict.Error)
		require.EqualValues(t, "version_mismatch", verdict.Error.Code)
	}
	r.publish("account.deposit.a", `{"amount":1}`, "ce-specversion", "1.0", "ce-source", "/s", "ce-id", "3", "ce-correlationid", "cart%207")
	r.get("/api/v1/aggregates/account/a/timeline").is(http.StatusOK, `"correlation_id":"cart 7"`)
}

func TestAStructuredCloudEventsDeadLetterIsExactAndRunsAgain(t *testing.T) {
	t.Parallel()
	r := newService(t)
	// fail returns the API's path of the event's dead letter.
	fail := func(id, event string) string {
		require.NotEqual(t, client.Applied, r.publish("account.deposit."+id, event).Outcome)
		path := fmt.Sprint("/api/v1/dead-letters/", as[deadletter.Listing](r.get("/api/v1/dead-letters?limit=1")).Letters[0].ID)
		require.Equal(t, event, string(as[deadletter.Detail](r.get(path)).Body))
		return path
	}
	const id, waitForVerdict = "bob@example.com", `{"wait":"60s"}` // the dot makes the consumer forward the command

	early := depositEvent("/s", "1", `"correlationid": "cart 7", "data": {"amount": 5}`) + "\n"
	stale := depositEvent("/s", "2", `"expectedversion": 0, "data": {"amount": 1000}`)
	earlyLetter, staleLetter := fail(id, early), fail(id, stale)
	r.open(id)
	r.post(earlyLetter+"/redrive", waitForVerdict).is(http.StatusOK, `"applied"`)
	r.post(staleLetter+"/redrive", waitForVerdict).is(http.StatusOK, "version_mismatch")
	require.Equal(t, stale, string(as[deadletter.Detail](r.get(staleLetter)).Body))
	r.post(staleLetter+"/discard", "").is(http.StatusOK)
	require.True(t, r.apply("deposit", id, early, structuredMode...).Duplicate)
	r.get("/api/v1/aggregates/account/"+id+"/timeline").is(http.StatusOK, `"correlation_id":"cart 7"`)

	quoted := fail(strings.ReplaceAll(id, ".", "%2E"), depositEvent("/s", "3", `"data": {"amount": "20"}`))
	approval := as[struct{ Approval string }](r.post(quoted+"/repair", `{"dry_run":true}`).is(http.StatusOK)).Approval
	r.post(quoted+"/repair", fmt.Sprintf(`{"wait":"60s","approval":%q}`, approval)).is(http.StatusOK, `"applied"`)
	require.Equal(t, int64(25), r.balance(id))

	r.get(fail("a", depositEvent("/s", "", `"data": {"amount": 1}`))).is(http.StatusOK, "the CloudEvent has no id")
}
