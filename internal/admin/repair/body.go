package repair

import (
	"strings"

	"github.com/settle/settle/errors"
)

const byteOrderMark = "\uFEFF"

func textOf(body []byte) string { return strings.TrimPrefix(string(body), byteOrderMark) }

// mendBody lists the changes for a body that fails the checks of its command.
func (s *search) mendBody(c Command) []change {
	if root := parse(textOf(c.Body)); root != nil && !root.isString() {
		return s.mendSchema(c, root)
	}
	mended, err := mendSyntax(c)
	if refusal, ok := errors.AsType[*refusedError](err); ok {
		s.refuse(refusal.strategy, "%s", refusal.why)
	}
	if len(mended.steps) == 0 {
		return nil
	}
	return []change{mended}
}

// A refusedError is why a body's syntax cannot be mended.
type refusedError struct {
	strategy Strategy
	why      string
}

func (e *refusedError) Error() string { return e.why }

// mendSyntax takes off one wrapping or, if there is none, mends the JSON itself.
// The change has no steps if it finds nothing to do.
func mendSyntax(c Command) (change, error) {
	mended, text := change{to: c}, textOf(c.Body)
	for _, unwrap := range []func(string) (string, reason){fromUTF16, fromFence, fromQuotes} {
		// A blank body would pass as {}, so a wrapping is removed only if its contents may hold an object.
		if inner, r := unwrap(text); strings.Contains(inner, "{") {
			return mended.rewrite(r, inner), nil
		}
	}
	edits, err := readLoosely(text)
	if err != nil {
		return mended, err
	}
	// The steps all come from one reading, so all of them are made or none.
	done := map[kind]bool{}
	for _, r := range summarise(edits, func(e edit) reason { return e.reason }) {
		done[r.kind()] = true
		mended = mended.rewrite(r, applyEdits(text, edits, done))
	}
	if len(edits) > 0 && parse(string(mended.to.Body)) == nil {
		return change{}, &refusedError{edits[0].strategy, "with this mended, the body would still hold invalid text"}
	}
	return mended, nil
}

// objectIn finds the JSON object in an assistant's answer, which may come in a
// fence or with a few words. An answer that was cut short has none.
func objectIn(answer []byte) (string, bool) {
	c := Command{Body: answer}
	for range maxRounds {
		if root := parse(textOf(c.Body)); root != nil {
			return root.String(), root.isObject()
		}
		mended, err := mendSyntax(c)
		if err != nil || len(mended.steps) == 0 || mended.uses(Truncation) {
			break
		}
		c = mended.to
	}
	return "", false
}
