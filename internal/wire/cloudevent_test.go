package wire_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/settle/settle/internal/wire"
)

func idOf(source, id string) string {
	return wire.ReadEnvelope(map[string][]string{"ce-source": {source}, "ce-id": {id}}, nil).CommandID
}

func TestCloudEventHeadersGiveTheCommandID(t *testing.T) {
	for _, c := range []struct{ source, id, want string }{
		{"/shop", "order%2042", "/shop order 42"},
		{`"/shop"`, `"a \"b\"%21"`, `/shop a "b"!`},
		{"/shop", "%2541", "/shop %41"},
		{"/shop", "50%de", "/shop 50%de"},
		{"HTTPS://Ada@Shop.Example/North%7e?Q", "1", "https://Ada@shop.example/North~?Q 1"},
		{"/zoë b", "1", "/zo%C3%AB%20b 1"},
		{"/zo%c3%ab%2520b", "1", "/zo%C3%AB%20b 1"},
		{"/%" + strings.Repeat("25", 1<<20) + "41", "1", "/A 1"},
	} {
		require.Equal(t, c.want, idOf(c.source, c.id))
	}
	require.NotEqual(t, idOf("/a%20b", "c"), idOf("/a", "b%20c"))
	require.Regexp(t, `^ce-[0-9a-f]{32}$`, idOf("/a", "b%20"), "a header would lose the space")
}

func TestASourceGivesOneIDEscapedOrNot(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		source := rapid.StringMatching(`(a:|//|/)([aF2é /:@%]|%25|%2F|%20|%C3|%ab){0,8}`).Draw(t, "source")
		require.Equal(t, idOf(wire.EscapeAttribute(source), "1"), idOf(source, "1"))
	})
}

func TestOnlyAStructuredEventIsUnwrapped(t *testing.T) {
	const attributes = `{"specversion":"1.0","source":"/s","id":"1","type":"t"`
	const event = attributes + `,"data": {"n": 1.0}}`
	labelled := map[string][]string{"content-type": {"Application/CloudEvents+JSON; charset=utf-8"}, "Ce-Id": {"other"}}
	for name, c := range map[string]struct {
		headers       map[string][]string
		body          string
		byBody        bool
		data, problem string // no data means the body as it is
	}{
		"labelled":              {headers: labelled, body: "\uFEFF" + event, data: `{"n": 1.0}`},
		"unlabelled":            {body: event, byBody: true, data: `{"n": 1.0}`},
		"base64":                {body: attributes + `,"data":null,"data_base64":"e30="}`, byBody: true, data: `{}`},
		"text":                  {body: attributes + `,"datacontenttype":"text/plain","data":"{}"}`, byBody: true, data: `{}`},
		"not by its body":       {body: event},
		"data in binary mode":   {headers: map[string][]string{"ce-specversion": {"1.0"}}, body: event, byBody: true},
		"from Settle's client":  {headers: map[string][]string{wire.HeaderCommandID: {"1"}}, body: event, byBody: true},
		"nested in a command":   {body: `{"note":` + event + `}`, byBody: true},
		"cut short":             {headers: labelled, body: attributes, problem: "not a JSON object"},
		"without its source":    {body: `{"specversion":"1.0","id":"1"}`, byBody: true, problem: "has no source"},
		"with damaged base64":   {body: attributes + `,"data_base64":"e"}`, byBody: true, problem: "data_base64"},
		"in a batch":            {headers: map[string][]string{"Content-Type": {"application/cloudevents-batch+json"}}, body: "[]", problem: "one event at a time"},
		"of an earlier version": {body: `{"specversion":"0.3"}`, byBody: true, problem: "must be 1.0"},
	} {
		t.Run(name, func(t *testing.T) {
			m, err := wire.ToBinaryMode(c.headers, []byte(c.body), c.byBody)
			if c.problem != "" {
				require.ErrorContains(t, err, c.problem)
			} else {
				require.NoError(t, err)
			}
			require.Equal(t, c.data != "", m.Structured)
			if !m.Structured {
				require.Equal(t, c.body, string(m.Body))
				return
			}
			require.Equal(t, c.data, string(m.Body))
			stored := wire.ReadEnvelope(wire.DecodeHeaders(wire.EncodeHeaders(m.Headers, nil)), nil)
			require.Equal(t, wire.Envelope{CommandID: "/s 1"}, stored)
		})
	}
}

func TestADeadLetterKeepsTheExtensions(t *testing.T) {
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	headers := map[string][]string{
		"ce-expectedversion": {"3"}, "ce-correlationid": {"a%20b"}, "ce-traceparent": {trace},
		"ce-causationid": {"loses"}, wire.HeaderCausationID: {"wins"},
	}
	require.Equal(t,
		map[string]string{wire.HeaderExpectedVersion: "3", wire.HeaderCorrelationID: "a b", wire.HeaderTraceparent: trace, wire.HeaderCausationID: "wins"},
		wire.ReadEnvelope(wire.DecodeHeaders(wire.EncodeHeaders(headers, nil)), nil).Carried)
}
