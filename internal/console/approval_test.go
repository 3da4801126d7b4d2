package console

import (
	"net/http"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"
)

const bulkAction = `action="(/bulk[^"]*)"`

// killForMissingAccount leaves five letters that come to 15 in their own order, and then opens their account.
func (r *rig) killForMissingAccount(id string) (pages []string) {
	pages = append(pages, r.kill("deposit", id, `{"amount":100}`))
	for range 3 {
		pages = append(pages, r.kill("withdraw", id, `{"amount":30}`))
	}
	pages = append(pages, r.kill("deposit", id, `{"amount":5}`))
	r.open(id)
	return pages
}

// finish submits a bulk form, and returns the page of its finished job.
func (r *rig) finish(action string, fields ...string) answer {
	r.t.Helper()
	return r.await(r.submit(action, fields...).is(http.StatusOK).path, "Back to the dead letters")
}

func TestTheAPIRunsNoLetterAheadOfAnEarlierOne(t *testing.T) {
	t.Parallel()
	r := newService(t)
	pages := r.killForMissingAccount("a")
	redrive := func(options string) answer {
		return r.post("/api/v1/dead-letters/redrive", `{"filter":{"command":"withdraw"},"wait":"60s"`+options+`}`)
	}
	require.Equal(t, map[string]int{"refused": 3}, as[counts](redrive(``)).Effects)
	redrive(`,"dry_run":true`).is(200, `"overtaking_left_out":3`, `"earlier":1`, `"trials":{"not_run":3}`, `"behind":1`)
	r.post("/api/v1"+pages[4]+"/redrive", ``).is(409, "dead letter 1 ")
	redrive(`,"with_earlier":true,"overtake":true`).is(400)
	redrive(`,"with_earlier":true`).is(200, `"verdicts":{"applied":4}`)
	r.post("/api/v1"+pages[4]+"/redrive", `{"wait":"60s"}`).is(200)
	require.Equal(t, int64(15), r.balance("a"))

	r.killForMissingAccount("b")
	redrive(`,"overtake":true`).is(200, `"verdicts":{"rejected":3}`)
}

func TestThePagesOfferToTakeEarlierLettersAlong(t *testing.T) {
	t.Parallel()
	r := newService(t)
	pages := r.killForMissingAccount("a")
	count := r.get("/bulk?verb=redrive&command=withdraw").is(200, "Nothing to redrive", "3 letters left out")
	count = r.get(count.find(`href="([^"]*)">Take 1 earlier letter along`)).is(200, "Redrive 4 dead letters?")
	r.finish(count.find(bulkAction)).is(200, "Applied")
	require.Equal(t, int64(10), r.balance("a"))

	quoted := r.kill("withdraw", "a", `{"amount":"1"}`)
	preview := r.finish(r.get("/bulk?verb=repair&code=invalid").find(bulkAction), "dry_run", "1").is(200, "1 letter left out")
	require.NotContains(t, preview.body, "Repair and redrive")
	page := r.get(quoted).is(200, `name="overtake"`, `href="`+pages[4]+`"`)
	form := []string{"seen", page.field("seen"), "action", "repair", "approval", page.field("approval")}
	r.submit(quoted, form...).is(409)
	r.submit(quoted, append(form, "overtake", "1")...).is(200)
	r.await(quoted, "Resolved")
	require.Equal(t, int64(9), r.balance("a"))
}

func TestARepairAppliesNoMoreThanWasApproved(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.apply("deposit", "a", `{"amount":100}`)
	for range 10 {
		r.kill("withdraw", "a", `{"amount":"100"}`)
	}
	action := r.finish(r.get("/bulk?verb=repair").find(bulkAction), "dry_run", "1").is(200, "Repair and redrive 1<").find(bulkAction)
	dryRun := r.post("/api/v1/dead-letters/repair", `{"filter":{"all":true},"dry_run":true}`).is(200)
	r.apply("deposit", "a", `{"amount":5000}`)

	job := r.finish(action)
	require.Equal(t, int64(5100), r.balance("a"))
	job.is(200, "not the ones that were approved")
	r.post("/api/v1/dead-letters/repair", `{"filter":{"all":true},"approval":"`+dryRun.find(`"approval":"(\w+)"`)+`"}`).is(409)
	r.get("/api/v1/dead-letters/causes").is(200, `"count":10,"redriving":0`)
}

func TestARedriveTakesNoLetterThatItsCountLeftOut(t *testing.T) {
	t.Parallel()
	r := newService(t)
	pages := r.killForMissingAccount("a")
	r.kill("withdraw", "b", `{"amount":1}`)
	action := r.get("/bulk?verb=redrive&command=withdraw").is(200, "Redrive 1 dead letter?").find(bulkAction)
	r.post("/api/v1"+pages[0]+"/discard", ``).is(200)
	r.finish(action).is(200, "not the ones that were approved")
	r.get("/api/v1"+pages[1]).is(200, `"actions":[]`)
}

func TestALetterShowsNoHeaderValueThatSettleDoesNotRead(t *testing.T) {
	t.Parallel()
	r := newService(t)
	_, err := r.env.JS.PublishMsg(t.Context(), &nats.Msg{
		Subject: string(r.env.Namespace) + ".cmd.account.deposit.a", Data: []byte(`{`),
		Header: nats.Header{"X-Auth-Token": {"s3cr3t"}, "Settle-Correlation-Id": {"order-7"}},
	})
	require.NoError(t, err)
	path := r.await("/dead-letters/list", `class="open"`).find(`class="open" href="([^"]*)"`)
	// The update returns what was stored, and leaves what an older build would have stored.
	var stored []byte
	require.NoError(t, r.env.Pool.QueryRow(t.Context(), r.env.Schema.SQL(`
		UPDATE settle.dead_letters d SET headers = $1 FROM settle.dead_letters before RETURNING before.headers`),
		[]byte("Settle-Correlation-Id: order-7\r\nX-Auth-Token: s3cr3t\r\n")).Scan(&stored))
	for _, text := range []string{string(stored), r.get(path).body, r.get("/api/v1" + path).body} {
		require.NotContains(t, text, "s3cr3t")
		require.Contains(t, text, "X-Auth-Token")
		require.Contains(t, text, "order-7")
	}
}
