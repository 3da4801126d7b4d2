package repair_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
)

func ExamplePropose() {
	letter := repair.Subject{
		Stream:  event.StreamID{Aggregate: "account", ID: "alice"},
		Command: "deposit",
		Body:    []byte(`{"amount": "100",}`),
	}
	proposal, err := repair.Propose(context.Background(), letter, options(repair.Conservative))
	if err != nil {
		panic(err)
	}
	for _, step := range proposal.Steps {
		fmt.Printf("%s: %s (%s)\n", step.Strategy, step.After, step.Why)
	}
	fmt.Println(proposal.Outcome, string(proposal.Events[0].Data))
	// Output:
	// trailing_comma: {"amount": "100"} (JSON allows no comma before a closing bracket)
	// quoted_number: {"amount": 100} ("amount" is the number "100" in quotes)
	// repaired {"amount":100,"balance":600}
}

func TestExecutionMakesNoEdit(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		body    string
		was     errors.Code
		outcome repair.Outcome
		says    string
	}{
		{`{"amount":5}`, errors.CodeTimeout, repair.Redrive, "It failed with timeout: earlier. A plain redrive would pass now."},
		{`{"amount":5}`, errors.CodeRejected, repair.Redrive, "still wanted"},
		{`{"amount":5}`, errors.CodeIDConflict, repair.Redrive, "under a new id"},
		{`{"amount":501}`, errors.CodeTimeout, repair.Unrepaired, "would fail with rejected: insufficient funds"},
		{`{"amount":5}`, errors.CodeCrashed, repair.Unrepaired, "no dry run"},
	} {
		s, o := subject("account.withdraw.alice", c.body), options(repair.Aggressive)
		s.Failure = &engine.Failure{Code: c.was, Stage: errors.StageExecution, Message: "earlier"}
		if c.was == errors.CodeCrashed {
			o.DryRun = func(context.Context, repair.Command) (engine.Decision, error) { panic("ran a command that crashes") }
		}
		p := propose(t, s, o)
		if p.Outcome != c.outcome || p.Stage != errors.StageExecution || len(p.Steps) > 0 || p.Fixed != nil ||
			!strings.Contains(p.Summary, c.says) || (len(p.Events) == 1) != (c.outcome == repair.Redrive) {
			t.Errorf("%s after %s: %+v", c.body, c.was, p)
		}
	}
}

func TestEventHandlersAreLeftAlone(t *testing.T) {
	t.Parallel()
	p := propose(t, subject(engine.InboxName("mail", "account")+".opened.alice", `{}`), options(repair.Aggressive))
	if p.Outcome != repair.Unrepaired || len(p.Steps) > 0 || !strings.Contains(p.Summary, "no edit and no dry run") {
		t.Errorf("%+v", p)
	}
}

