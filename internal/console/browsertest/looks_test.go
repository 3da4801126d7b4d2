//go:build browser

package browsertest

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
)

var (
	screenshots = flag.String("screenshots", "", "directory for a picture of each page, light and dark")
	traffic     = flag.Duration("traffic", 0, "how long to send commands first, so that the charts have something to show")
)

// unlabelled lists the fields that a screen reader could not name.
const unlabelled = `[...document.querySelectorAll("input:not([type=hidden]), select, textarea")]
	.filter(e => !e.labels.length && !e.ariaLabel).map(e => e.outerHTML).join()`

// tooWide lists the parts of a page that scroll sideways, or stick out of their card.
const tooWide = `[...document.querySelectorAll("html, .card, .scroll, .ruled, nav")]
	.filter(e => e.scrollWidth > e.clientWidth).map(e => e.tagName + "." + e.className).join()`

// strayLinks lists the addresses in a page that lie outside the console.
const strayLinks = `["href", "src", "action", "formaction", "data-live"]
	.flatMap(name => [...document.querySelectorAll("[" + name + "]")].map(e => new URL(e.getAttribute(name), location).href))
	.filter(address => !address.startsWith(%s)).join()`

// look checks the page in light, dark and narrow. The name is that of its template, and then of any variant.
func (b tab) look(name string) {
	t := b.t
	t.Helper()
	backgrounds := map[string]bool{}
	for _, v := range []struct {
		name, scheme string
		width        int64
	}{{"phone", "light", 360}, {"dark", "dark", 1280}, {"light", "light", 1280}} {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia,
			emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: v.scheme}}})
		check(t, err)
		b.do(chromedp.EmulateViewport(v.width, 760))
		backgrounds[eval[string](b, `getComputedStyle(document.body).backgroundColor`)] = true
		if parts := eval[string](b, tooWide); parts != "" {
			t.Errorf("at %d pixels, %s scrolls sideways in: %s", v.width, name, parts)
		}
		if *screenshots != "" {
			eval[bool](b, `(scrollTo(0, 0), true)`)
			picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
			check(t, err)
			check(t, os.MkdirAll(*screenshots, 0o755))
			check(t, os.WriteFile(filepath.Join(*screenshots, name+"-"+v.name+".png"), picture, 0o644))
		}
	}
	if len(backgrounds) != 2 {
		t.Errorf("%s has the backgrounds %v, want a light and a dark one", name, backgrounds)
	}
	if fields := eval[string](b, unlabelled); fields != "" {
		t.Errorf("%s has fields with no label: %s", name, fields)
	}
	if links := eval[string](b, fmt.Sprintf(strayLinks, quote(b.url+"/"))); links != "" {
		t.Errorf("%s leads out of the console: %s", name, links)
	}
	template, _, _ := strings.Cut(name, ".")
	looked.Store(template, true)
}

var looked sync.Map // holds the names of templates

// unseenPages lists the templates that no test has looked at.
func unseenPages() (names []string) {
	templates, _ := filepath.Glob("../templates/pages/*.html") // the pattern is well formed
	for _, file := range templates {
		if _, ok := looked.Load(strings.TrimSuffix(filepath.Base(file), ".html")); !ok {
			names = append(names, file)
		}
	}
	return names
}

func TestTheLedgersPagesFitBehindAProxy(t *testing.T) {
	t.Parallel()
	s := newService(t, "consumer").startBehindProxy(false)
	b := s.browse("/")
	b.look("sign-in")
	b.signIn()
	b.look("overview.empty")
	populate(s)
	b.see("main", "Peak", "balances", "does not exist")
	b.look("overview")
	b.click("Dead letters")
	b.look("causes")
	b.load(chromedp.Click(chromedp.CSS("a.open")))
	b.look("letters")
	b.click("Repair…")
	b.look("bulk")
	b.fill("[name=rate]", "0.01")
	b.click("Preview the repairs")
	b.see("main", "Finished")
	b.look("job.preview")
	b.click("Repair and redrive")
	b.see("main", "Running", "applied")
	b.look("job.running")
	b.click("Stop")
	b.see("main", "Stopped", "still open")
	b.look("job.stopped")
	b.click("Bulk changes")
	b.look("jobs")

	b.visit("/dead-letters/1")
	b.look("letter")
	b.fill("textarea", `{"amount": 2500, "reference": "invoice 1043"}`)
	b.click("Dry run")
	b.look("letter.dry-run")
	b.click("Drop my edit")
	b.endSession()
	b.click("Repair and redrive")
	b.look("sign-in.ended")
	b.signIn()
	b.look("unsent")
	b.click("Send it again")
	b.see("#status", "resolved")
	b.look("letter.resolved")
	b.click("Timeline")
	b.look("timeline")
	b.click("Replay")
	b.look("replay")

	s.call(http.MethodPost, "/dead-letters/3/discard", `{"note": "an overdraft"}`, http.StatusOK)
	for name, path := range map[string]string{
		"aggregates": "/aggregates", "error": "/dead-letters/0", "letter.truncated": "/dead-letters/2", "causes.empty": "/dead-letters?code=panic",
		"causes.invalid": "/dead-letters?since=yesterday", "letters.closed": "/dead-letters/list?status=discarded", "letters.all": "/dead-letters/list",
	} {
		b.visit(path)
		b.look(name)
	}
}

func populate(s *service) {
	s.send(200, "open", "alice", `{"owner": "Alice"}`)
	s.send(200, "deposit", "alice", `{"amount": 12000, "reference": "salary"}`)
	s.send(422, "deposit", "alice", `{"amount": "2500", "reference": "invoice 1042",}`)
	s.send(422, "deposit", "alice", `{"amount": 10`)
	s.send(422, "withdraw", "alice", `{"amount": 50000}`)
	s.send(422, strings.Repeat("a_long_name", 5), strings.Repeat("a-long-id", 20), `{}`)
	account := func(i int) string { return fmt.Sprint("customer-", 100+i%20) }
	for i := range 20 {
		s.send(200, "open", account(i), `{"owner": "A customer"}`)
		s.send(200, "deposit", account(i), `{"amount": 900}`)
	}
	s.send(200, "transfer", account(0), `{"to": "alice", "amount": 300}`)
	for i, end := 0, time.Now().Add(*traffic); i < 12 || time.Now().Before(end); i++ {
		for j := 0; *traffic > 0 && j < 150; j++ {
			s.call(http.MethodPost, "/commands/account/deposit/"+account(j)+"?wait=0", `{"amount": 1}`, http.StatusAccepted)
		}
		s.send(422, "deposit", account(i), fmt.Sprintf(`{"amount": "%d"}`, 100+i))
		if i%3 == 0 {
			s.send(422, "deposit", fmt.Sprint("guest-", i), `{"amount": 5}`)
		}
		if i%5 == 0 {
			s.send(422, "withdraw", account(i), `{"amount": 99000000}`)
		}
	}
}
