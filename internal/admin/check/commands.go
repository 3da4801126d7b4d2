package check

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/releases"
)

// Refused counts the stored commands of one kind that this build would not take.
type Refused struct {
	Where     releases.Place `json:"where"`
	Aggregate string         `json:"aggregate"`
	Command   string         `json:"command"`
	Count     int            `json:"count"`
	Problem   string         `json:"problem"` // of one of them
}

func (c Checker) commands(ctx context.Context, history shape.History, own *shape.Release) ([]Refused, error) {
	found := map[Refused]Refused{}
	err := c.releases().EachCommand(ctx, func(command releases.Command) {
		if err := c.refusal(command, history, own); err != nil {
			kind := Refused{Where: command.Place, Aggregate: command.Aggregate, Command: command.Name}
			refused := kind
			refused.Count, refused.Problem = found[kind].Count+1, engine.FailureOf(err).Message
			found[kind] = refused
		}
	})
	refused := slices.AppendSeq([]Refused{}, maps.Values(found))
	slices.SortFunc(refused, func(a, b Refused) int {
		return cmp.Or(cmp.Compare(a.Aggregate, b.Aggregate), cmp.Compare(a.Command, b.Command), cmp.Compare(a.Where, b.Where))
	})
	return refused, err
}

// refusal returns why this build must not be given a stored command, or nil.
func (c Checker) refusal(command releases.Command, history shape.History, own *shape.Release) error {
	switch {
	case c.Registry.IsEventHandler(command.Aggregate):
		return nil
	case !command.Checked:
		return c.Registry.Check(command.Aggregate, command.Name, command.Body)
	}
	if _, err := c.Registry.ReadStored(command.Aggregate, command.Name, command.Body); err != nil {
		return err
	}
	return c.releases().Misread(history, own, command)
}
