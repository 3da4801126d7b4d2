package repair

import (
	"github.com/settle/settle/internal/engine"
)

// askRules returns the fixes of the application's own rules that make headway.
func (s *search) askRules(d *draft) []change {
	repairs, err := s.Registry.Repairs(d.to.Stream, d.to.Name, d.to.Body, d.err)
	if err != nil {
		s.refuse(ApplicationRule, "a rule of the application failed: %s", engine.FailureOf(err).Message)
	}
	var changes []change
	for _, fix := range repairs {
		r := reason{ApplicationRule, fix.Guess, fix.Reason}
		if r.why == "" {
			r.why = "a rule of the application proposed this"
		}
		if doubt := s.unseenByRules(d); doubt != "" && !r.guess {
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
