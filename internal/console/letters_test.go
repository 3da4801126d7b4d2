package console

import (
	"fmt"
	"net/url"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/deadletter"
)

// counts is the part of a report that tests compare.
type counts struct {
	Selected                             int
	Rejections                           int `json:"rejections_left_out"`
	Conflicts                            int `json:"id_conflicts_left_out"`
	Diagnoses, Trials, Effects, Verdicts map[string]int
}

func TestTheAPITakesDeadLettersFromCauseToVerdict(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	for n := range 3 {
		r.kill("deposit", "a", fmt.Sprintf(`{"amount": %d,}`, n+1))
	}
	missing, overdraft, hopeless := r.kill("deposit", "b", `{"amount":50}`), r.kill("withdraw", "a", `{"amount":5}`), r.kill("deposit", "a", `{}`)
	causes := as[deadletter.Grouping](r.get("/api/v1/dead-letters/causes").is(200))
	require.Equal(t, []int64{4, 3}, []int64{causes.Causes, causes.Groups[0].Count})

	r.post("/api/v1/dead-letters/discard", ``).is(400, "say which")
	r.post("/api/v1/dead-letters/discard", `{"filter":{"all":true},"dryrun":true}`).is(400, "dryrun")
	r.post("/api/v1/dead-letters/discard?dry_run=true", `{"filter":{"all":true}}`).is(400, "query")
	require.Equal(t, counts{Selected: 6}, as[counts](r.post("/api/v1/dead-letters/discard", `{"filter":{"all":true},"dry_run":true}`).is(200)))

	preview := r.post("/api/v1/dead-letters/repair", `{"filter":{"all":true},"dry_run":true}`).is(200, "trailing_comma")
	require.Equal(t, counts{Selected: 5, Rejections: 1, Diagnoses: map[string]int{"repaired": 3, "unrepaired": 2}}, as[counts](preview))
	require.Zero(t, r.balance("a"))
	repaired := r.post("/api/v1/dead-letters/repair", `{"filter":{"cause":"`+causes.Groups[0].Cause+`"},"wait":"60s"}`).is(200)
	require.Equal(t, map[string]int{"applied": 3}, as[counts](repaired).Verdicts)
	r.get("/api/v1/dead-letters/repairs").is(200, `"count":3`)

	r.open("b")
	require.Equal(t, map[string]int{"applied": 1}, as[counts](r.post("/api/v1"+missing+"/redrive", `{"dry_run":true}`).is(200)).Trials)
	r.post("/api/v1"+missing+"/redrive", `{"wait":"60s"}`).is(200, `"verdicts":{"applied":1}`)
	r.post("/api/v1"+hopeless+"/redrive", `{"edit":{"body":"{\"amount\":100}"},"wait":"60s"}`).is(200, `"verdicts":{"applied":1}`)
	r.post("/api/v1"+overdraft+"/discard", `{"note":"no"}`, "Settle-Actor", "Ada").is(200)
	r.post("/api/v1"+overdraft+"/redrive", ``).is(409)
	r.post("/api/v1/dead-letters/999/redrive", ``).is(404)
	r.post("/api/v1"+overdraft+"/discard", `{"filter":{"ids":[1]}}`).is(400, "takes no ids")

	r.get("/api/v1"+overdraft).is(200, `"actor":"Ada (api, 127.0.0.1)"`)
	require.Empty(t, as[deadletter.Listing](r.get("/api/v1/dead-letters")).Letters)
	require.Equal(t, []int64{106, 50}, []int64{r.balance("a"), r.balance("b")})
}

func TestABulkChangeSaysThatItLeavesOutIDConflicts(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.post(commandPath("deposit", "a"), `{"amount":1}`, "Settle-Command-Id", "c1").is(200)
	r.post(commandPath("deposit", "a"), `{"amount":20}`, "Settle-Command-Id", "c1").is(422, "id_conflict")
	for _, verb := range []string{"redrive", "repair"} {
		require.Equal(t, counts{Conflicts: 1}, as[counts](r.post("/api/v1/dead-letters/"+verb, `{"filter":{"all":true},"wait":"60s"}`).is(200)))
		r.get("/bulk?verb="+verb).is(200, "Nothing to "+verb, "1 id conflict left out")
	}
	r.kill("deposit", "b", `{`)
	r.get("/bulk?verb=redrive").is(200, "Redrive 1 dead letter?", "1 id conflict left out")
	require.Equal(t, int64(1), r.balance("a"))

	action := r.get("/bulk?verb=redrive&code=id_conflict").is(200, "Each runs as a further command").find(`action="(/bulk[^"]*)"`)
	r.await(r.submit(action).path, "Finished").is(200, "Applied")
	require.Equal(t, int64(21), r.balance("a"))
}

