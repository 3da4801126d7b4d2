package cli

import (
	"context"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/store/postgres"
)

const maxTimelineItems = 500

type timelineCmd struct {
	Aggregate string `arg:"" help:"Kind of aggregate, such as account."`
	ID        string `arg:"" help:"Id of the aggregate, not escaped."`

	Limit  int    `env:"-" default:"50" help:"How many events and eventless decisions to print."`
	Cursor string `env:"-" help:"Go on where an earlier page ended."`
}

func (c *timelineCmd) Run(ctx context.Context, env *Env) error {
	stream := event.StreamID{Aggregate: c.Aggregate, ID: c.ID}
	if err := stream.Validate(); err != nil {
		return program.Usagef("%w", err)
	}
	if c.Limit < 1 || c.Limit > maxTimelineItems {
		return program.Usagef("--limit must be from 1 to %d", maxTimelineItems)
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	page, err := timeline.Reader{DB: pool, Schema: postgres.Schema(env.Namespace()), Registry: env.Registry}.Page(ctx, stream, c.Cursor, c.Limit)
	switch {
	case err != nil:
		return asUsage(err)
	case env.JSON:
		return env.PrintJSON(page)
	}
	for _, w := range page.Waiting {
		env.Printf("%s  %s %s  %s, with %d behind it; next try at %s\n    %s\n",
			preciseStamp(w.Since), w.Kind, w.Handler, w.State, w.Behind, preciseStamp(w.NextTry), w.Error)
	}
	for i := range page.Items {
		printTimelineItem(env, &page.Items[i])
	}
	switch {
	case page.Next != "":
		env.Notef("For older ones, add --cursor %s\n", page.Next)
	case len(page.Items) == 0:
		env.Notef("No command for %s has been decided.\n", stream)
	}
	return nil
}

func printTimelineItem(env *Env, item *timeline.Item) {
	if d := item.Decision; d == nil {
		env.Printf("%s  no command on record\n", preciseStamp(item.Time))
	} else {
		env.Printf("%s  %s %s  %s  id %s\n", preciseStamp(item.Time), d.Command, d.Stream, d.Outcome, d.CommandID)
		if d.Failure != nil {
			env.Printf("    attempt %d: %s: %s\n", d.Attempt, d.Failure.Code, d.Failure.Message)
		}
		if d.DeadLetter != 0 {
			env.Printf("    dead letter %d\n", d.DeadLetter)
		}
	}
	if item.SentBy != nil {
		env.Printf("    sent by %s\n", item.SentBy)
	}
	if item.Origin != "" {
		env.Printf("    %s\n", item.Origin)
	}
	for _, e := range item.Events {
		env.Printf("    v%d %s %s\n", e.Version, e.Type, e.Data)
	}
	for _, s := range slices.Concat(item.Reactions, item.Sent) {
		printStep(env, s, "    → ", "    ")
	}
	if item.SentCut != nil {
		env.Printf("    → … %d more\n", item.SentCut.Steps)
	}
}
