package check

import "slices"

// A tenure is the time for which a user held a name.
type tenure struct {
	from, until *Command // the claims that began and ended it; until is nil if none has
}

// claims wants no user to take a name that another holds, in the order of commits.
// It also wants a reason for each refusal: another user may have held that name
// between the sending of the claim and its verdict.
func (c *checker) claims() {
	tenures := map[string][]*tenure{} // by name
	current := map[string]*tenure{}   // by user
	for _, e := range c.PublishedEvents {
		claim := c.sent[e.CommandID]
		if e.Type != "claimed" || claim == nil {
			continue
		}
		var previous string
		if t := current[e.Stream]; t != nil {
			t.until, previous = claim, t.from.Claim
		}
		if data := decode[struct{ Name, Previous string }](c, e); data.Name != claim.Claim || data.Previous != previous {
			c.found(Wrong, Claims, "%+v is not a change from %q to %q", e, previous, claim.Claim)
		}
		for _, t := range tenures[claim.Claim] {
			if t.until == nil {
				c.found(Duplicate, Claims, "%s took %q, which %s held", claim, claim.Claim, t.from.Stream)
			}
		}
		current[e.Stream] = &tenure{from: claim}
		tenures[claim.Claim] = append(tenures[claim.Claim], current[e.Stream])
	}
	for i := range c.Sent {
		if claim := &c.Sent[i]; c.refused[claim] && !slices.ContainsFunc(tenures[claim.Claim], claim.mayHaveMet) {
			c.found(Refused, Claims, "%s was refused %q, which nobody else held", claim, claim.Claim)
		}
	}
}

// mayHaveMet reports whether a claim may have been decided during another user's tenure.
func (c *Command) mayHaveMet(t *tenure) bool {
	endedBefore := t.until != nil && t.until.answeredBefore(c.SentAt)
	return t.from.Stream != c.Stream && !endedBefore && !c.answeredBefore(t.from.SentAt)
}