func TestAQueryWithAnUnknownOrRepeatedKeyIsRefused(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.get("/api/v1/dead-letters?id=a").is(400, `unknown key \"id\"`, "aggregate_id")
	r.get("/api/v1/dead-letters/causes?cursor=1").is(400, "cursor")
	r.get("/api/v1/dead-letters?code=invalid&code=malformed").is(400, "more than once")
	r.get("/api/v1/dead-letters?code=%zz").is(400, "cannot be read")
	r.get("/api/v1/aggregates/account/a?revision=0").is(400, "revision")
	r.post("/api/v1/pause?dry_run=true", "").is(400, "takes no query")
	r.get("/api/v1/status").is(200, `"paused":false`)
}

func TestEveryListHasATextCursorAndEveryBodyOneForm(t *testing.T) {
	t.Parallel()
	r := newService(t)
	page := r.kill("deposit", "a", "\xff")
	r.kill("deposit", "a", `{`)
	next := r.get("/api/v1/dead-letters?limit=1").is(200).find(`"next":"([^"]+)"`)
	r.get("/api/v1/dead-letters?limit=1&cursor="+next).is(200, `"id":`+path.Base(page)+`,`)
	r.get("/api/v1"+page).is(200, `"body":{"base64":"/w=="}`)
	r.get("/api/v1/aggregates/account/a/timeline").is(200, `"body":{"base64":"/w=="}`, `"body":"{"`)
}

func TestEveryRequestReadsTimesAsTheCommandLineDoes(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.kill("deposit", "a", `{`)
	for _, past := range []string{"7d", "90m", "2001-02-03", "2001-02-03T04:05:06Z"} {
		for key, want := range map[string]int{"since": 1, "until": 0} {
			bound := fmt.Sprintf(`{%q: %q}`, key, past)
			require.Len(t, as[deadletter.Listing](r.get("/api/v1/dead-letters?"+key+"="+past).is(200)).Letters, want, bound)
			require.Equal(t, want, as[counts](r.post("/api/v1/dead-letters/discard", `{"dry_run":true,"filter":`+bound+`}`).is(200)).Selected, bound)
			r.post("/api/v1/replay", bound).is(200, fmt.Sprintf(`"total":%d,`, want))
		}
	}
	r.post("/api/v1/dead-letters/discard", `{"filter":{"all":true,"until":"0001-01-01T00:00:00Z"}}`).is(400, "expected an age")
}

func TestAGroupIsChangedOnlyAsFarAsItWasCounted(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	for range 3 {
		r.kill("deposit", "a", `{"amount": "10"}`)
	}
	group := r.get(r.get("/dead-letters").find(`class="open" href="([^"]*)"`)).is(200, "3 commands with one cause")
	action := r.get(group.find(`href="([^"]*)">Repair`)).is(200, "Repair 3 dead letters?").find(`method="post" action="(/bulk[^"]*)"`)
	late := r.kill("deposit", "a", `{"amount": "10"}`)

	preview := r.await(r.submit(action, "dry_run", "1").path, "Finished").is(200, "Repair and redrive 3", "<mark>")
	require.Zero(t, r.balance("a"))
	r.await(r.submit(preview.find(`action="(/bulk[^"]*)"`)).path, "Finished").is(200, "Applied")
	require.Equal(t, int64(30), r.balance("a"))
	r.get("/api/v1"+late).is(200, `"status":"open"`)
	r.get("/dead-letters").is(200, "Repairs so far", "quoted number")

	r.submit("/bulk?verb=discard").is(400, "counts its dead letters")
	r.await(r.submit(r.get("/bulk?verb=redrive").find(`action="(/bulk[^"]*)"`), "dry_run", "1").path, "Finished").is(200, "Would be dead lettered")
	r.await(r.submit(r.get("/bulk?verb=discard").find(`action="(/bulk[^"]*)"`)).path, "Finished").is(200, "Discarded")
	r.get("/dead-letters").is(200, "No dead letters")
	r.get(late).is(200, "It will never run")
}

