package repair_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
)

// Place has a field of every sort that the ledger lacks.
type Place struct {
	Total    int64    `json:"total"`
	Note     string   `json:"order_note,omitempty"`
	Gift     bool     `json:"gift,omitempty"`
	Rate     float64  `json:"rate,omitempty"`
	Serial   int64    `json:"serial,omitempty,string"`
	Currency string   `json:"currency,omitempty" enum:"USD,EUR,GBP" default:"USD"`
	Speed    string   `json:"speed,omitempty" enum:"standard,next_day,active,MB,A"`
	Tags     []string `json:"tags,omitempty"`
	Items    []Item   `json:"items,omitempty"`
	Ship     *Address `json:"ship,omitempty"`
}

type Item struct {
	SKU   string `json:"sku"`
	Count int64  `json:"count"`
}

type Address struct {
	City string `json:"city"`
	Zip  string `json:"zip,omitempty"`
}

// Tune has only optional fields, so any part of its body could pass for the whole.
type Tune struct {
	Limit int64          `json:"limit,omitempty"`
	Date  string         `json:"date,omitempty"`
	Rate  string         `json:"rate,omitempty"`
	Extra map[string]any `json:"extra,omitempty"`
}

type Pay struct {
	Amount   int64  `json:"amount"`
	Currency string `json:"currency" enum:"USD,GBP"`
	Memo     string `json:"memo,omitempty"`
}

func accept[C any](*handlers.Context, struct{}, C) (handlers.Events, error) { return nil, nil }

func pay(_ *handlers.Context, _ struct{}, c Pay) (handlers.Events, error) {
	if c.Memo != "" && c.Memo[0] == '!' {
		return nil, errors.Rejected("no")
	}
	return nil, nil
}

func payRule(b handlers.Broken[Pay]) *handlers.Fix {
	c := b.Command
	if amount, ok := strings.CutPrefix(string(b.Body), "amount="); ok {
		c.Amount, _ = strconv.ParseInt(amount, 10, 64)
		c.Currency = "USD"
		return &handlers.Fix{Body: c, Reason: "the old form encoding"}
	}
	switch {
	case c.Currency == "UKP", strings.Contains(string(b.Body), "UKP"):
		c.Currency = "GBP"
		return &handlers.Fix{Body: c, Reason: "UKP is GBP"}
	case c.Currency == "$":
		c.Currency = "USD"
		return &handlers.Fix{Body: c, Reason: "most dollars are American", Guess: true}
	case c.Memo == "!panic":
		panic("in a rule")
	case c.Memo == "!same":
		return &handlers.Fix{Body: b.Body, Reason: "no change"}
	case c.Memo == "!forever", c.Memo == "!second":
		c.Amount++
		c.Memo = strings.Replace(c.Memo, "second", "dead end", 1)
		return &handlers.Fix{Body: c, Reason: "one more"}
	}
	return nil
}

func secondPayRule(b handlers.Broken[Pay]) *handlers.Fix {
	if b.Command.Memo != "!second" {
		return nil
	}
	b.Command.Memo = ""
	return &handlers.Fix{Body: b.Command, Reason: "no memo"}
}

var registry = func() *engine.Registry {
	shop := handlers.NewAggregate[struct{}]("shop")
	handlers.CreateOrHandle(shop, "place", accept[Place]).Alias("place_order")
	handlers.CreateOrHandle(shop, "tune", accept[Tune])
	handlers.CreateOrHandle(shop, "pay", pay).Repair(payRule).Repair(secondPayRule)
	for _, name := range []string{"freeze", "block", "clock"} {
		handlers.CreateOrHandle(shop, name, accept[struct{}])
	}
	mail := handlers.NewReaction("mail")
	handlers.React(mail, func(*handlers.ReactionContext, event.Of[ledger.Opened]) error { panic("repair ran a reaction") })
	r, err := engine.NewRegistry(ledger.Aggregate(), shop, mail)
	if err != nil {
		panic(err)
	}
	return r
}()

const someUUID = "0b9f1c1e-7a52-4c0e-9d3b-5f6a7b8c9d0e"

// accounts is an engine.Env in which each of these accounts holds 500.
type accounts []string

var bank = accounts{"alice", "bob", "carol", "CAROL", someUUID}

