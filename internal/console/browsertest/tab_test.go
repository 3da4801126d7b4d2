//go:build browser

package browsertest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

// A tab is a Chromium of its own. A script error, or anything that the content
// security policy blocks, fails its test.
type tab struct {
	t   *testing.T
	ctx context.Context
	url string
}

func (s *service) browse(path string) tab {
	s.t.Helper()
	options := append(slices.Clone(chromedp.DefaultExecAllocatorOptions[:]), chromedp.WindowSize(1280, 900),
		chromedp.Flag("disable-gpu", true), chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Flag("ignore-certificate-errors", s.public != "")) // the proxy's is made up
	if program := os.Getenv("SETTLE_TEST_CHROMIUM"); program != "" {
		options = append(options, chromedp.ExecPath(program))
	}
	if os.Geteuid() == 0 { // Chromium refuses to start as root otherwise
		options = append(options, chromedp.NoSandbox)
	}
	ctx, closeBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	messages, watched := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(watched)
		for m, err := range messages {
			if err != nil {
				return
			}
			if m.Source != "network" && (m.Type == chromedp.ConsoleException || m.Type == "error") {
				s.t.Errorf("in the browser: %s", m.Text)
			}
		}
	}()
	s.t.Cleanup(func() { closeTab(); closeBrowser(); <-watched })
	b := tab{s.t, ctx, cmp.Or(s.public, s.url)}
	b.visit(path)
	return b
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	check(b.t, chromedp.Do(ctx, steps...))
}

// load is do for steps that lead to another page.
func (b tab) load(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	_, err := chromedp.RunResponse(ctx, steps...)
	check(b.t, err)
}

func (b tab) visit(path string) { b.t.Helper(); b.load(chromedp.Navigate(b.url + path)) }

func (b tab) press(keys string) { b.t.Helper(); b.do(chromedp.KeyEvent(keys)) }

// replace types over the field that has the focus. The key for selecting all differs by system.
func (b tab) replace(text string) {
	b.t.Helper()
	eval[bool](b, `(document.activeElement.select(), true)`)
	b.press(text)
}

// follow presses keys that lead to another page.
func (b tab) follow(keys string) { b.t.Helper(); b.load(chromedp.KeyEvent(keys)) }

func (b tab) signIn() {
	b.t.Helper()
	b.await(`document.activeElement.name === "token"`)
	b.press(token + "\tAda")
	b.follow(kb.Enter)
}

// endSession drops the cookie, as a browser does once it expires.
func (b tab) endSession() {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, network.ClearBrowserCookies, cdp.Empty{})
	check(b.t, err)
}

// fill types over a field.
func (b tab) fill(selector, text string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
	b.replace(text)
}

// reloadUntil is see for a page that does not update itself.
func (b tab) reloadUntil(path string, texts ...string) {
	b.t.Helper()
	poll := time.NewTicker(200 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(patience); ; <-poll.C {
		b.visit(path)
		page := eval[string](b, "document.body.innerText")
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(page, text) }) {
			return
		}
		if time.Now().After(deadline) {
			b.t.Fatalf("%s never shows %q:\n%s", path, texts, page)
		}
	}
}

// wantMainActions checks the green buttons that can be seen.
func (b tab) wantMainActions(texts ...string) {
	b.t.Helper()
	got := eval[[]string](b, `[...document.querySelectorAll(".primary")].filter(e => e.checkVisibility()).map(e => e.textContent)`)
	if !slices.Equal(got, texts) {
		b.t.Fatalf("the main actions are %q, want %q", got, texts)
	}
}

// click clicks the first link or button that shows this text, which leads to another page.
// It finds and clicks in one script, since a live update could replace the control between the two.
func (b tab) click(text string) {
	b.t.Helper()
	find := fmt.Sprintf(`[...document.querySelectorAll("a, button")].find(e => e.checkVisibility() && e.textContent.includes(%s))`, quote(text))
	b.await(find + " !== undefined")
	b.load(chromedp.Func(func(ctx context.Context, _ *chromedp.Target) error {
		_, err := chromedp.Run(ctx, chromedp.Evaluate[bool]("("+find+".click(), true)"))
		return err
	}))
}

// tabTo presses Tab until the control with this text has the focus.
func (b tab) tabTo(text string) {
	b.t.Helper()
	for range 60 {
		if b.press("\t"); eval[bool](b, "document.activeElement.textContent.trim() === "+quote(text)) {
			return
		}
	}
	b.t.Fatalf("Tab never reaches %q", text)
}

func eval[T any](b tab, expression string) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](expression))
	check(b.t, err)
	return value
}

func (b tab) await(condition string) {
	b.t.Helper()
	poll := time.NewTicker(25 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(patience); !eval[bool](b, condition); <-poll.C {
		if time.Now().After(deadline) {
			b.t.Fatalf("never true: %s\non the page:\n%s", condition, eval[string](b, "document.body.innerText"))
		}
	}
}

// see waits until an element shows each of the texts.
func (b tab) see(selector string, texts ...string) {
	b.t.Helper()
	var all []string
	for _, text := range texts {
		all = append(all, fmt.Sprintf(`!!document.querySelector(%s)?.innerText.includes(%s)`, quote(selector), quote(text)))
	}
	b.await(strings.Join(all, " && "))
}

func quote(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted)
}
