//go:build browser

package browsertest

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

func TestATimelineKeepsItsPlaceWithTheStateInView(t *testing.T) {
	t.Parallel()
	const id = "two\nlines"
	s := newService(t, "consumer").start()
	s.send(200, "open", id, `{"owner": "A"}`)
	for range 118 {
		s.call(http.MethodPost, "/commands/account/deposit/"+url.PathEscape(id)+"?wait=0", `{"amount": 1}`, http.StatusAccepted)
	}
	s.send(200, "deposit", id, `{"amount": 1}`)
	b := s.browse("/aggregates")
	for _, width := range []int64{1280, 360} {
		b.do(chromedp.EmulateViewport(width, 760))
		b.visit("/timeline?aggregate=account&id=" + url.QueryEscape(id))
		b.click("Older")
		eval[bool](b, `(document.getElementById("v40").scrollIntoView({block: "end"}), document.getElementById("version").focus({preventScroll: true}), true)`)
		b.replace("100")
		b.follow(kb.Enter)
		b.see("#state", `"balance": 99`)
		b.await(`[...document.querySelectorAll("#v40, #state pre")].map(e => e.getBoundingClientRect()).filter(r => r.top >= 0 && r.top < innerHeight).length === 2`)
	}
}