func TestALetterThatFailsAgainAfterTheCountIsNotDiscarded(t *testing.T) {
	t.Parallel()
	r := newService(t)
	again, other := r.kill("deposit", "a", `{`), r.kill("deposit", "a", `{`)
	action := r.get("/bulk?verb=discard").find(`action="(/bulk[^"]*)"`)
	r.post("/api/v1"+again+"/redrive", `{"wait":"60s"}`).is(200, `"verdicts":{"dead_lettered":1}`)
	r.finish(action).is(200, "not the ones that were approved")
	r.get("/api/v1"+again).is(200, `"status":"open"`)
	r.get("/api/v1"+other).is(200, `"status":"open"`)
}

func TestABulkChangeCanBeStopped(t *testing.T) {
	t.Parallel()
	r := newService(t)
	const letters = 100 // at one a second, longer than a test waits
	for range letters {
		r.post(commandPath("deposit", "a"), `{`).is(422)
	}
	job := r.submit(r.get("/bulk?verb=discard").find(`action="(/bulk[^"]*)"`), "rate", "1").is(200, "Running").path
	r.await(r.submit(job).path, "Stopped")
	require.NotZero(t, as[deadletter.Grouping](r.get("/api/v1/dead-letters/causes")).Letters)
}

func TestOnlyTheRepairThatWasShownIsApplied(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	path := r.kill("deposit", "a", `{"amount": 10`)
	seen := r.get(path).is(200, "Try guessing").field("seen")
	guess := r.submit(path, "seen", seen, "action", "diagnose", "mode", "aggressive").is(200, "Contains a guess")

	r.submit(path, "seen", seen, "action", "repair", "approval", guess.field("approval")).is(409, "not the ones that were approved")
	r.submit(path, "seen", seen, "action", "repair", "mode", "aggressive", "approval", "other").is(409, "not the ones that were approved")
	r.submit(path, "seen", "0", "action", "discard").is(409, "failed again")
	require.Zero(t, r.balance("a"))
	r.submit(path, "seen", seen, "action", "repair", "mode", "aggressive", "approval", guess.field("approval")).is(200)
	r.await(path, "Resolved")
	require.Equal(t, int64(10), r.balance("a"))
}

func TestTheEditorKeepsWhatWasNotEdited(t *testing.T) {
	t.Parallel()
	r := newService(t)
	path := r.kill("deposit", "a\nb", "\n{\n\"amount\": 7\r}")
	r.open("a\nb")
	page := r.get(path).is(200)
	form := func(action, body string) answer {
		return r.submit(path, "seen", page.field("seen"), "action", action, "body", strings.ReplaceAll(body, "\n", "\r\n"),
			"aggregate", "account", "aggregate_id", page.field("aggregate_id"), "command", "deposit")
	}
	form("redrive", `{"amount": "my edit"}`).is(400, "would fail too", "my edit")
	form("dry-run", `{"amount": 8}`).is(200, "it would be applied", "balance&#34;:8")
	form("redrive", page.find(`(?s)<textarea[^>]*>\n(.*)</textarea>`)).is(200)
	r.await(path, "Resolved")
	require.Nil(t, as[deadletter.Detail](r.get("/api/v1" + path)).Actions[0].Body, "the original bytes ran")
	require.Equal(t, int64(7), r.balance("a\nb"))
}

func TestALetterWithNoUsableAddressCanBeGivenOne(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	_, err := r.env.JS.Publish(t.Context(), string(r.env.Namespace)+".cmd.account", []byte(`{"amount":3}`))
	require.NoError(t, err)
	path := r.await("/dead-letters/list", `class="open"`).find(`class="open" href="([^"]*)"`)
	r.submit(path, "seen", r.get(path).is(200).field("seen"), "action", "redrive",
		"aggregate", "account", "aggregate_id", "a", "command", "deposit", "body", `{"amount":3}`).is(200)
	r.await(path, "Resolved").is(200, "of the redrive")
	require.Equal(t, int64(3), r.balance("a"))
}

