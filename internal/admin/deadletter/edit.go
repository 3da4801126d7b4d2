package deadletter

import (
	"cmp"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// An Edit changes what a redrive runs. An empty field, or a nil Body, stays as it failed last.
type Edit struct {
	Aggregate   string `json:"aggregate,omitempty"`
	AggregateID string `json:"aggregate_id,omitempty"`
	Command     string `json:"command,omitempty"`
	Body        Bytes  `json:"body,omitzero"`
}

// IsZero reports whether e changes nothing.
func (e Edit) IsZero() bool { return e.Aggregate+e.AggregateID+e.Command == "" && e.Body == nil }

// streamOf returns the aggregate that a letter's redrive goes to with the edit.
func (e Edit) streamOf(l *Letter) event.StreamID {
	return event.StreamID{Aggregate: cmp.Or(e.Aggregate, l.Aggregate), ID: cmp.Or(e.AggregateID, l.AggregateID)}
}

// checkEdit refuses an edit that could not be stored, or that is for more than one letter.
func (s *Service) checkEdit(e Edit, f Filter) error {
	if e.Body != nil && len(f.IDs) != 1 {
		return errors.Invalid("an edited body is for one dead letter, named by its id")
	}
	if e.AggregateID != "" && len(f.IDs) == 0 && f.AggregateID == "" {
		return errors.Invalid("another aggregate id is for dead letters that are chosen by id, or by their aggregate id")
	}
	// A cause has one aggregate and one command. Any wider, and withdrawals could be run as deposits.
	if len(f.IDs) == 0 && f.Cause == "" && (e.Command != "" && f.Command == "" || e.Aggregate != "" && f.Aggregate == "") {
		return errors.Invalid("another command or aggregate name is for dead letters that are chosen by id, by cause, or by the name that it replaces")
	}
	if s.config.Registry.IsEventHandler(e.Aggregate) {
		return errors.Invalid("%s is an event handler, and takes no commands", e.Aggregate)
	}
	if len(e.Body) > s.config.MaxBody {
		return newerr.Handler(errors.CodeTooLarge, fmt.Errorf("the edited body is over the limit of %d bytes", s.config.MaxBody))
	}
	err := cmp.Or(
		wire.CheckName("aggregate name", cmp.Or(e.Aggregate, "-")),
		wire.CheckName("command name", cmp.Or(e.Command, "-")),
		wire.CheckID("aggregate id", cmp.Or(e.AggregateID, "-")))
	if err != nil {
		return newerr.Handler(errors.CodeInvalid, err)
	}
	return nil
}
