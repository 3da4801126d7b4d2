package trace

import (
	"fmt"
	"time"

	"github.com/settle/settle/internal/store/journal"
)

// DescribeTimer says what became of a timer. Like every text here, it must still be made safe to show.
func (s *Step) DescribeTimer() string {
	name, due := "timer", s.Timer.DueAt.UTC().Format(time.RFC3339)
	if s.Timer.Name != "" {
		name = fmt.Sprintf("timer %q", s.Timer.Name)
	}
	switch {
	case s.Timer.Fired:
		return fmt.Sprintf("%s fired, due %s", name, due)
	case s.State == Scheduled:
		return fmt.Sprintf("%s due %s", name, due)
	}
	return fmt.Sprintf("%s was due %s", name, due)
}

// Why gives the reason for a step's state, unless its latest decision does.
func (s *Step) Why() string {
	switch f := s.Failure(); {
	case f != nil && f.Message == s.Reason:
		return ""
	case s.Reason != "":
		return s.Reason
	case s.State == InOutbox:
		return "it awaits the relay"
	case s.State == Owed:
		return "it awaits a consumer, or its turn at its aggregate"
	}
	return ""
}

// Attempts returns the step's decisions, unless they say no more than its state does.
func (s *Step) Attempts() []Decision {
	if len(s.Decisions) == 1 && s.Decisions[0].Outcome == journal.Applied {
		return nil
	}
	return s.Decisions
}
