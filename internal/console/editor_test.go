package console

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/deadletter"
)

func (a answer) editor() string { return a.find(`(?s)<textarea[^>]*>\n(.*)</textarea>`) }

// edit presses a button of a letter's page, with this body in its editor.
func (r *rig) edit(page answer, action, body string, fields ...string) answer {
	r.t.Helper()
	return r.submit(page.path, append(fields, "action", action, "body", body, "seen", page.field("seen"),
		"aggregate", page.field("aggregate"), "aggregate_id", page.field("aggregate_id"), "command", page.field("command"))...)
}

func TestOnlyWhatTheEditorShowsCanBeSent(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	page := r.get(r.kill("deposit", "a", `{"amount": "1000"}`)).is(200, "Repair and redrive")
	for action, status := range map[string]int{"dry-run": 200, "guess": 200, "diagnose": 200, "repair": 409} {
		after := r.edit(page, action, `{"amount": 10}`, "note", "as agreed", "approval", page.field("approval")).is(status, "Your edit")
		require.Equal(t, []string{`{"amount": 10}`, "as agreed"}, []string{after.editor(), after.field("note")}, action)
		require.NotContains(t, after.body, `value="repair"`, action)
		require.Equal(t, 1, strings.Count(after.body, `class="primary`), action)
	}
	require.Equal(t, page.editor(), r.edit(page, "revert", `{"amount": 10}`).is(200, "Repair and redrive").editor())
	require.Zero(t, r.balance("a"))
	r.edit(page, "redrive", `{"amount": 10}`).is(200)
	r.await(page.path, "Resolved")
	require.Equal(t, int64(10), r.balance("a"))
}

func TestAnEditKeepsTheBytesThatCannotBeSeen(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	page := r.get(r.kill("deposit", "a", "{\"amount\": 1, \"reference\": \"Jos\xe9\"}"))
	require.Equal(t, `{"amount": 1, "reference": "Jos\xe9"}`, page.editor())
	r.edit(page, "redrive", `{"amount": 2, "reference": "Jos\xe9"}`).is(400, "would fail too")
	r.edit(page, "discard", `{"amount": 2}`, "why", "sent again").is(200, "Discarded", "sent again")

	const body = "{\r\n\t\"amount\":\t\"1\", \"reference\": \"\u202eab\\\\x41\"}"
	page = r.get(r.kill("deposit", "a", body)).is(200, `:\t&#34;1`)
	require.Equal(t, "{\\x0d\n\t\"amount\":\\x09\"1\", \"reference\": \"\\x{202e}ab\\\\x41\"}", page.editor())
	r.edit(page, "redrive", strings.Replace(page.editor(), `"1"`, "2", 1)).is(200)
	r.await(page.path, "Resolved")
	require.Equal(t, strings.Replace(body, `"1"`, "2", 1), as[deadletter.Detail](r.get("/api/v1" + page.path)).Actions[0].Body.String())
}

func TestALargeBodyShowsItsChangeAndCanBeDownloaded(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	start := "{" + strings.Repeat(" ", 410_000)
	page := r.get(r.kill("deposit", "a", start+`"amount": -7}`))
	r.edit(page, "redrive", start+`"amount": 8}`).is(200)
	closed := r.await(page.path, "Resolved").is(200, "<mark>8</mark>", "410,014 bytes in all")
	require.Less(t, len(closed.body), 2*maxBlock)

	original := r.get(closed.find(`href="([^"]*)">Download<`)).is(200)
	require.Equal(t, start+`"amount": -7}`, original.body)
	require.Equal(t, "application/octet-stream", original.header.Get("Content-Type"))
	require.Equal(t, start+`"amount": 8}`, r.get(closed.find(`href="([^"]*)">Download what was sent`)).is(200).body)
}

func TestARedriveThatChangedNothingIsShownAsADuplicate(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.apply("deposit", "a", `{"amount":5}`, "Settle-Command-Id", "c1")
	page := r.get(r.kill("deposit", "misspelt", `{"amount":5}`, "Settle-Command-Id", "c1"))
	r.edit(page, "redrive", page.editor()).is(200)
	r.await(page.path, "The redrive failed too")
	r.post("/api/v1"+page.path+"/redrive", `{"edit":{"aggregate_id":"a"},"wait":"60s"}`).is(200, `"verdicts":{"duplicate":1}`)
	r.get(page.path).is(200, "It was a duplicate")
	require.Equal(t, int64(5), r.balance("a"))
}

func TestACauseGivesItsAdviceAndARejectionIsNotRed(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	overdraft := r.kill("withdraw", "a", `{"amount":5}`)
	cause := r.get(r.get(overdraft).find(`href="([^"]*)">Same cause`)).is(200, "A business rule refused it")
	require.Equal(t, "Discard…", cause.find(`class="button primary"[^>]*>([^<]*)`))
	for _, page := range []answer{cause, r.get(overdraft), r.get("/dead-letters"), r.get("/dead-letters/list")} {
		require.NotRegexp(t, `class="[^"]*\bbad\b`, page.body, page.path)
	}

	cause = r.get(r.get(r.kill("deposit", "a", `{"amount": 10`)).find(`href="([^"]*)">Same cause`))
	require.Equal(t, "Repair…", cause.find(`class="button primary"[^>]*>([^<]*)`))
	r.finish(cause.find(bulkAction), "action", "guess").is(200, "Repairable only by a guess")

	r.post("/api/v1"+overdraft+"/discard", "", "Settle-Actor", "Ada").is(200)
	r.get("/dead-letters/list?status=discarded").is(200, "<th>Closed</th>", "by Ada")
	r.get(r.get(overdraft).find(`href="([^"]*)">Same cause`)).is(200, ">#"+path.Base(overdraft)+"<")

	for _, list := range []string{"/dead-letters", "/dead-letters/list"} {
		page := r.get(list+"?command=withdraw&since="+url.QueryEscape("last night")).is(400, "expected an age", "aria-invalid")
		require.Equal(t, []string{"withdraw", "last night"}, []string{page.field("command"), page.field("since")})
	}
}
