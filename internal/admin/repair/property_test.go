package repair_test

import (
	"encoding/json"
	"flag"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine/body"
)

// TestMain fixes the seed. -rapid.seed=0 picks a random one, and -rapid.checks runs more cases.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	m.Run()
}

// restores reports whether Conservative repairs a damaged body, and fails if it
// gives anything but the original.
func restores(t fataler, original Place, damaged string) bool {
	t.Helper()
	p := propose(t, subject(place, damaged), options(repair.Conservative))
	if p.Outcome != repair.Repaired {
		return false
	}
	var got Place
	if err := json.Unmarshal(p.Fixed.Body, &got); err != nil || !reflect.DeepEqual(got, original) {
		t.Fatalf("%q was repaired by %s to\n%s, but was\n%s (%v)", damaged, trail(p), p.Fixed.Body, strict(original), err)
	}
	return true
}

func isBroken(body string) bool { return registry.Check("shop", "place", []byte(body)) != nil }

func TestConservativeGivesTheOriginalOrNothing(t *testing.T) {
	t.Parallel()
	broken, restored := 0, 0
	rapid.Check(t, func(t *rapid.T) {
		original := places.Draw(t, "original")
		for range 20 {
			if damaged := damage(t, original); isBroken(damaged) {
				if broken++; restores(t, original, damaged) {
					restored++
				}
			}
		}
	})
	// To refuse everything would satisfy the property.
	t.Logf("restored %d of %d broken bodies", restored, broken)
	if broken == 0 || restored*2 < broken {
		t.Errorf("restored only %d of %d broken bodies", restored, broken)
	}
}

func TestConservativeAtEveryTruncation(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		original := places.Draw(t, "original")
		for _, whole := range []string{strict(original), damage(t, original)} {
			for end := range len(whole) {
				restores(t, original, whole[:end])
			}
		}
	})
}

func TestAggressiveClosesEveryTruncation(t *testing.T) {
	t.Parallel()
	const whole = `{"total":1, "order_note":"é😀\n\ud83d\ude00", "gift":true, "rate":1.5e1, "tags":["a","b"]}`
	for end := len(`{"total":1`); end < len(whole); end++ {
		if p := propose(t, subject(place, whole[:end]), options(repair.Aggressive)); p.Outcome != repair.Repaired || trail(p) != "truncation?" {
			t.Errorf("%s: %s by %s", whole[:end], p.Outcome, trail(p))
		}
	}
}

// FuzzPropose checks what must hold for any bytes at all.
func FuzzPropose(f *testing.F) {
	for _, seed := range []string{
		`{"total":"1",}`, "```json\n{total:1,'tags':'a',/**/}\n```", `"{\"total\":1,\"ship\":{\"cty\":\"\\ud83d`, "\xff\xfe{\x00}\x00",
		`{"data":{"total":1,000,"items":{"sku":7,"count":[1]},"city":“x”,"gift":True}}`, `{"extra":{"a":1,"a":1},"limit":"010"} #`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, address := range []string{place, tune, transfer} {
			s := subject(address, string(data))
			careful, bold := propose(t, s, options(repair.Conservative)), propose(t, s, options(repair.Aggressive))
			switch {
			case string(s.Body) != string(data):
				t.Fatal("the original was changed")
			case careful.Guess:
				t.Fatalf("Conservative guessed: %s", trail(careful))
			case careful.Outcome != repair.Unrepaired && !reflect.DeepEqual(careful, bold):
				t.Fatalf("Aggressive differs where no guess is needed: %+v and %+v", careful, bold)
			case careful.Outcome == repair.Unrepaired && bold.Outcome != repair.Unrepaired && !bold.Guess:
				t.Fatalf("Aggressive hid a guess: %s", trail(bold))
			}
			checkPrintable(t, careful)
			checkPrintable(t, bold)
			if fixed := bold.Fixed; fixed != nil {
				again := propose(t, repair.Subject{Stream: fixed.Stream, Command: fixed.Name, Body: fixed.Body}, options(repair.Aggressive))
				if _, ok := body.Canonical(fixed.Body); !ok || !strings.Contains(string(fixed.Body), "{") || again.Outcome != repair.Redrive {
					t.Fatalf("the repair %q is not sound: %+v", fixed.Body, again)
				}
			}
		}
	})
}

func checkPrintable(t *testing.T, p repair.Proposal) {
	t.Helper()
	texts := []string{p.Summary}
	for _, step := range p.Steps {
		texts = append(texts, step.Before, step.After, step.Why)
	}
	for _, refusal := range p.Refusals {
		texts = append(texts, refusal.Why)
	}
	for _, text := range texts {
		if len(text) > 4096 || !utf8.ValidString(text) || slices.ContainsFunc([]rune(text), func(r rune) bool { return !strconv.IsGraphic(r) }) {
			t.Fatalf("not fit to print: %.200q", text)
		}
	}
}
