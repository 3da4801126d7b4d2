package engine

import (
	"bytes"
	"encoding/json"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/wire"
)

// A Repair is a body that one of the application's rules proposes. Nothing has
// checked it yet.
type Repair struct {
	Body   []byte
	Reason string
	Guess  bool // the new body may not be what the sender meant
}

// Repairs asks the rules of a failed command for new bodies, in the order of
// their declaration. The error joins those of the rules that panicked or gave
// something unencodable; the other rules' repairs come with it.
func (r *Registry) Repairs(id event.StreamID, command string, body []byte, failure error) ([]Repair, error) {
	c := r.command(id.Aggregate, command)
	if c == nil {
		return nil, nil
	}
	var repairs []Repair
	var errs []error
	for _, rule := range c.Rules {
		repair, err := c.try(rule, id, bytes.Clone(body), failure)
		if repair != nil {
			repairs = append(repairs, *repair)
		}
		errs = append(errs, err)
	}
	return repairs, errors.Join(errs...)
}

func (c *command) try(rule RepairRule, id event.StreamID, body []byte, failure error) (_ *Repair, err error) {
	defer catch(&err, errors.CodePanic)
	partial, err := c.decode(body)
	if err != nil {
		// The strict decoder stopped at the first fault; encoding/json reads on.
		_ = json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), partial)
	}
	fix := rule(id, body, partial, failure)
	if fix == nil {
		return nil, nil
	}
	if fix.Body == nil {
		return nil, newerr.InvalidState("a repair rule of %s gave a fix with no body", c.Name)
	}
	body, err = lossless.Body(fix.Body, lossless.Send) // with no defaults: a zero here may be what the producer sent
	if err != nil {
		return nil, newerr.Repository(errors.CodeEncoding, "encode the fix of a repair rule of "+c.Name, readable(err))
	}
	return &Repair{Body: body, Reason: wire.Printable(fix.Reason, maxCauseBytes), Guess: fix.Guess}, nil
}
