//go:build browser

package browsertest

import (
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

func TestFromDeadLetterThroughRepairToTheRightBalanceBehindAProxy(t *testing.T) {
	t.Parallel()
	s := newService(t, "consumer").startBehindProxy(true)
	s.send(200, "open", "alice", `{"owner": "Alice"}`)
	s.send(200, "deposit", "alice", `{"amount": 100}`)

	b := s.browse("/sign-in")
	b.press("wrong")
	b.follow(kb.Enter)
	b.see("main", "That is not the token")
	b.signIn()
	b.see("main", "No dead letters")

	s.send(422, "deposit", "alice", `{'amount': "250",}`)
	b.see("main", "1 from 1 cause") // with no reload
	b.click("Dead letters")
	b.load(chromedp.Click(chromedp.CSS("a.open")))
	b.click("#1")
	b.see("#repair", "Cannot change the meaning", "Trailing comma", "Quoted number", `"balance":350`)
	s.wantBalance("alice", 100)

	b.click("Repair and redrive")
	b.see("#status", "resolved")
	b.see("#history", "by Ada")
	b.see("#message", `{'amount': "250",}`)
	b.see("#state", `"balance": 350`)
	s.wantBalance("alice", 350)

	b.click("Timeline")
	b.see("#state", `"balance": 350`)
	b.load(chromedp.Click(chromedp.CSS("#v2")))
	b.see("#state", `"balance": 100`)
	b.click("Replay")
	b.see("main", "exact match")

	cookies, err := chromedp.Call(b.ctx, network.GetCookies, network.GetCookiesParams{})
	check(t, err)
	if c := cookies.Cookies; len(c) != 1 || !c[0].Secure || !c[0].HTTPOnly || c[0].Path != proxyPrefix {
		t.Fatalf("the cookies are %+v", c)
	}
	b.load(chromedp.Navigate(strings.TrimSuffix(s.public, proxyPrefix) + "/neighbour"))
	b.visit("/")
	b.click("Sign out")
	b.see("main", "Sign in to Settle")
}

func TestThePageSaysWhatIsTrueAndLosesNothingTyped(t *testing.T) {
	t.Parallel()
	s := newService(t, "consumer", "--admin-token", token).start()
	s.send(200, "open", "alice", `{"owner": "Alice"}`)
	s.send(422, "deposit", "alice", `{"amount": "1000"}`)
	b := s.browse("/")
	b.signIn()

	// A selection holds updates back only if it has text, and the page then says so.
	b.do(chromedp.MouseClickXY(700, 95, chromedp.ClickCount(2)))
	s.call(http.MethodPost, "/pause", "", http.StatusOK)
	b.await(`document.querySelector("main").innerText.match(/Paused|Not up to date/) !== null`)
	eval[bool](b, `(getSelection().selectAllChildren(document.querySelector("h1")), true)`)
	b.see("#stale", "Not up to date", "text is selected")
	s.call(http.MethodPost, "/resume", "", http.StatusOK)
	eval[bool](b, `(getSelection().empty(), true)`)
	b.await(`document.getElementById("stale").hidden && document.body.innerText.includes("Pause the service")`)

	b.visit("/dead-letters/1")
	b.wantMainActions("Repair and redrive")
	b.fill("textarea", `{"amount": 10}`)
	b.wantMainActions("Redrive")
	b.fill("[name=note]", "as agreed"+kb.Enter) // which must send nothing
	b.click("Dry run")
	b.see("#prediction", `"balance":10`)
	b.wantMainActions("Redrive")
	b.fill("textarea", "{\r"+`"amount": 20}`)
	b.await(`document.getElementById("prediction").hidden`)

	b.endSession()
	b.click("Redrive")
	b.see("main", "Your session has ended")
	b.signIn()
	s.wantBalance("alice", 0)
	b.click("Send it again")
	b.see("#status", "resolved")
	b.see("#history", "as agreed")
	s.wantBalance("alice", 20)
}

func TestMarkupIsShownAsText(t *testing.T) {
	const markup = `"></textarea><img id=injected src=/static/icon.svg><script>document.title='x'</script>=1+1`
	t.Parallel()
	s := newService(t, "consumer").start()
	s.send(200, "open", markup, `{"owner": `+quote(markup)+`}`)
	s.send(422, "deposit", markup, markup+"\x1b[2J")

	b := s.browse("/dead-letters/list")
	onlyText := func(selector string) {
		t.Helper()
		b.see(selector, markup)
		if eval[bool](b, `document.getElementById("injected") !== null || [...document.scripts].some(s => !s.src.endsWith(".js"))`) {
			t.Fatal("a user's markup became part of the page")
		}
	}
	onlyText("tbody")
	b.click("#1")
	onlyText("h1")
	b.see("#message", markup+`\x1b[2J`)
	if got := eval[string](b, `document.querySelector("textarea").value`); got != markup+`\x1b[2J` {
		t.Fatalf("the editor has %q", got)
	}
	b.click("Timeline")
	onlyText("h1")
	b.click("Replay")
	onlyText("main")
	b.click("Aggregates")
	onlyText("tbody")
}

func TestALiveUpdateNeverMovesTheFocusToAnotherRow(t *testing.T) {
	t.Parallel()
	s := newService(t, "consumer").start()
	s.send(200, "open", "bob", `{"owner": "Bob"}`)
	for _, body := range []string{`{`, `{`, `{`, `{}`, `{}`, `{"amount": "1"}`} {
		s.send(422, "deposit", "bob", body)
	}
	b := s.browse("/")
	const rows = `document.querySelectorAll("a.open")`
	b.await(rows + `.length === 3`)
	b.press("jj")
	focused := eval[string](b, `document.activeElement.href`)

	s.call(http.MethodPost, "/dead-letters/discard", `{"filter": {"ids": [1, 2, 3]}}`, http.StatusOK)
	b.await(rows + `.length === 2`)
	if got := eval[string](b, `document.activeElement.href ?? ""`); got != focused {
		t.Fatalf("the focus has moved from %q to %q", focused, got)
	}
	s.call(http.MethodPost, "/dead-letters/discard", `{"filter": {"ids": [4, 5]}}`, http.StatusOK)
	b.await(rows + `.length === 1`)
	if !eval[bool](b, `document.activeElement === document.body`) {
		t.Fatal("the focus has outlived its row")
	}
}

func TestEverythingByKeyboard(t *testing.T) {
	t.Parallel()
	s := newService(t, "consumer").start()
	s.send(200, "open", "bob", `{"owner": "Bob"}`)
	s.send(422, "deposit", "bob", `{}`)
	s.send(422, "deposit", "bob", `{}`)
	s.send(422, "withdraw", "bob", `{"amount": 5}`)

	b := s.browse("/")
	b.press("?")
	b.see("dialog[open]", "Keyboard shortcuts")
	b.press(kb.Escape)

	// A live update must not take the focus away.
	b.tabTo("Pause the service")
	eval[bool](b, `document.getElementById("overview").stale = true`)
	b.await(`!document.getElementById("overview").stale`)
	b.follow(kb.Enter)
	b.see("main", "commands wait in the stream")
	b.tabTo("Resume")
	b.follow(kb.Enter)

	b.follow("gd")
	b.follow("jjk" + kb.Enter)
	b.see("main", "2 commands with one cause")
	b.follow("jj" + kb.Enter)
	b.press("e")
	b.replace(`{"amount": 40, "reference": "gd jk"}`)
	b.load(chromedp.KeyEvent(kb.Enter, chromedp.KeyModifiers(kb.ModifierCtrl)))
	b.see("#prediction", "it would be applied", `"balance":40`)
	s.wantBalance("bob", 0)
	b.tabTo("Redrive")
	b.follow(kb.Enter)
	b.see("#status", "resolved")
	s.wantBalance("bob", 40)

	b.follow("gd")
	b.tabTo("Discard…")
	b.follow(kb.Enter)
	b.tabTo("Discard 2")
	b.follow(kb.Enter)
	b.see("main", "Finished")
	b.follow("gd")
	b.see("main", "No dead letters")

	b.follow("ga")
	b.press("/")
	b.replace("bob")
	b.follow(kb.Enter)
	b.see("#state", `"balance": 40`)
	s.call(http.MethodPost, "/dead-letters/3/redrive", "", http.StatusConflict)
}
