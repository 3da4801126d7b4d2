package console

import (
	"html"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/testenv"
)

// hidden returns a page's hidden fields, as pairs of name and value.
func (a answer) hidden() (fields []string) {
	for _, match := range regexp.MustCompile(`type="hidden" name="([^"]*)" value="([^"]*)"`).FindAllStringSubmatch(a.body, -1) {
		fields = append(fields, html.UnescapeString(match[1]), html.UnescapeString(match[2]))
	}
	return fields
}

func TestTheSignInPageLeadsToTheOverview(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t), withToken)
	form := r.get("/sign-in").is(http.StatusUnauthorized, "Sign in")
	require.Equal(t, "/", r.submit("/sign-in", append(form.hidden(), "token", token)...).is(http.StatusOK).path)
	require.Equal(t, "/", r.get("/sign-in").is(http.StatusOK).path)
}

func TestAFormOutlivesItsSessionAndAnOutage(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t), withToken)
	typed := []string{"body", "{\n\"name\": \"<b>\"}", "name", "not the operator's"}
	form := r.submit("/pause?x=1", typed...).is(http.StatusUnauthorized, "Your session has ended")
	form = r.submit("/sign-in", append(form.hidden(), "token", "wrong")...).is(http.StatusUnauthorized, "Your session has ended")
	page := r.submit("/sign-in", append(form.hidden(), "token", token, "name", "Ada")...).is(http.StatusOK, "That was not done", "Sign out")
	require.Equal(t, typed, page.hidden())
	r.get("/api/v1/status").is(http.StatusOK, `"paused":false`)

	const again = `id="unsent"[^>]* action="([^"]*)"`
	r.env.Exec(`ALTER TABLE settle.ended_sessions RENAME TO gone`)
	page = r.submit(page.find(again), page.hidden()...).is(http.StatusServiceUnavailable)
	require.Equal(t, typed, page.hidden())
	r.env.Exec(`ALTER TABLE settle.gone RENAME TO ended_sessions`)
	r.submit(page.find(again), page.hidden()...).is(http.StatusOK, "Ada (console, 127.0.0.1) paused")
}

func TestTheConsoleKnowsItsAddressBehindAProxy(t *testing.T) {
	t.Parallel()
	for _, wrong := range []string{"/settle", "ops.example", "ftp://ops.example", "https://a:b@ops.example", "https://ops.example/a/../b", "https://ops.example/?a"} {
		_, err := ParsePublicURL(wrong, token)
		require.ErrorContains(t, err, "must be such as", wrong)
	}
	_, err := ParsePublicURL("https://ops.example", "")
	require.ErrorContains(t, err, "needs a token")

	public, err := ParsePublicURL("https://Ops.example/tools/settle/", token)
	require.NoError(t, err)
	r := newConsole(t, testenv.New(t), withToken, func(c *Config) { c.PublicURL = public })
	r.url = strings.TrimSuffix(r.url, public.Path)
	const bearer = "Bearer " + token
	for _, path := range []string{"/tools/settle/dead-letters", "/dead-letters"} { // a proxy may strip the prefix
		r.get(path, "Host", "ops.example", "Authorization", bearer).is(http.StatusOK, `href="/tools/settle/dead-letters/list"`)
	}
	r.get("/", "Host", "other.example", "Authorization", bearer).is(http.StatusForbidden)
	r.post("/tools/settle/api/v1/pause", "", "Origin", "https://other.example", "Authorization", bearer).is(http.StatusForbidden)
	r.post("/tools/settle/api/v1/pause", "", "Origin", "https://ops.example", "Authorization", bearer).is(http.StatusOK)
}
