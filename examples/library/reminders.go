package main

import (
	"context"
	"log/slog"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
)

// A mailer sends at most one message for each key.
type mailer func(ctx context.Context, key, to, text string) error

func reminders(send mailer) *handlers.Reaction {
	r := handlers.NewReaction("reminders")
	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[Overdue]) error {
		return send(ctx, ctx.IdempotencyKey(), e.Data.Reader, "Please return "+e.AggregateID)
	})
	return r
}

func printMail(ctx context.Context, key, to, text string) error {
	slog.InfoContext(ctx, "mail", "key", key, "to", to, "text", text)
	return nil
}