func (a accounts) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	if id.Aggregate != ledger.Name || !slices.Contains(a, id.ID) {
		return registry.Empty(id), nil
	}
	return registry.Fold(registry.Empty(id), []event.Record{
		{Stream: id, Version: 1, Type: "opened", Data: json.RawMessage(`{"owner":"o","currency":"USD"}`)},
		{Stream: id, Version: 2, Type: "deposited", Data: json.RawMessage(`{"amount":500,"balance":500}`)},
	})
}

func (accounts) Lookup(ctx context.Context, _, _ string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	return fetch(ctx), nil
}

func options(mode repair.Mode) repair.Options {
	return repair.Options{
		Registry: registry,
		Mode:     mode,
		DryRun: func(ctx context.Context, c repair.Command) (engine.Decision, error) {
			return registry.Decide(ctx, engine.Input{Stream: c.Stream, Command: c.Name, CommandID: "c1", Body: c.Body}, bank), nil
		},
		SimilarIDs: func(context.Context, event.StreamID) ([]string, error) { return bank, nil },
	}
}

// subject takes an address of the form aggregate.command.id.
func subject(address, body string) repair.Subject {
	parts := strings.SplitN(address, ".", 3)
	return repair.Subject{Stream: event.StreamID{Aggregate: parts[0], ID: parts[2]}, Command: parts[1], Body: []byte(body)}
}

type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func propose(t fataler, s repair.Subject, o repair.Options) repair.Proposal {
	t.Helper()
	p, err := repair.Propose(context.Background(), s, o)
	if err != nil {
		t.Fatalf("Propose(%q): %v", s.Body, err)
	}
	return p
}

// trail lists the strategies of a proposal, with "?" after each guess.
func trail(p repair.Proposal) string {
	var names []string
	for _, step := range p.Steps {
		names = append(names, string(step.Strategy)+map[bool]string{true: "?"}[step.Guess])
	}
	return strings.Join(names, " ")
}

// A mend is a command that repair must mend by certain steps. If any is a guess,
// Conservative must refuse and name it.
type mend struct{ address, body, steps, want string }

func runMends(t *testing.T, cases []mend) {
	t.Helper()
	for _, c := range cases {
		s := subject(c.address, c.body)
		for _, mode := range []repair.Mode{repair.Conservative, repair.Aggressive} {
			p, guess := propose(t, s, options(mode)), strings.Contains(c.steps, "?")
			if guess && mode == repair.Conservative {
				named := func(r repair.Refusal) bool { return r.Guess && strings.Contains(c.steps, string(r.Strategy)+"?") }
				if p.Outcome != repair.Unrepaired || p.Fixed != nil || p.Guess || !slices.ContainsFunc(p.Refusals, named) {
					t.Errorf("%s %s %q: want a refused guess, got %+v", mode, c.address, c.body, p)
				}
				continue
			}
			if p.Outcome != repair.Repaired {
				t.Errorf("%s %s %q: not repaired: %+v", mode, c.address, c.body, p)
				continue
			}
			got := string(p.Fixed.Body)
			if p.Fixed.Stream != s.Stream || p.Fixed.Name != s.Command {
				got = fmt.Sprintf("%s.%s.%s %s", p.Fixed.Stream.Aggregate, p.Fixed.Name, p.Fixed.Stream.ID, got)
			}
			if got != c.want || trail(p) != c.steps || p.Guess != guess {
				t.Errorf("%s %s %q:\n got %q by %s\nwant %q by %s", mode, c.address, c.body, got, trail(p), c.want, c.steps)
			}
			for _, step := range p.Steps {
				if step.Before == step.After || step.Why == "" {
					t.Errorf("%q: the step %+v does not show what it does", c.body, step)
				}
			}
		}
	}
}

// A refusal is a command that neither mode may mend, and a part of the reason.
type refusal struct{ address, body, why string }

func runRefusals(t *testing.T, cases []refusal) {
	t.Helper()
	for _, c := range cases {
		for _, mode := range []repair.Mode{repair.Conservative, repair.Aggressive} {
			p := propose(t, subject(c.address, c.body), options(mode))
			if p.Outcome != repair.Unrepaired || p.Fixed != nil || p.Failure == nil {
				t.Errorf("%s %s %q: want a refusal, got %s by %s", mode, c.address, c.body, p.Outcome, trail(p))
			} else if said := fmt.Sprint(p.Summary, p.Refusals); mode == repair.Aggressive && !strings.Contains(said, c.why) {
				t.Errorf("%s %q: %q lacks %q", c.address, c.body, said, c.why)
			}
		}
	}
}