func TestAReactionsLetterIsRedrivenUnedited(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	welcome := handlers.NewReaction("welcome")
	handlers.React(welcome, func(*handlers.ReactionContext, event.Of[ledger.Opened]) error {
		if calls.Add(1) <= 2 {
			return errors.Invalid("no such mailbox")
		}
		return nil
	})
	r := newService(t, func(c *Config) { c.Registry = registryOf(t, ledger.Aggregate(), welcome) })
	r.open("a")
	path := r.await("/dead-letters/list", "no such mailbox").find(`class="open" href="([^"]*)"`)
	page := r.get(path).is(200, "An event handler failed")
	require.NotContains(t, page.body, "<textarea")
	r.submit(path, "seen", page.field("seen"), "action", "redrive").is(200)
	r.submit(path, "seen", r.await(path, "The redrive failed too").field("seen"), "action", "redrive").is(200)
	r.await(path, "Resolved")
	require.Equal(t, int32(3), calls.Load())
	r.await("/", "<td>welcome")
}

func TestUsersTextStaysTextOnEveryPage(t *testing.T) {
	t.Parallel()
	r := newService(t)
	const markup = `"'></textarea><xmp>`
	id := markup + "\x1b[2J\u202e"
	r.open(id)
	r.apply("deposit", id, `{"amount":1,"reference":"</code><xmp>"}`, "Settle-Command-Id", markup)
	letter := r.kill("deposit", id, `{"</textarea><xmp>":1}`, "Settle-Command-Id", markup+"2", "Settle-Correlation-Id", markup)
	r.post("/api/v1/pause", "", "Settle-Actor", markup).is(200)
	query := url.QueryEscape(id)
	pages := []answer{r.submit("/replay", "aggregate", "account", "id", query, "command_id", url.QueryEscape(markup))}
	for _, path := range []string{
		"/", "/dead-letters", "/dead-letters/list", letter, "/bulk?verb=discard", "/aggregates",
		"/timeline?aggregate=account&id=" + query, "/dead-letters/" + url.PathEscape(markup), "/dead-letters?code=" + url.QueryEscape(markup),
	} {
		pages = append(pages, r.get(path))
	}
	for _, page := range pages {
		require.Contains(t, page.body, "&lt;xmp&gt;", page.path)
		require.NotContains(t, page.body, "<xmp", page.path)
	}
	require.Contains(t, r.get(letter).body, `\x1b[2J\u202e`)
}

func TestGuessesAreAppliedOnlyAsTheyWerePreviewed(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.kill("deposit", "a", `{"amount": 10`)
	repair := func(options string) answer {
		return r.post("/api/v1/dead-letters/repair", `{"filter":{"all":true},"mode":"aggressive","wait":"60s"`+options+`}`)
	}
	repair(``).is(409, "dry run")
	approval := repair(`,"dry_run":true`).is(200).find(`"approval":"(\w+)"`)
	r.kill("deposit", "a", `{"amount": 20`)
	repair(`,"approval":"`+approval+`"`).is(409, "dry run")
	require.Zero(t, r.balance("a"))

	action := r.get("/bulk?verb=repair").find(`action="(/bulk[^"]*)"`)
	r.submit(action, "mode", "aggressive").is(400, "preview")
	preview := r.await(r.submit(action, "mode", "aggressive", "dry_run", "1").path, "Finished")
	r.await(r.submit(preview.find(bulkAction), "mode", preview.field("mode")).path, "Finished")
	require.Equal(t, int64(30), r.balance("a"))
}

func TestAnEmptyValueDoesNotWidenAChange(t *testing.T) {
	t.Parallel()
	r := newService(t)
	letter := r.kill("deposit", "a", `{`)
	for _, empty := range []string{`"ids":[]`, `"ids":[ ]`, `"ids":null`, `"aggregate_id":""`, `"command_id":null`} {
		r.post("/api/v1/dead-letters/discard", `{"filter":{"code":"malformed",`+empty+`}}`).is(400, "is empty")
	}
	r.post("/api/v1/dead-letters/discard", `{"filter":{"code":"malformed","id":1}}`).is(400, "unknown field")
	r.get("/api/v1"+letter).is(200, `"status":"open"`)
}
