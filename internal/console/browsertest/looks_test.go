//go:build browser

package browsertest

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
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

func TestEveryPageFitsInLightAndDark(t *testing.T) {
	s := startService(t)
	populate(s)
	b := s.browse("/")
	look := func(name string) {
		t.Helper()
		backgrounds := map[string]bool{}
		for _, v := range []struct {
			name, scheme string
			width        int64
		}{{"phone", "light", 390}, {"dark", "dark", 1280}, {"light", "light", 1280}} {
			_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia,
				emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: v.scheme}}})
			check(t, err)
			b.do(chromedp.EmulateViewport(v.width, 760))
			backgrounds[eval[string](b, `getComputedStyle(document.body).backgroundColor`)] = true
			if eval[bool](b, `document.documentElement.scrollWidth > document.documentElement.clientWidth`) {
				t.Errorf("%s is wider than %d pixels", name, v.width)
			}
			if *screenshots != "" {
				picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
				check(t, err)
				check(t, os.WriteFile(filepath.Join(*screenshots, name+"-"+v.name+".png"), picture, 0o644))
			}
		}
		if len(backgrounds) != 2 {
			t.Errorf("%s has the backgrounds %v, want a light and a dark one", name, backgrounds)
		}
		if fields := eval[string](b, unlabelled); fields != "" {
			t.Errorf("%s has fields with no label: %s", name, fields)
		}
	}
	b.see("main", "Peak", "balances")
	look("overview")
	b.click("Dead letters")
	look("causes")
	b.load(chromedp.Click(chromedp.CSS("a.open")))
	look("letters")
	b.click("Repair…")
	look("confirm")
	b.click("Preview the repairs")
	b.see("main", "Finished")
	look("preview")
	b.visit("/dead-letters/1")
	look("letter")
	b.click("Dry run")
	look("dry-run")
	b.click("Repair and redrive")
	b.see("#status", "resolved")
	look("resolved")
	b.click("Timeline")
	look("timeline")
	b.click("Replay")
	look("replay")
	for name, path := range map[string]string{
		"aggregates": "/aggregates", "empty": "/dead-letters?code=panic", "error": "/dead-letters/0", "truncated": "/dead-letters/2",
	} {
		b.visit(path)
		look(name)
	}
}

func populate(s service) {
	s.send(200, "open", "alice", `{"owner": "Alice"}`)
	s.send(200, "deposit", "alice", `{"amount": 12000, "reference": "salary"}`)
	s.send(422, "deposit", "alice", `{"amount": "2500", "reference": "invoice 1042",}`)
	s.send(422, "deposit", "alice", `{"amount": 10`)
	s.send(422, "withdraw", "alice", `{"amount": 50000}`)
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
