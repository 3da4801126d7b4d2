//go:build browser

package browsertest

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
)

// openLetter opens the newest letter that a query finds, once there is one.
func (b tab) openLetter(query string) {
	b.t.Helper()
	b.reloadUntil("/dead-letters/list?"+query, "#")
	b.load(chromedp.Click(chromedp.CSS("a.open")))
}

func TestTheLettersOfReactionsReadModelsAndStoppedAggregates(t *testing.T) {
	t.Parallel()
	s := newService(t, "faulty").start()
	s.send(200, "open", "no-mailbox", `{"owner": "Ada"}`)
	s.send(200, "open", "no-owner", `{"owner": "Bob"}`)
	s.sendTo("vault", 200, "open", "v", `{"item": "gold"}`)
	s.sendTo("vault", 422, "store", "v", `{"item": "glass"}`)
	s.sendTo("vault", 422, "store", "v", `{"item": "silver"}`)

	b := s.browse("/")
	b.see("main", "1 event held", "no such mailbox")
	b.see("#headline", "Running, with 4 failures")
	b.look("overview.faults")
	handlers := map[string][2]string{"reaction": {"no-mailbox", "no such mailbox"}, "read-model": {"no-owner", "the owner is missing"}}
	for kind, fault := range handlers {
		b.openLetter("aggregate_id=" + fault[0])
		b.see("main", fault[1], "An event handler failed")
		b.see("#editor", "The "+strings.ReplaceAll(kind, "-", " "), "opened of account/"+fault[0])
		b.await(`document.querySelector("textarea") === null`)
		b.wantMainActions("Redrive")
		b.look("letter." + kind)
		b.click("Redrive")
		b.see("main", "The redrive failed too")
	}
	b.openLetter("code=lock_poisoned")
	b.see("main", "held up by an earlier failure", "which came earlier for the same aggregate")
	b.look("letter.stopped")
	b.load(chromedp.Click(chromedp.CSS(".choice a")))
	b.see("main", "the glass has cracked", "Deploy a fix")

	s.fix()
	for _, fault := range handlers {
		b.openLetter("aggregate_id=" + fault[0])
		b.click("Redrive")
		b.see("main", "The redrive was applied")
	}
	b.openLetter("code=lock_poisoned")
	b.click("Same cause")
	b.wantMainActions("Redrive…")
	b.click("Redrive…")
	b.look("bulk.behind")
	b.click("Take 1 earlier letter along")
	b.click("Redrive 2")
	b.see("main", "Finished", "Applied")
	b.visit("/timeline?aggregate=vault&id=v")
	b.see("#state", "gold;glass;silver;")
	b.visit("/")
	b.see("main", "No dead letters")
	b.await(`!document.body.innerText.includes("event held")`)
}

// servers returns the flags with which another process uses this one's servers, which then outlive it.
func (s *service) servers() []string {
	s.t.Helper()
	var link struct {
		Database string `json:"database_url"`
		NATS     string `json:"nats_url"`
	}
	data, err := os.ReadFile(filepath.Join(s.dir, "dev.json"))
	check(s.t, err)
	check(s.t, json.Unmarshal(data, &link))
	return []string{"--database-url=" + link.Database, "--nats-url=" + link.NATS}
}

// restartUntilLetter starts the process again each time that it dies, until it has a dead letter.
func (s *service) restartUntilLetter() {
	s.t.Helper()
	poll := time.NewTicker(200 * time.Millisecond)
	defer poll.Stop()
	for timeout := time.After(2 * patience); ; {
		select {
		case <-timeout:
			s.t.Fatal("no dead letter came")
		case <-s.ended:
			s.launch()
		case <-poll.C:
			response, err := http.Get(s.url + "/api/v1/dead-letters")
			if err != nil {
				continue
			}
			listing, _ := io.ReadAll(response.Body) // the process may die meanwhile
			response.Body.Close()
			if strings.Contains(string(listing), `"status":"open"`) {
				return
			}
		}
	}
}

func TestTheLetterOfACommandThatKillsTheProcess(t *testing.T) {
	t.Parallel()
	s := newService(t, "faulty", newService(t, "consumer", "--namespace=other").start().servers()...).start()
	s.sendTo("vault", 200, "open", "v", `{"item": "gold"}`)
	response, err := http.Post(s.url+"/api/v1/commands/vault/store/v?wait=0", "application/json", strings.NewReader(`{"item": "dynamite"}`))
	if err == nil { // the process may die before it answers
		response.Body.Close()
	}
	s.restartUntilLetter()

	b := s.browse("/")
	b.openLetter("code=crashed")
	b.see("main", "the process died 3 times", "Deploy a fix before you redrive")
	b.look("letter.crashed")
	b.click("Diagnose") // neither of these may run the handler
	b.see("#repair", "Not diagnosed")
	b.click("Dry run")
	b.see("#prediction", "not run")

	s.fix()
	b.click("Redrive")
	b.see("#state", "gold;dynamite;")
}
