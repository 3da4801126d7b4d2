package repair

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
)

// askRules returns the fixes of the application's own rules that get further than the draft did.
func (s *search) askRules(d *draft) []change {
	repairs, err := s.Registry.Repairs(d.to.Stream, d.to.Name, d.to.Body, d.err)
	if err != nil {
		s.refuse(ApplicationRule, "a rule of the application failed: %s", engine.FailureOf(err).Message)
	}
	var changes []change
	for _, fix := range repairs {
		r := reason{ApplicationRule, fix.Guess, cmp.Or(fix.Reason, "a rule of the application proposed this")}
		if doubt := doubtAbout(d, fix.Body); doubt != "" && !r.guess {
			r = guessed(ApplicationRule, "%s; but %s, so the rule may not have seen all of it", r.why, doubt)
		}
		c := change{to: d.to}.rewrite(r, string(fix.Body))
		if err := s.check(c.to); d.visited(c.to) || err != nil && err.Error() == d.err.Error() {
			s.refuse(ApplicationRule, "a rule's fix gets no further: %s", r.why)
			continue
		}
		changes = append(changes, c)
	}
	return changes
}

// doubtAbout says why a rule's fix cannot be taken on trust, or returns "". A rule
// gets as much of a faulty body as could be decoded, so one that encodes that
// again drops the rest without knowing.
func doubtAbout(d *draft, fix []byte) string {
	if _, faulty := errors.AsType[*body.Error](d.err); !faulty {
		return ""
	}
	text := textOf(d.to.Body)
	before, after := parse(text), parse(textOf(fix))
	switch {
	case before == nil && strings.Contains(text, "{"):
		return "the body is not well formed"
	case before != nil && before.isObject() && lostValues(before, after) > 1:
		return "the fix changes more than one value of a body that does not fit the schema"
	default:
		return ""
	}
}

// lostValues counts the scalars of before that after, which may be nil, does not
// have in the same place.
func lostValues(before, after *node) int {
	if !before.isObject() && !before.isArray() {
		if before.isNull() || after != nil && body.Equal([]byte(before.raw), []byte(after.raw)) {
			return 0
		}
		return 1
	}
	place := func(n *node, i int) string {
		if n.isArray() {
			return strconv.Itoa(i)
		}
		return strings.ToLower(n.members[i].key())
	}
	kept := map[string]*node{}
	if after != nil {
		for i, m := range after.members {
			kept[place(after, i)] = m.value
		}
	}
	lost := 0
	for i, m := range before.members {
		lost += lostValues(m.value, kept[place(before, i)])
	}
	return lost
}
