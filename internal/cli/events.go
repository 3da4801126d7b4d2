package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/store/eventsql"
)

type eventsCmd struct {
	Aggregate string `arg:"" help:"Kind of aggregate, such as account."`
	ID        string `arg:"" help:"Id of the aggregate, not escaped."`

	After int64 `env:"-" placeholder:"VERSION" help:"List only the events after this version."`
	State bool  `env:"-" help:"Print only the current state."`
}

// Run lists the whole history even if this build cannot fold it, since that is
// when an operator needs it most.
func (c *eventsCmd) Run(ctx context.Context, env *Env) error {
	stream := event.StreamID{Aggregate: c.Aggregate, ID: c.ID}
	if err := stream.Validate(); err != nil {
		return program.Usagef("%w", err)
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	loader := eventsql.Loader{DB: pool, Schema: env.Schema(), Registry: env.Registry}
	var version int64
	for page, err := range eventsql.Events(ctx, pool, loader.Schema, eventsql.Range{Stream: stream, Through: eventsql.Latest}) {
		if err == nil {
			err = c.printPage(env, page)
		}
		if err != nil {
			return err
		}
		version = page[len(page)-1].Version
	}
	switch {
	case version == 0:
		return noEvents(env, stream)
	case env.JSON && !c.State:
		return nil
	}
	state, err := loader.State(ctx, stream, version)
	if err != nil {
		return fmt.Errorf("this build cannot work out the state: %w", err)
	}
	data, err := state.JSON()
	if err != nil {
		return err
	}
	if env.JSON {
		return env.PrintJSON(timeline.State{Aggregate: c.Aggregate, AggregateID: c.ID, Version: version, State: data})
	}
	env.Printf("%s at version %d: %s\n", stream, version, data)
	return nil
}

func noEvents(env *Env, stream event.StreamID) error {
	err := fmt.Errorf("%s has no events in namespace %s", stream, env.Namespace())
	known := env.Registry.AggregateNames()
	if len(known) == 0 || slices.Contains(known, stream.Aggregate) {
		return err
	}
	return fmt.Errorf("%w; this build has no aggregate %q, only %s", err, stream.Aggregate, strings.Join(known, ", "))
}

func (c *eventsCmd) printPage(env *Env, page []event.Record) error {
	table := env.Table()
	for _, record := range page {
		switch {
		case c.State || record.Version <= c.After:
		case env.JSON:
			if err := env.PrintJSON(record); err != nil {
				return err
			}
		default:
			table.Row(record.Version, stamp(record.Time), record.Type, record.Data)
		}
	}
	return table.Flush()
}
