package console

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

// killMany leaves n letters with one body, each of an account of its own.
func (r *rig) killMany(n int, prefix, body string) {
	for i := range n {
		r.post(commandPath("deposit", fmt.Sprint(prefix, i)), body).is(http.StatusUnprocessableEntity)
	}
}

func TestAJobShowsWhatIsTrueNowOnEveryReplica(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t, testenv.Partitions(2)))
	start.Relay(r.env)
	config := consumer.Config{Registry: r.config.Registry, MaxAttempts: 1}
	stopConsumer := start.Consumer(r.env, config)
	r.kill("deposit", "a", `{"amount":1}`, "Settle-Command-Id", "c1")
	r.kill("deposit", "b", `{"amount":1}`)
	r.open("a")

	// A running consumer would hear of the pause only at its next heartbeat.
	stopConsumer()
	r.post("/api/v1/pause", "").is(200)
	r.await("/api/v1/status", `"paused":true`)
	start.Consumer(r.env, config)

	job := r.submit(r.get("/bulk?verb=redrive&code=not_found").find(bulkAction)).path
	r.await(job, "Waiting for verdicts").is(200, "data-live")
	r.get("/jobs").is(200, `href="`+job+`"`, "Waiting for verdicts")

	r.stop()
	other := newConsole(t, r.env)
	other.post("/api/v1/resume", "").is(200)
	page := other.await(job, "Finished").is(200, ">applied<", ">dead lettered<")
	for _, stale := range []string{"pending", "Pending", "redriving", "data-live"} {
		require.NotContains(t, page.body, stale)
	}
}

func TestAJobThatEndsEarlySaysWhatIsLeftAndGoesOn(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.killMany(3, "a", `{`)
	action := r.get("/bulk?verb=redrive").find(bulkAction)
	slowly := []string{"rate", "0.001", "note", "after the outage"}
	stopped := r.submit(action, slowly...).path
	r.await(stopped, `<progress max="3" value="1"`)
	r.await(stopped, ">dead lettered<")
	rest := r.get("/bulk?verb=discard&aggregate=account").find(bulkAction)
	interrupted := r.submit(rest, slowly...).path
	r.await(interrupted, `<progress max="3" value="1"`)
	queued := r.submit(r.get("/bulk?verb=redrive").find(bulkAction)).is(200, "Queued").path
	r.get("/jobs").is(200, "Queued", "Running")
	r.await(r.submit(queued).path, "Stopped")

	other := newConsole(t, r.env)
	page := other.await(other.submit(stopped).path, "Stopped").is(200, "2 letters still open")
	other.get(page.find(`href="([^"]*)">Go on`)).is(200, "Redrive 2 dead letters?", `value="0.001"`, `value="after the outage"`)

	r.stop()
	page = other.get(interrupted).is(200, "Interrupted", "2 letters still open")
	r.env.Exec(`UPDATE settle.bulk_jobs SET state = 'running', seen_at = now() - interval '1 minute'`) // as a killed replica leaves it
	other.get(interrupted).is(200, "Interrupted")
	require.NotContains(t, other.get("/jobs").body, "Running")
	other.finish(other.get(page.find(`href="([^"]*)">Go on`)).find(bulkAction)).is(200, "Finished")
	other.get("/dead-letters").is(200, "No dead letters")
}

func TestAPreviewLeadsWithItsDiffsAndKeepsWhatWasTyped(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.killMany(jobResults+1, "hopeless", `{}`)
	r.open("a")
	r.open("b")
	r.kill("deposit", "b", `{"amount": 10`)
	first := r.kill("deposit", "a", `{"amount":"1"}`)
	r.kill("deposit", "a", `{"amount":"2"}`)

	action := r.get("/bulk?verb=repair").find(bulkAction)
	r.submit(action, "dry_run", "1", "rate", "fast", "note", "kept").is(400, "Repair 24 dead letters?", `value="fast"`, `value="kept"`, `aria-invalid`)
	preview := r.finish(action, "dry_run", "1", "rate", "0.001", "note", "kept").is(200, "<mark>")
	require.Equal(t, first, preview.find(`class="fit"><a href="([^"]*)"`))
	require.Equal(t, []string{"0.001", "kept"}, []string{preview.field("rate"), preview.field("note")})
	r.finish(preview.find(bulkAction), "action", "guess").is(200, "Repairable only by a guess", "Repair and redrive 3")
	require.Zero(t, r.balance("a"))

	job := r.submit(preview.find(bulkAction), "rate", "0.001").path
	r.await(job, ">applied<").is(200, `<progress max="2" value="1"`)
	require.NotContains(t, strings.Join(testenv.Query[string](r.env, `SELECT j::text FROM settle.bulk_jobs j`), ""), "amount", "an erasure would miss it")
}

func TestAJobKeepsNothingOfAPersonWhoIsForgotten(t *testing.T) {
	t.Parallel()
	const name = "Annabelle"
	r := newService(t)
	r.apply("open", "a", `{"owner":"`+name+`"}`)
	r.kill("open", "a", `{"owner":"`+name+`",}`)
	r.kill("deposit", "a", `{"amount":"1","reference":"`+name+`"}`)
	r.kill("deposit", "other", `{"amount":[]}`)
	preview := r.finish(r.get("/bulk?verb=repair").find(bulkAction), "dry_run", "1", "note", name).is(200, "<mark>", name)
	discard := r.finish(r.get("/bulk?verb=discard").find(bulkAction), "note", name+" has called")
	r.get("/jobs").is(200, name+" has called")

	r.post("/api/v1/aggregates/account/a/forget", `{"yes":true}`).is(200, `"finished":true`)
	for _, path := range []string{preview.path, discard.path, "/jobs"} {
		require.NotContains(t, r.get(path).is(200).body, name, path)
	}
	require.Zero(t, r.env.Count(`settle.bulk_jobs j WHERE strpos(j::text, $1) > 0`, name))
	require.Zero(t, r.env.Count(`settle.dead_letter_actions WHERE strpos(note, $1) > 0`, name))
}
