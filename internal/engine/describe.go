package engine

import (
	"fmt"
	"time"
)

// Describe says for people what a message does, to whom and when. It must still be made safe to show.
func (m Message) Describe() string {
	text := "publish to " + m.Topic
	switch {
	case m.Cancel:
		return fmt.Sprintf("withdraw this aggregate's timer %q, at once", m.Timer)
	case m.isCommand():
		text = fmt.Sprintf("send %s to %s", m.Command, m.Stream)
	}
	if !m.At.IsZero() {
		text += " at " + m.At.UTC().Format(time.RFC3339)
	}
	if m.Timer != "" {
		text = fmt.Sprintf("set the timer %q: %s", m.Timer, text)
	}
	return text
}
