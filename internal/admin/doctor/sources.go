package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/source"
)

// sourceDelay is how long a message may wait for a source before that is worth a warning.
const sourceDelay = time.Minute

func (e *exam) sources(ctx context.Context) (string, error) {
	statuses, err := source.List(ctx, e.pool, postgres.Schema(e.Namespace))
	for _, s := range statuses {
		if s.Missed != "" {
			e.found(Warning, "If any of them were for the source, have them published again. Let the stream keep messages longer.",
				"%s may have missed some: %s, as noticed at %s", s.Name, s.Missed, s.MissedAt.Format(time.RFC3339))
		}
		switch {
		case s.Failure != "":
			e.found(Warning, "Remove the cause.", "%s is retrying a message, and %d wait in all: %s", s.Name, s.Waiting(), s.Failure)
		case s.OldestSeconds > sourceDelay.Seconds():
			e.found(Warning, fmt.Sprintf("If it is paused, run `consumer resume %s`. If it is slow, split it into sources with narrower filters.", s.Name),
				"%d messages wait for %s, the first for %.0f s", s.Waiting(), s.Name, s.OldestSeconds)
		}
	}
	return "those that the consumers declare have missed nothing, and no message that they have taken has waited long", err
}