func TestAnOutageIsNoDiagnosis(t *testing.T) {
	t.Parallel()
	outage := errors.New("the database is down")
	for name, breakIt := range map[string]func(*repair.Options){
		"dry run": func(o *repair.Options) {
			o.DryRun = func(context.Context, repair.Command) (engine.Decision, error) { return engine.Decision{}, outage }
		},
		"aborted": func(o *repair.Options) {
			o.DryRun = func(context.Context, repair.Command) (engine.Decision, error) {
				return engine.Decision{Err: outage, Aborted: true}, nil
			}
		},
		"similar ids": func(o *repair.Options) {
			o.SimilarIDs = func(context.Context, event.StreamID) ([]string, error) { return nil, outage }
		},
	} {
		o := options(repair.Conservative)
		breakIt(&o)
		if _, err := repair.Propose(t.Context(), subject("account.deposit.Alice", `{"amount":"1"}`), o); !errors.Is(err, outage) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if _, err := repair.Propose(t.Context(), subject(deposit, `{}`), options("bold")); err == nil {
		t.Error("an unknown mode was accepted")
	}
}

func TestBodyLimit(t *testing.T) {
	t.Parallel()
	o := options(repair.Aggressive)
	o.MaxBody = len(`{amount:1}`)
	for _, body := range []string{`{"amount":1}`, `{amount:1}`} {
		if p := propose(t, subject(deposit, body), o); p.Outcome != repair.Unrepaired || p.Failure.Code != errors.CodeTooLarge {
			t.Errorf("%s: %+v", body, p)
		}
	}
}

func TestLongBodies(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("é", 50_000)
	p := propose(t, subject(place, `{"order_note":"`+long+`","total":"1","tags":["`+long+`"]}`), options(repair.Conservative))
	if step := p.Steps[0]; !strings.Contains(step.Before, `"total":"1"`) || !strings.Contains(step.After, `"total":1`) || strings.Contains(step.After, `\x`) {
		t.Errorf("the step does not show its change: %+v", step)
	}
	checkPrintable(t, p)

	// A reader that looked ahead from each of these would take many minutes.
	p = propose(t, subject(tune, `{"extra":{"a":[`+strings.Repeat("1,", 200_000)+`]}}`), options(repair.Conservative))
	if p.Outcome != repair.Repaired || trail(p) != "trailing_comma" {
		t.Errorf("%s by %s", p.Outcome, trail(p))
	}

	// One step mends a mistake however often it was made.
	p = propose(t, subject(place, `{total:1,items:[`+strings.Repeat(`{sku:'s',count:'1'},`, 5000)+`]}`), options(repair.Conservative))
	if p.Outcome != repair.Repaired || trail(p) != "unquoted_key single_quotes trailing_comma quoted_number" {
		t.Errorf("%s by %s", p.Outcome, trail(p))
	}
	checkPrintable(t, p)
}

func TestProposalJSON(t *testing.T) {
	t.Parallel()
	got, err := json.Marshal(propose(t, subject(tune, `{limit:1}`), options(repair.Conservative)))
	want := `{"outcome":"repaired","stage":"syntax","summary":"It passes a dry run after unquoted_key.",` +
		`"fixed":{"aggregate":"shop","aggregate_id":"1","command":"tune","body":"{\"limit\":1}"},"guess":false,` +
		`"steps":[{"stage":"syntax","strategy":"unquoted_key","guess":false,"before":"{limit:1}","after":"{\"limit\":1}","why":"JSON keys need double quotes"}]}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
	var back repair.Proposal
	if err := json.Unmarshal(got, &back); err != nil || back.Fixed.Stream.ID != "1" || back.Fixed.Name != "tune" || string(back.Fixed.Body) != `{"limit":1}` {
		t.Errorf("read back %+v, %v", back.Fixed, err)
	}
}

func TestAssist(t *testing.T) {
	t.Parallel()
	const withdraw = "account.withdraw.alice"
	for _, c := range []struct {
		mode         repair.Mode
		body, answer string
		asked        bool
		want         string // the repair, or a part of the refusal
	}{
		{repair.Aggressive, `{"sum":5}`, `{"amount":5}`, true, `{"amount":5}`},
		{repair.Aggressive, `{"sum":5}`, "Here:\n```json\n{\"amount\":5}\n```\n", true, `{"amount":5}`},
		{repair.Aggressive, `{"sum":5,"referenc":"r"}`, `{"amount":5}`, true, `{"amount":5}`},
		{repair.Aggressive, `{"sum":5}`, `{"amount":5`, true, "one JSON object"},
		{repair.Aggressive, `{"sum":5}`, "NONE\x1b[2J", true, "one JSON object"},
		{repair.Aggressive, `{"sum":5}`, "", true, "one JSON object"},
		{repair.Aggressive, `{"sum":5}`, `{"amount":"5"}`, true, "fails with invalid"},
		{repair.Aggressive, `{"sum":5}`, `{"amount":501}`, true, "fails with rejected"},
		{repair.Aggressive, `{"amount":501}`, `{"amount":5}`, false, "only about a malformed or invalid body"},
		{repair.Aggressive, `{"amount":"5"}`, `{"amount":6}`, false, `{"amount":5}`},
		{repair.Conservative, `{"sum":5}`, `{"amount":5}`, false, "would be a guess"},
	} {
		o, prompt := options(c.mode), ""
		o.Assist = func(_ context.Context, text []byte) ([]byte, error) {
			prompt = string(text)
			return []byte(c.answer), nil
		}
		p := propose(t, subject(withdraw, c.body), o)
		checkPrintable(t, p)
		if c.asked != (prompt != "") {
			t.Errorf("%s: the prompt was %q", c.body, prompt)
		}
		for _, part := range []string{c.body, `"minimum"`, `field "sum" is unknown`} {
			if c.asked && !strings.Contains(prompt, part) {
				t.Errorf("the prompt lacks %s:\n%s", part, prompt)
			}
		}
		if strings.HasPrefix(c.want, "{") {
			if p.Fixed == nil || string(p.Fixed.Body) != c.want || c.asked != (trail(p) == "assist?") {
				t.Errorf("%s answered by %q: %+v", c.body, c.answer, p)
			}
		} else if p.Outcome != repair.Unrepaired || !strings.Contains(fmt.Sprint(p.Refusals), c.want) {
			t.Errorf("%s answered by %q: %+v", c.body, c.answer, p)
		}
	}
}
