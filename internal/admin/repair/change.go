package repair

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/internal/wire"
)

// Limits on the text of a proposal, in bytes.
const (
	maxShown  = 1 << 10 // of a body, before or after a step
	maxWhy    = 1 << 10
	maxQuoted = 64 // of a producer's text inside a sentence
	margin    = 40 // shown on each side of a change in a long body
)

// maxCited is how many places the reason for one step names.
const maxCited = 4

// A reason says what a strategy would do and whether that is a guess.
type reason struct {
	strategy Strategy
	guess    bool
	why      string
}

func certain(strategy Strategy, format string, args ...any) reason {
	return reason{strategy, false, fmt.Sprintf(format, args...)}
}

func guessed(strategy Strategy, format string, args ...any) reason {
	return reason{strategy, true, fmt.Sprintf(format, args...)}
}

func (r reason) step(before, after string) Step {
	before, after = excerpts(before, after)
	return Step{r.strategy.Stage(), r.strategy, r.guess, before, after, wire.Printable(r.why, maxWhy)}
}

// A change is a command to try next, and the steps that lead to it.
type change struct {
	to    Command
	steps []Step
}

func (c change) guess() bool { return slices.ContainsFunc(c.steps, isGuess) }

func (c change) uses(strategy Strategy) bool {
	return slices.ContainsFunc(c.steps, func(s Step) bool { return s.Strategy == strategy })
}

func isGuess(s Step) bool { return s.Guess }

// rewrite adds a step that gives the command a new body.
func (c change) rewrite(r reason, body string) change {
	c.steps = append(slices.Clip(c.steps), r.step(string(c.to.Body), body))
	c.to.Body = []byte(body)
	return c
}

// controlPictures keeps a raw line break apart from the escape that replaces it.
var controlPictures = strings.NewReplacer("\n", "␊", "\r", "␍", "\t", "␉")

// excerpts makes two texts printable. If they are long, it leaves out most of
// what they share at either end.
func excerpts(before, after string) (string, string) {
	head, tail := 0, 0
	if max(len(before), len(after)) > maxShown {
		shared := min(len(before), len(after))
		for head < shared && before[head] == after[head] {
			head++
		}
		for head+tail < shared && before[len(before)-1-tail] == after[len(after)-1-tail] {
			tail++
		}
		head, tail = max(head-margin, 0), max(tail-margin, 0)
		for head > 0 && !utf8.RuneStart(before[head]) {
			head--
		}
		for tail > 0 && !utf8.RuneStart(before[len(before)-tail]) {
			tail--
		}
	}
	show := func(text string) string {
		text = text[head : len(text)-tail]
		if head > 0 {
			text = "…" + text
		}
		if tail > 0 {
			text += "…"
		}
		return wire.Printable(controlPictures.Replace(text), 2*maxShown)
	}
	return show(before), show(after)
}

// quoted cites a producer's text in a sentence.
func quoted(text string) string { return `"` + wire.Printable(text, maxQuoted) + `"` }

func quotedList(texts []string) string {
	cited := make([]string, len(texts))
	for i, text := range texts {
		cited[i] = quoted(text)
	}
	return strings.Join(cited, " or ")
}

// A kind is what the changes of one step have in common.
type kind struct {
	strategy Strategy
	guess    bool
}

func (r reason) kind() kind { return kind{r.strategy, r.guess} }

// summarise gives one reason for each kind of change in a list: the certain
// ones first, and otherwise in order of appearance.
func summarise[T any](list []T, reasonOf func(T) reason) []reason {
	var order []kind
	whys := map[kind][]string{}
	for _, item := range list {
		r := reasonOf(item)
		known := whys[r.kind()]
		if known == nil {
			order = append(order, r.kind())
		}
		switch {
		case slices.Contains(known, r.why):
		case len(known) < maxCited:
			whys[r.kind()] = append(known, r.why)
		case len(known) == maxCited:
			whys[r.kind()] = append(known, "and more of the same kind")
		}
	}
	var reasons []reason
	for _, guess := range []bool{false, true} {
		for _, k := range order {
			if k.guess == guess {
				reasons = append(reasons, reason{k.strategy, k.guess, strings.Join(whys[k], "; ")})
			}
		}
	}
	return reasons
}
